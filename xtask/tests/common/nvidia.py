"""Makes signed repositories in NVIDIA's layout, whose packages are stand-ins for its driver.

The modules and libraries are real ELF files that state a version and do nothing. Arguments: `deb`,
`rpm`, or `ubuntu` with a kernel's release; and a folder, which gets `cuda/`, `toolkit/` and a
registry under `v2/`. For `ubuntu` it gets unsigned packages under Ubuntu's names instead.
"""

import hashlib
import io
import json
import os
import shutil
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
    tree = scratch / f"{name}-{version}"
    tree.mkdir()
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
    add = lambda name, *rest, **tags: package(out / "cuda", name, version, *rest, **tags)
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


def publish(folder, *key_files):
    if kind == "rpm":
        gpg = f"--define=__gpg {shutil.which('gpg')}"
        run("rpmsign", "--addsign", "--define=_gpg_name nvidia", gpg, *folder.rglob("*.rpm"))
        run("createrepo_c", "--quiet", folder)
    else:
        (folder / "Packages").write_bytes(run("apt-ftparchive", "packages", ".", cwd=folder))
        release = run("apt-ftparchive", "release", ".", cwd=folder)
        (folder / "InRelease").write_bytes(run("gpg", "--clearsign", input=release))
    for name in key_files:
        (folder / name).write_bytes(run("gpg", "--export", "--armor"))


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
        package(out, name, version, files)


def main():
    if kind == "ubuntu":
        return ubuntu(sys.argv[2])
    run("gpg", "--quiet", "--batch", "--passphrase", "", "--quick-generate-key", "nvidia", "rsa2048")
    # The branch's newest release lacks its source, and a later branch stands beside it.
    for version, has_source in (("595.10.01", True), ("595.20.02", False), ("610.10.01", True)):
        driver(version, has_source)
    publish(out / "cuda", "8793F200.pub", "D42D0685.pub")
    toolkit = {f"usr/bin/{name}": program(name) for name in ("nvidia-container-runtime", "nvidia-ctk")}
    package(out / "toolkit", "nvidia-container-toolkit", "1.20.0", toolkit)
    publish(out / "toolkit", "gpgkey")
    registry()


try:
    main()
finally:
    run("gpgconf", "--kill", "gpg-agent")
    shutil.rmtree(scratch)
