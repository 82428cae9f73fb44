"""Holds the requests that a stand-in got to the real API's description, and signatures to `cs`'s.

Takes the platform, and a file with a line of JSON for each request.
"""

import gzip
import json
import os
import re
import sys
from pathlib import Path

DATA = Path(os.environ.get("NODEKILN_TEST_DATA", "/nonexistent"))
ENVELOPE = {"apikey", "command", "expires", "response", "signature", "signatureversion"}


def cloudstack(calls):
    from cs import CloudStack, client

    # The server escapes `~` as Java does, and cs does not.
    encode = client.cs_encode
    client.cs_encode = lambda text: encode(text).replace("~", "%7E")

    calls = [call["fields"] for call in calls if "command" in call["fields"]]
    signer = CloudStack("http://127.0.0.1:9", "key", "a-secret")
    for fields in calls:
        theirs = {name: value for name, value in fields.items() if name != "signature"}
        signer._sign(theirs)
        assert theirs["signature"] == fields["signature"], fields["command"]
    print(f"{len(calls)} signatures are as cs makes them")

    path = DATA / "cloudstack-4.18-apis.json.gz"
    if not path.exists():
        return None
    described = {api["name"]: api["params"] for api in json.load(gzip.open(path))["api"]}
    return [
        (
            fields["command"],
            {name.split("[")[0] for name in fields} - ENVELOPE,
            {it["name"]: it["required"] for it in described[fields["command"]]},
        )
        for fields in calls
    ]


def proxmox(calls):
    path = DATA / "apidata.js"
    if not path.exists():
        return None
    text = path.read_text()
    places, described = json.JSONDecoder().raw_decode(text[text.index("[") :])[0], []
    for place in places:
        places += place.get("children", [])
        described += [(method, place["path"], it) for method, it in place.get("info", {}).items()]

    def find(call):
        own = call["path"].removeprefix("/api2/json")
        method, path, operation = next(
            it for it in described if it[0] == call["method"] and re.fullmatch(re.sub("{.*?}", "[^/]+", it[1]), own)
        )
        known = operation["parameters"].get("properties", {})
        given = {name if name in known else re.sub(r"\d+$", "[n]", name) for name in call["fields"]}
        given |= set(re.findall("{(.*?)}", path))
        return f"{method} {path}", given, {name: not it.get("optional") for name, it in known.items()}

    return [find(call) for call in calls]


checks = {"cloudstack": cloudstack, "proxmox": proxmox}[sys.argv[1]]([json.loads(line) for line in open(sys.argv[2])])
if checks is None:
    sys.exit(print("skipped: the API's description, which NODEKILN_TEST_DATA lacks"))
assert checks, "no request was made"
for name, given, known in checks:
    assert given <= known.keys(), f"{name} has no {given - known.keys()}"
    assert all(it in given for it, is_needed in known.items() if is_needed), f"{name} lacks a parameter"
print(f"{len(checks)} requests, of {len({it[0] for it in checks})} kinds, fit the API's description")
