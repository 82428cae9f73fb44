#!/usr/bin/env python3
"""Prints the table of K3s's and RKE2's `config.yaml` keys, from the flags that their source defines.

    ci/refresh-flags.py K3S_REPOSITORY REVISION RKE2_REPOSITORY REVISION \\
        >bootstrap/src/distribution/rancher/flags.tsv
"""

import re
import subprocess
import sys

TYPES = {"Bool": "bool", "Duration": "duration", "Int": "integer", "Int64": "integer", "String": "string", "StringSlice": "list"}
# A flag's type, and its name as a sum of strings and constants.
DEFINITION = r"&cli\.(\w+)Flag\{[^{}]*?Name:\s+(.+),"

Flags = dict[str, str]


class Source:
    def __init__(self, repository: str, revision: str) -> None:
        self.repository = repository
        self.revision = revision

    def git(self, *arguments: str) -> str:
        return subprocess.check_output(["git", "-C", self.repository, *arguments], text=True)

    def read(self, path: str) -> str:
        """A file, or all the files of a folder."""
        files = self.git("ls-tree", "-r", "--name-only", self.revision, path).split()
        return self.git("show", *(f"{self.revision}:{file}" for file in files if not file.endswith("_test.go")))

    def commit(self) -> str:
        return self.git("rev-parse", "--short=9", f"{self.revision}^{{commit}}").strip()


def block(code: str, opening: str) -> str:
    """The text from `opening`, which ends in a brace, to the brace that closes it."""
    start = code.index(opening) + len(opening)
    depth = 1
    for token in re.finditer(r'"(?:\\.|[^"\\])*"|[{}]', code[start:]):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return code[start : start + token.start()]
    raise ValueError(f"`{opening}` is never closed")


def flags_in(source: Source, file: str, opening: str) -> Flags:
    """The flags of a Go list, whose items are definitions or names of variables."""
    package = source.read("pkg/cli/cmds")
    items = block(source.read(f"pkg/cli/cmds/{file}"), opening)
    definitions = re.findall(DEFINITION, items)
    for variable in re.findall(r"^\s*(\w+),$", items, re.MULTILINE):
        definitions.append(re.findall(rf"\b{variable}\s+= {DEFINITION}", package)[0])
    return {evaluate(source, name): TYPES[go_type] for go_type, name in definitions}


def evaluate(source: Source, expression: str) -> str:
    text = ""
    for term in expression.split(" + "):
        if not term.startswith('"'):
            package, constant = term.split(".")
            term = re.findall(rf'\b{constant}\s+= ("[^"]+")', source.read(f"pkg/{package}"))[0]
        text += term.strip('"')
    return text


def inherited(k3s: Flags, code: str) -> Flags:
    """The flags of K3s that RKE2 keeps."""
    options = re.findall(r'^\s*"([\w-]+)":\s+(\w+|\{)', block(code, "K3SFlagSet{"), re.MULTILINE)
    return {name: k3s[name] for name, option in options if option not in ("dropFlag", "ignoreFlag")}


def main() -> None:
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    k3s = Source(sys.argv[1], sys.argv[2])
    rke2 = Source(sys.argv[3], sys.argv[4])

    k3s_server = flags_in(k3s, "server.go", "var ServerFlags = []cli.Flag{")
    k3s_agent = flags_in(k3s, "agent.go", "Flags: []cli.Flag{")
    common = flags_in(rke2, "root.go", "commonFlag = []cli.Flag{")
    own = flags_in(rke2, "server.go", "serverFlag = []cli.Flag{")
    rke2_server = inherited(k3s_server, rke2.read("pkg/cli/cmds/server.go")) | own | common
    rke2_agent = inherited(k3s_agent, rke2.read("pkg/cli/cmds/agent.go")) | common

    commands = {"k3s-server": k3s_server, "k3s-agent": k3s_agent, "rke2-server": rke2_server, "rke2-agent": rke2_agent}
    print(f"# Written by ci/refresh-flags.py from K3s {k3s.commit()} and RKE2 {rke2.commit()}: key, type, commands.")
    for name, flag_type in sorted({flag for flags in commands.values() for flag in flags.items()}):
        takers = " ".join(command for command, flags in commands.items() if flags.get(name) == flag_type)
        print(f"{name}\t{flag_type}\t{takers}")


if __name__ == "__main__":
    main()
