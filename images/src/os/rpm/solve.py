"""Answers the question from dnf.rs on standard input, out of the indexes in /in/sources."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import dnf
import hawkey

REPOMD = "{http://linux.duke.edu/metadata/repo}"
STRONG_DIGESTS = (hawkey.CHKSUM_SHA256, hawkey.CHKSUM_SHA512)
STAND_IN = "stand-in"
ANOTHER_MIRROR = "the mirror may be in the middle of an update: try again, or use another"


class Refusal(Exception):
    """A cause and a hint."""


def check_signature(folder, label):
    contents = folder / "repodata/repomd.xml"
    command = ["sqv", "--keyring", "/in/rocky.key", "--signature-file", f"{contents}.asc", contents]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise Refusal(
            f"the index of {label} is not signed by the repository's key:\n{result.stderr.strip()}",
            "use another mirror; for a copy that you sign, give its key in `[repositories.rocky]`",
        )


def trimmed_copy(folder, label):
    """dnf insists on every part that an index names, so this one names only those fetched."""
    copy = Path(shutil.copytree(folder, f"/work/{folder.name}", dirs_exist_ok=True))
    contents = copy / "repodata/repomd.xml"
    ElementTree.register_namespace("", REPOMD.strip("{}"))
    try:
        tree = ElementTree.parse(contents)
    except ElementTree.ParseError as error:
        raise Refusal(f"the index of {label} is not XML: {error}", ANOTHER_MIRROR)
    for record in tree.findall(f"{REPOMD}data"):
        if record.get("type") not in ("primary", "filelists", "modules"):
            tree.getroot().remove(record)
    tree.write(contents)
    return copy


def repo_name(number, source):
    """dnf quotes this in its explanations."""
    return f"{number}:" + re.sub(r"[^A-Za-z0-9.]", "-", source["label"])


def load(major, sources, stand_in=None):
    conf = dnf.conf.Conf()
    conf.cachedir, conf.installroot = "/out/cache", "/work/root"
    conf.logdir = conf.persistdir = "/tmp"
    conf.substitutions.update(releasever=major, arch="x86_64", basearch="x86_64")
    conf.module_platform_id = f"platform:el{major}"
    conf.optional_metadata_types = ["filelists"]
    conf.best, conf.install_weak_deps = True, False
    base = dnf.Base(conf)
    for number, source in enumerate(sources):
        folder, label = Path(f"/in/sources/{number}"), source["label"]
        if source["is_rocky"]:
            check_signature(folder, label)
        address = trimmed_copy(folder, label).as_uri()
        name = repo_name(number, source)
        repo = base.repos.add_new_repo(name, conf, [address], skip_if_unavailable=False)
        # NVIDIA keeps each driver branch in a stream. A preference picks the branch instead.
        repo.module_hotfixes = label == "nvidia"
        try:
            repo.load()
        except dnf.exceptions.RepoError as error:
            raise Refusal(f"the index of {label} is damaged: {error}", ANOTHER_MIRROR)
    if stand_in:
        base.repos.add_new_repo(STAND_IN, conf, [stand_in.as_uri()], metadata_expire=0)
    base.fill_sack(load_system_repo=False)
    base.sack.add_excludes(base.sack.query().filter(arch__neq=["x86_64", "noarch"]))
    return base


def minor_release(base, major, sources):
    own = [repo_name(number, source) for number, source in enumerate(sources) if source["is_rocky"]]
    for package in base.sack.query().filter(name="rocky-release", reponame=own).latest():
        if package.version.startswith(f"{major}."):
            return package.version
    raise Refusal(
        f"the repository `rocky` has no rocky-release {major}.x",
        "check its address, and that its `components` include BaseOS",
    )


def stand_in_for(package):
    """Writes a repository whose one package provides all that `package` does, and needs nothing."""
    add, rpm = ElementTree.SubElement, "http://linux.duke.edu/metadata/rpm"
    index = ElementTree.Element("metadata", {"xmlns:rpm": rpm, "packages": "1"})
    entry = add(index, "package", type="rpm")
    add(entry, "name").text, add(entry, "arch").text = STAND_IN, "noarch"
    add(entry, "version", epoch="0", ver="1", rel="1")
    provides = add(add(entry, "format"), "rpm:provides")
    for capability in package.provides:
        name, _, version = str(capability).partition(" = ")
        epoch, _, version = version.rpartition(":")
        exact = {"flags": "EQ", "epoch": epoch or "0", "ver": version}
        add(provides, "rpm:entry", {"name": name} | (exact if version else {}))
    primary, folder = ElementTree.tostring(index), Path("/work", STAND_IN)
    contents = ElementTree.Element("repomd", xmlns=REPOMD.strip("{}"))
    record = add(contents, "data", type="primary")
    add(record, "checksum", type="sha256").text = hashlib.sha256(primary).hexdigest()
    add(record, "location", href="repodata/primary.xml")
    (folder / "repodata").mkdir(parents=True)
    (folder / "repodata/primary.xml").write_bytes(primary)
    (folder / "repodata/repomd.xml").write_bytes(ElementTree.tostring(contents))
    return folder


def keep_only(base, builds, is_wanted):
    """Hides the other builds of a package, provided that one is wanted."""
    others = [package for package in builds if not is_wanted(package)]
    if 0 < len(others) < len(builds):
        base.sack.add_excludes(base.sack.query().filter(pkg=others))


def prefer(base, preferences):
    for names, pattern in preferences:
        for name in {package.name for package in base.sack.query().filter(name__glob=names)}:
            keep_only(base, list(base.sack.query().filter(name=name)), lambda it: re.match(pattern, it.evr))


def hold(base, held):
    for name, version in held.items():
        keep_only(base, list(base.sack.query().filter(name=name)), lambda it: it.evr == version)


def add_local(base, name):
    try:
        [package] = base.add_remote_rpms([f"/in/local/{name}"])
    except OSError:
        raise Refusal(f"{name} is no RPM package", "fetch or build it again")
    base.goal.install(package=package)


def solve(base, names, alone):
    query = base.sack.query()
    candidates = {name: query.filter(name=name) or query.filter(provides=name) for name in names}
    if unknown := [f"`{name}`" for name in names if not candidates[name]]:
        raise Refusal(
            f"no repository has the package {', '.join(unknown)}",
            "check the name, or add its repository to the profile",
        )
    if alone:
        return [max(packages) for packages in candidates.values()]
    for packages in candidates.values():
        base.goal.install(select=dnf.selector.Selector(base.sack).set(pkg=packages))
    hint = "remove one of the packages named, or add the repository that has what they need"
    try:
        base.resolve()
    except dnf.exceptions.DepsolveError as error:
        raise Refusal(f"the packages cannot be installed together:\n{str(error).strip()}", hint)
    packages = sorted(it for it in base.transaction.install_set if it.name != STAND_IN)
    # dnf lets kernels stand side by side, and a lock has one version for each name.
    for name, count in Counter(package.name for package in packages).items():
        if count > 1:
            raise Refusal(f"the packages need {count} versions of {name}", hint)
    return packages


def served(package):
    kind, digest = package.chksum
    if kind not in STRONG_DIGESTS:
        raise Refusal(
            f"{package} has neither a SHA-256 nor a SHA-512 digest in its index",
            "index its repository with `createrepo_c --checksum sha256`",
        )
    return int(package.reponame.partition(":")[0]), {hawkey.chksum_name(kind): digest.hex()}


def built_from(package):
    """A source's file name lacks the epoch, which is that of its packages."""
    file = package.sourcerpm or f"{package.name}-{package.version}-{package.release}.src.rpm"
    name, version, release = file.rsplit(".", 2)[0].rsplit("-", 2)
    return f"{name} {f'{package.epoch}:' if package.epoch else ''}{version}-{release}"


def describe(package):
    is_local = package.reponame == hawkey.CMDLINE_REPO_NAME
    return {
        "name": package.name,
        "version": package.evr,
        "built_from": built_from(package),
        "location": Path(package.location).name if is_local else package.location,
        "size": package.downloadsize,
        "served": None if is_local else served(package),
    }


def answer(major, sources, names, alone, held, preferences, apart, files):
    try:
        base = load(major, sources)
        minor = minor_release(base, major, sources)
        if apart:
            [package, *_] = (it for it in base.sack.query().filter(name=apart[0]) if it.evr == apart[1])
            base = load(major, sources, stand_in_for(package))
            names = [*names, STAND_IN]
        for name in files:
            add_local(base, name)
        prefer(base, preferences)
        hold(base, held)
        packages = solve(base, names, alone)
        return {"solved": {"minor": minor, "packages": list(map(describe, packages))}}
    except Refusal as refusal:
        cause, hint = refusal.args
        return {"refused": {"cause": cause, "hint": hint}}


json.dump(answer(**json.load(sys.stdin)), sys.stdout)
