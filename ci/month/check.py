"""`archive` writes an OCI archive. `release` checks the release folder, and needs no network."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

SBOM = "release/node.cdx.json"


def tar(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return out.getvalue()


def write_archive():
    members = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(kind, content):
        digest = hashlib.sha256(content).hexdigest()
        members[f"blobs/sha256/{digest}"] = content
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    layer = blob("layer.v1.tar", tar({"hello": b"from the archive\n"}))
    config = {"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]}}
    manifest = {"schemaVersion": 2, "config": blob("config.v1+json", json.dumps(config).encode()), "layers": [layer]}
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", json.dumps(manifest).encode())]}
    Path("app.tar").write_bytes(tar(members | {"index.json": json.dumps(index).encode()}))


def run(*words, exits=(0,), **variables):
    done = subprocess.run(words, capture_output=True, env=os.environ | variables)
    assert done.returncode in exits, (words, done.returncode, done.stderr.decode())
    return done.stdout.decode(errors="replace")


def look(request):
    return run("debugfs", "-R", request, "release/node.raw?offset=134217728")


def check_image():
    for path, wanted in {
        "/opt/corp/bin/start": "regular 0755 900 3000",
        "/opt/corp/current": "symlink 0777 900 3000",
        "/opt/corp/empty": "directory 0755 900 3000",
        "/opt/corp/tool": "regular 02755 900 900",
        "/usr/local/bin/tool": "symlink 0777 0 0",
        "/usr/share/corp/agent": "regular 0644 0 0",
        "/var/lib/app": "directory 0750 900 900",
    }.items():
        found = " ".join(re.search(r"Type: (\w+) +Mode: +(\d+).*User: +(\d+) +Group: +(\d+)", look(f"stat {path}"), re.S).groups())
        assert found == wanted, (path, found)
    assert "web:x:3000:app" in look("cat /etc/group") and "/home/ops:/bin/bash" in look("cat /etc/passwd")
    assert "corp.example/app:1" in look("cat /var/lib/containerd/io.containerd.metadata.v1.bolt/meta.db")
    # Ours is a few MiB.
    assert Path("release/node.initrd").stat().st_size > 8 << 20
    print("the image holds every addition")


def check_scanners(installed):
    trivy = json.loads(run("trivy", "sbom", "--scanners=license", "--list-all-pkgs", "--format=json", "--skip-version-check", "--disable-telemetry", SBOM))
    assert trivy["Metadata"]["OS"] == {"Family": "debian", "Name": "13"}, trivy["Metadata"]
    trivy = {it["Name"]: it.get("SrcName") for result in trivy["Results"] for it in result.get("Packages", [])}
    syft = json.loads(run("syft", "convert", SBOM, "--output=syft-json", SYFT_CHECK_FOR_APP_UPDATE="false"))
    assert (syft["distro"]["id"], syft["distro"]["versionID"]) == ("debian", "13"), syft["distro"]
    syft = {it["name"]: it["purl"] for it in syft["artifacts"]}
    assert trivy["libssl3t64"] == "openssl" and "upstream=openssl" in syft["libssl3t64"]
    osv = {it["package"]["name"] for it in osv_scanner("--all-packages")}
    for scanner, names in {"Trivy": trivy, "Syft": syft, "osv-scanner": osv}.items():
        assert installed <= set(names), (scanner, installed - set(names))
        print(f"{scanner} lists all {len(installed)} OS packages")


def osv_scanner(*flags):
    words = ["osv-scanner", "scan", "source", "--offline", "--format=json", "--all-vulns", *flags, "-L", SBOM]
    results = json.loads(run(*words, exits=(0, 1), OSV_SCANNER_LOCAL_DB_CACHE_DIRECTORY="database"))["results"]
    return [package for result in results for package in result["packages"]]


def write_advisories():
    """For each source, fixes that are just before, at and just after its version."""
    sources = sorted(set(re.findall(r'^source = "(\S+) (\S+)"', Path("node.lock").read_text(), re.M)))
    Path("database/osv-scanner/Debian").mkdir(parents=True, exist_ok=True)
    count = 0
    with zipfile.ZipFile("database/osv-scanner/Debian/all.zip", "w", zipfile.ZIP_DEFLATED) as out:
        for name, version in sources:
            plain = version.split(":")[-1]
            ends = [version, f"{version}~bpo13+1", f"{version}+deb13u9", f"9:{plain}", f"{plain}.1", version.split("~")[0], None]
            for fixed in ends:
                count += 1
                events = [{"introduced": "0"}] + ([{"fixed": fixed}] if fixed else [])
                affected = {"package": {"ecosystem": "Debian:13", "name": name}, "ranges": [{"type": "ECOSYSTEM", "events": events}]}
                advisory = {"id": f"MADE-UP-{count}", "modified": "2026-01-01T00:00:00Z", "affected": [affected]}
                out.writestr(f"MADE-UP-{count}.json", json.dumps(advisory))
    return count


def check_release():
    check_image()
    count = write_advisories()
    check_scanners(set(re.findall(r"^Package: (.*)", look("cat /var/lib/dpkg/status"), re.M)))
    ours = json.loads(run(os.environ["NODEKILN"], "audit", "release", "--database=database", "--output=json", exits=(3,)))
    ours = {it["id"] for it in ours["findings"]}
    # osv-scanner also takes a package for the source of its name, whose version may be another.
    sources = set(re.findall(r'^source = "(\S+) (\S+)"', Path("node.lock").read_text(), re.M))
    found = [it for it in osv_scanner() if (it["package"]["name"], it["package"]["version"]) in sources]
    theirs = {advisory["id"] for it in found for advisory in it["vulnerabilities"]}
    assert ours == theirs and 0 < len(ours) < count, ours ^ theirs
    print(f"audit and osv-scanner find the same {len(ours)} of {count} advisories")


{"archive": write_archive, "release": check_release}[sys.argv[1]]()
