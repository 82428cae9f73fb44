"""Makes signed repositories in NVIDIA's layout, whose packages are stand-ins for its driver.

The modules and libraries are real ELF files that state a version and do nothing. Arguments: `deb`,
`rpm`, or `ubuntu` with a kernel's release; and a folder. That gets `toolkit/`, a registry under
`v2/`, and CUDA repositories: `debian12/` and `debian13/`, or `rhel9/`. For `ubuntu` it gets unsigned
packages under Ubuntu's names instead, in `restricted/` and `multiverse/`.

The keys, digests and indexes have the real ones' oddities, each noted where it is made.
"""

import hashlib
import io
import json
import lzma
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

kind, out = sys.argv[1], Path(sys.argv[-1]).absolute()
scratch = Path(tempfile.mkdtemp())
os.environ["GNUPGHOME"] = str(scratch)
LIB = "usr/lib64" if kind == "rpm" else "usr/lib/x86_64-linux-gnu"
BLANK = "@" * 64

MODULE = """__attribute__((section(".modinfo"))) const char info[] =
    "version=%s\\0license=Dual MIT/GPL\\0vermagic=%s SMP";
const struct { unsigned short id, board, vendor; const char *name; } boards[] = {%s};
"""
MAKEFILE = """modules:
\tfor name in nvidia nvidia-uvm; do sed "s/%s/$$(printf %%-64s $(KERNEL_UNAME))/" module.o >$$name.ko; done
""" % BLANK


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def compiled(source, *flags):
    run("gcc", "-x", "c", "-", "-o", scratch / "made", *flags, input=source.encode())
    return (scratch / "made").read_bytes()


def module(version):
    return compiled(MODULE % (version, BLANK, "{0x2330, 1, 0x10de}," * 20), "-c")


def program(text):
    return f"#!/bin/sh\necho {text}\n".encode()


def user_space(version):
    source = f'const char *version = "{version}";'
    # The stand-in for Rocky has Debian's ldconfig, which does not look in /usr/lib64 unless told.
    path = {"etc/ld.so.conf.d/stand-in.conf": f"/{LIB}\n".encode()}
    return path | {"usr/bin/nvidia-smi": program(f"NVIDIA-SMI {version}")} | {
        f"{LIB}/{name}.so.{version}": compiled(source, "-shared", "-fPIC", f"-Wl,-soname,{name}.so.1")
        for name in ("libcuda", "libnvidia-ml")
    }


def firmware(version):
    return {f"usr/lib/firmware/nvidia/{version}/gsp_ga10x.bin": b"stand-in"}


def package(folder, name, version, files, needs="", provides=""):
    tree = Path(tempfile.mkdtemp(dir=scratch))
    tree.chmod(0o755)
    for path, content in files.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_bytes(content)
        (tree / path).chmod(0o755)
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "rpm":
        tags = "".join(f"{tag}: {it}\n" for tag, it in (("Requires", needs), ("Provides", provides)) if it)
        (scratch / "spec").write_text(
            f"Name: {name}\nEpoch: 3\nVersion: {version}\nRelease: 1\nSummary: -\nLicense: -\n"
            f"AutoReqProv: no\n{tags}%description\n%files\n" + "".join(f"/{path}\n" for path in files)
        )
        macros = [f"_topdir {scratch}", f"_rpmdir {folder}", "_build_id_links none"]
        defines = [f"--define={macro}" for macro in macros]
        run("rpmbuild", "-bb", "--quiet", "--buildroot", tree, *defines, scratch / "spec")
    else:
        (tree / "DEBIAN").mkdir()
        (tree / "DEBIAN/control").write_text(
            f"Package: {name}\nVersion: {version}-1\nArchitecture: amd64\nMaintainer: none\n"
            f"Description: stand-in\nDepends: {needs or 'apt'}\n"
        )
        run("dpkg-deb", "--root-owner-group", "--build", tree, folder, env=os.environ | {"SOURCE_DATE_EPOCH": "0"})


def driver(version, has_source):
    """As in NVIDIA's own, the package with the source asks for DKMS, which no repository here has."""
    add = lambda name, *rest, **tags: package(scratch / "cuda", name, version, *rest, **tags)
    source = {f"usr/src/nvidia-{version}/{name}": content for name, content in
              (("Makefile", MAKEFILE.encode()), ("module.o", module(version)))}
    add("nvidia-fabricmanager", {"usr/bin/nv-fabricmanager": program(version), **FABRIC_UNIT})
    if kind == "rpm":
        add("nvidia-driver-cuda", user_space(version), f"nvidia-kmod-common = 3:{version}")
        add("nvidia-kmod-common", firmware(version), f"nvidia-kmod = 3:{version}")
        if has_source:
            add("kmod-nvidia-open-dkms", source, "dkms", f"nvidia-kmod = 3:{version}")
    else:
        add("nvidia-driver-cuda", user_space(version))
        add("firmware-nvidia-gsp", firmware(version))
        add("nvidia-modprobe", {})
        if has_source:
            add("nvidia-kernel-open-dkms", source, "dkms")


FABRIC_UNIT = {
    "usr/lib/systemd/system/nvidia-fabricmanager.service":
        b"[Service]\nExecStart=/usr/bin/nv-fabricmanager\n[Install]\nWantedBy=multi-user.target\n"
}


def make_keys():
    gpg = ("gpg", "--quiet", "--batch", "--passphrase", "", "--faked-system-time", "20170101T000000")
    # The CUDA keys for Debian 12 and Rocky 9 are self-signed with SHA-1.
    for name, digest in (("older", "SHA1"), ("newer", "SHA512"), ("toolkit", "SHA512")):
        run(*gpg, "--cert-digest-algo", digest, "--quick-generate-key", name, "rsa2048", "sign", "never")
    # The toolkit's has a subkey that has expired.
    listing = run("gpg", "--with-colons", "--list-keys", "toolkit").decode().splitlines()
    fingerprint = next(line for line in listing if line.startswith("fpr:")).split(":")[9]
    run(*gpg, "--quick-add-key", fingerprint, "rsa2048", "sign", "1y")


def sign_rpms(rpms, key):
    run("rpmsign", "--addsign", f"--define=_gpg_name {key}", f"--define=__gpg {shutil.which('gpg')}", *rpms)


def keep_only_weak_digests(rpm):
    """Leaves an unsigned package with SHA-1 and MD5 alone, by renumbering its other digests' tags."""
    data = bytearray(rpm.read_bytes())

    def header(start):
        """Each tag's place and that of its value, and the header's end."""
        count, size = struct.unpack_from(">II", data, start + 8)
        values = start + 16 * (count + 1)
        entries = ((place, *struct.unpack_from(">III", data, place)) for place in range(start + 16, values, 16))
        return {tag: (place, values + offset) for place, tag, _, offset in entries}, values + size

    signatures, end = header(96)
    start = end + -end % 8
    tags, end = header(start)
    sha1, sha256, md5, payload_digests = 269, 273, 1004, (5092, 5093, 5097)
    struct.pack_into(">I", data, signatures[sha256][0], 900)
    for tag in payload_digests:
        struct.pack_into(">I", data, tags[tag][0], tag + 10000)
    struct.pack_into("40s", data, signatures[sha1][1], hashlib.sha1(data[start:end]).hexdigest().encode())
    struct.pack_into("16s", data, signatures[md5][1], hashlib.md5(data[start:]).digest())
    rpm.write_bytes(data)


def publish(folder, key, key_file, digest):
    """Indexes `folder`. The index's own parts are listed by `digest` alone."""
    if kind == "rpm":
        run("createrepo_c", "--quiet", "--checksum", digest, folder)
        run("gpg", "--local-user", key, "--armor", "--detach-sign", folder / "repodata/repomd.xml")
    else:
        index = run("apt-ftparchive", "packages", ".", cwd=folder)
        release = f"Architectures: amd64\nDate: Fri, 27 Apr 2018 21:29:25 +0000\n{digest.upper()}:\n"
        for name, content in (("Packages", index), ("Packages.xz", lzma.compress(index))):
            (folder / name).write_bytes(content)
            release += f" {hashlib.new(digest, content).hexdigest()} {len(content)} {name}\n"
        (folder / "InRelease").write_bytes(run("gpg", "--local-user", key, "--clearsign", input=release.encode()))
    (folder / key_file).write_bytes(run("gpg", "--export", "--armor", key))


def toolkit():
    """Many versions stand side by side. Before 1.18.1, an RPM has only weak digests."""
    folder = out / "toolkit"
    package(folder, "libnvidia-container1", "1.17.8", {f"{LIB}/libnvidia-container.txt": b"stand-in"})
    programs = {f"usr/bin/{name}": program(name) for name in ("nvidia-container-runtime", "nvidia-ctk")}
    for version in ("1.9.0", "1.17.8", "1.19.0", "1.20.0"):
        package(folder, "nvidia-container-toolkit", version, programs, "libnvidia-container1")
    if kind == "rpm":
        for rpm in [*folder.rglob("*-1.9.0-*.rpm"), *folder.rglob("*-1.17.8-*.rpm")]:
            keep_only_weak_digests(rpm)
        sign_rpms(folder.rglob("*.rpm"), "toolkit")
    publish(folder, "toolkit", "gpgkey", "sha512")


def cuda(name, key, key_file):
    folder = Path(shutil.copytree(scratch / "cuda", out / name))
    if kind == "rpm":
        sign_rpms(folder.rglob("*.rpm"), key)
        # It holds some of the toolkit too, signed with that one's key.
        shutil.copy(next((out / "toolkit").rglob("*-1.19.0-*.rpm")), folder)
    publish(folder, key, key_file, "sha256")


def registry():
    def blob(media_type, content, folder="blobs"):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        (out / "v2/plugin" / folder).mkdir(parents=True, exist_ok=True)
        (out / "v2/plugin" / folder / digest).write_bytes(content)
        return {"mediaType": f"application/vnd.oci.image.{media_type}", "digest": digest, "size": len(content)}

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("stand-in"))
    layer = blob("layer.v1.tar", archive.getvalue())
    config = {"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]}}
    manifest = json.dumps({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [layer],
    }).encode()
    blob("manifest.v1+json", manifest, "manifests")
    (out / "v2/plugin/manifests/1").write_bytes(manifest)


def ubuntu(release, version="580.10.01"):
    built = module(version).replace(BLANK.encode(), release.ljust(len(BLANK)).encode())
    modules = {f"usr/lib/modules/{release}/kernel/nvidia/{name}.ko": built for name in ("nvidia", "nvidia-uvm")}
    for name, files in {
        "linux-modules-nvidia-580-server-open-generic": modules,
        "libnvidia-compute-580-server": user_space(version),
        "nvidia-kernel-common-580-server": firmware(version),
        "nvidia-compute-utils-580-server": {},
        "nvidia-utils-580-server": {},
    }.items():
        package(out / "restricted", name, version, files)
    manager = {"usr/bin/nv-fabricmanager": program(version), **FABRIC_UNIT}
    package(out / "multiverse", "nvidia-fabricmanager-580", version, manager)


def main():
    if kind == "ubuntu":
        return ubuntu(sys.argv[2])
    make_keys()
    toolkit()
    # The branch's newest release lacks its source, and a later branch stands beside it.
    for version, has_source in (("595.10.01", True), ("595.20.02", False), ("610.10.01", True)):
        driver(version, has_source)
    if kind == "rpm":
        cuda("rhel9", "older", "D42D0685.pub")
    else:
        cuda("debian12", "older", "3bf863cc.pub")
        cuda("debian13", "newer", "8793F200.pub")
    registry()


try:
    main()
finally:
    run("gpgconf", "--kill", "gpg-agent")
    shutil.rmtree(scratch)
