"""Repackages a Debian disk as signed RPMs, in the layout of Rocky's and Rancher's repositories.

Arguments: the raw disk, which lists its own files in /listing; Rocky's major release; and a folder
to fill with `www`, and with the public keys `rocky.asc` and `rancher.gpg`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

disk, major, out = sys.argv[1], sys.argv[2], Path(sys.argv[3]).absolute()
root = out / "root"
os.environ["GNUPGHOME"] = str(out / "gnupg")
os.environ["PATH"] += ":/usr/sbin"

# What makes the donor Debian or a node, and all that baking Rocky must do for itself.
DROPPED = re.compile(
    r"""/(boot|dev|proc|run|tmp|usr/local|usr/share/doc)/ | /lost\+found | /listing | .*\\
    | .*/(apt|dpkg|netplan|rancher)(/|$) | .*/modules\.(dep|alias)(\.bin)?$ | /etc/(fstab|resolv.conf)
    | /etc/systemd/system-generators | /etc/(default/grub|init\.d/|rc.\.d/|tmpfiles.d/kubernetes)
    | /etc/systemd/system/(.*/)?(cloud-|NetworkManager|k3s|ssh|.*(networkd|resolve|timesync|network1))""",
    re.VERBOSE,
)

# The first pattern that matches a path names its package.
OWNERS = {
    "setup": r"/etc/(passwd|group)$",
    "kernel-core": r"/usr/lib/modules/",
    "kernel-devel": r"/usr/src/kernels/",
    "shim-x64": r".*/rocky/(shim|mm)x64\.efi$",
    "grub2-efi-x64": r".*/grubx64\.efi$",
    "grub2-pc-modules": r"/usr/lib/grub/",
    "selinux-policy-targeted": r"/(etc|usr/share|var/lib)/selinux/",
    "NetworkManager": r".*NetworkManager",
    "cloud-init": r".*cloud",
    "systemd": r"",
}

EMPTY = """amd-ucode-firmware audit ca-certificates cloud-utils-growpart coreutils curl dbus dnf
    dracut-config-generic e2fsprogs findutils glibc-minimal-langpack grub2-tools grubby hostname
    iproute iptables-nft kernel-modules-extra kmod libselinux-utils linux-firmware microcode_ctl
    openssh-server passwd policycoreutils procps-ng rootfiles shadow-utils sudo systemd-pam
    systemd-udev tar util-linux zstd unwanted
    diffutils gawk gcc gcc-c++ grep patch sed""".split()

# Both leave a mark if they really run. The kernel's scriptlet calls them as Rocky's does.
KERNEL_SCRIPT = """%posttrans -n kernel-core
dracut -f || exit
/usr/bin/kernel-install add $(ls /usr/lib/modules) /usr/lib/modules/*/vmlinuz || exit
echo ran >/etc/kernel-scriptlet
"""
SPY = "#!/bin/sh\ntouch /boot/made-for-the-host\n"

# How GRUB's modules for BIOS are compiled.
GRUB_FLAGS = """-Os -m32 -mregparm=3 -mrtd -fno-pic -fno-stack-protector -fcf-protection=none
    -fno-asynchronous-unwind-tables""".split()

CHRONY_SCRIPT = "%pre -n chrony\nuseradd --system --user-group chrony\n"


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr}")


def donor_files():
    """Unpacks the donor, and returns the attributes of each path that is kept."""
    with open(disk, "rb") as table:
        # The first sector of the GPT's third partition.
        table.seek(1024 + 2 * 128 + 32)
        offset = int.from_bytes(table.read(8), "little") * 512
    root.mkdir(parents=True)
    run("debugfs", "-R", f"rdump / {root}", f"{disk}?offset={offset}")
    files = {}
    for line in (root / "listing").read_text().splitlines():
        kind, mode, user, group, path = line.split(" ", 4)
        if not DROPPED.match(path) and os.path.lexists(f"{root}{path}"):
            folder = "%dir " if kind == "d" else ""
            files[path] = f"{folder}%attr({'-' if kind == 'l' else mode},{user},{group})"
    return files


def cloud_config():
    """The donor's, with the distribution and the order of renderers that Rocky's has."""
    order = {
        "9": "sysconfig, eni, netplan, network-manager, networkd",
        "10": "eni, netplan, network-manager, sysconfig, networkd",
    }[major]
    lines = rf"\1distro: rocky\n\1network: {{renderers: [{order}]}}"
    text, count = re.subn(r"(?m)^( +)distro: debian$", lines, (root / "etc/cloud/cloud.cfg").read_text())
    assert count == 1, "the donor's cloud.cfg names no distribution"
    return text


def rearrange(files):
    """Puts things where Rocky has them."""

    def add(path, content, attributes="%attr(644,root,root)"):
        file = Path(f"{root}{path}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.read_bytes() if isinstance(content, Path) else content.encode())
        files[path] = attributes

    program, units = "%attr(755,root,root)", "/usr/lib/systemd/system"
    [kernel] = root.glob("boot/vmlinuz-*")
    add(f"/usr/lib/modules/{kernel.name.removeprefix('vmlinuz-')}/vmlinuz", kernel)
    add(f"/usr/src/kernels/{kernel.name.removeprefix('vmlinuz-')}/Module.symvers", "")
    add("/boot/efi/EFI/rocky/shimx64.efi", root / "usr/lib/shim/shimx64.efi.signed")
    add("/boot/efi/EFI/rocky/mmx64.efi", root / "usr/lib/shim/mmx64.efi.signed")
    add("/boot/efi/EFI/rocky/grubx64.efi", next(root.glob("usr/lib/grub/*/grubx64.efi.signed")))
    add("/usr/bin/grub2-mkimage", root / "usr/bin/grub-mkimage", program)
    add("/usr/bin/dracut", SPY, program)
    add("/usr/lib/kernel/install.d/20-grub.install", SPY, program)
    ssh = (root / f".{units}/ssh.service").read_text()
    add(f"{units}/sshd.service", ssh.replace("Alias=sshd.service", ""))
    del files[f"{units}/ssh.service"]
    add(f"{units}/chronyd.service", "[Service]\nExecStart=sleep infinity\n[Install]\nWantedBy=multi-user.target\n")
    database = "/var/lib/rpm" if major == "9" else "/usr/lib/sysimage/rpm"
    add("/etc/rpm/macros.database", f"%_dbpath {database}\n")
    add("/usr/lib/os-release", f'NAME="Rocky Linux"\nID="rocky"\nVERSION_ID="{major}.8"\n')
    add("/etc/cloud/cloud.cfg", cloud_config())
    # With this plugin there, cloud-init takes the sysconfig renderer to be usable.
    add("/usr/lib64/NetworkManager/stand-in/libnm-settings-plugin-ifcfg-rh.so", "")
    run("gcc", "-c", *GRUB_FLAGS, Path(__file__).with_name("blscfg.c"), "-o", out / "blscfg.mod")
    add("/usr/lib/grub/i386-pc/blscfg.mod", out / "blscfg.mod")
    add("/usr/bin/capable", root / "usr/bin/true", "%caps(cap_net_raw=ep) %attr(750,root,chrony)")


def build(name, packages):
    """`packages` has each one's tags and file list. Returns a folder of signed RPMs."""
    spec = f"Name: {name}\nVersion: 1\nRelease: 1.el{major}\nSummary: -\nLicense: -\n%description\n"
    for package, (tags, files) in packages.items():
        spec += f"%package -n {package}\nSummary: -\nAutoReqProv: no\n{tags}\n"
        spec += f"%description -n {package}\n%files -n {package}\n{files}"
    (out / "spec").write_text(spec)
    macros = {
        "_topdir": out / "rpmbuild",
        "_rpmdir": out / name,
        "_rpmfilename": "%%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm",
        "_binary_payload": "w1.zstdio",
        "_build_id_links": "none",
        "__check_files": "%{nil}",
        "_buildhost": "stand-in",
    }
    defines = [f"--define={macro} {value}" for macro, value in macros.items()]
    run("rpmbuild", "-bb", "--quiet", "--noclean", "--buildroot", root, *defines, out / "spec")
    return sorted((out / name).glob("*.rpm"))


def sign(rpms, key):
    run("rpmsign", "--addsign", f"--define=_gpg_name {key}", f"--define=__gpg {shutil.which('gpg')}", *rpms)


def publish(rpms, folder, key):
    """Indexes `rpms` in `folder`, and signs the index if there is a key."""
    folder = out / "www" / folder
    folder.mkdir(parents=True)
    for rpm in rpms:
        place = folder / "Packages" / rpm.name[0].lower()
        place.mkdir(parents=True, exist_ok=True)
        os.link(rpm, place / rpm.name)
    run("createrepo_c", "--quiet", folder)
    if key:
        run("gpg", "--local-user", key, "--armor", "--detach-sign", folder / "repodata/repomd.xml")


def rocky_packages(files):
    lists = dict.fromkeys(OWNERS, "")
    for path, attributes in files.items():
        owner = next(name for name, pattern in OWNERS.items() if re.match(pattern, path))
        # A `?` stands for each character that rpm would read as part of a pattern.
        lists[owner] += '%s "%s"\n' % (attributes, re.sub(r"[][{}%]", "?", path))
    capable = next(line for line in lists["systemd"].splitlines(True) if "%caps" in line)
    lists["systemd"] = lists["systemd"].replace(capable, "")
    packages = {name: ("Requires(pre): setup" * (name != "setup"), lists[name]) for name in lists}
    packages["systemd"] = ("Requires(pre): setup\nProvides: /bin/sh", lists["systemd"])
    packages["kernel-core"] = ("Requires(pre): systemd", lists["kernel-core"] + KERNEL_SCRIPT)
    packages["chrony"] = ("Epoch: 2\nRequires(pre): /usr/sbin/useradd", capable + CHRONY_SCRIPT)
    packages["kernel"] = ("Requires: kernel-core\nRecommends: unwanted", "")
    packages["make"] = ("Requires: systemd", "")
    packages["rocky-release"] = (f"Version: {major}.8", "")
    packages["container-selinux"] = ("Epoch: 4\nRequires: /usr/lib/os-release", "")
    return packages | dict.fromkeys(EMPTY, ("", ""))


def main():
    files = donor_files()
    rearrange(files)
    for key in ("rocky", "rancher", "stranger"):
        run("gpg", "--quiet", "--batch", "--passphrase", "", "--quick-generate-key", key, "rsa2048")
    run("gpg", "--output", out / "rocky.asc", "--armor", "--export", "rocky")
    run("gpg", "--output", out / "rancher.gpg", "--export", "rancher")

    rocky = build("rocky", rocky_packages(files))
    sign(rocky, "rocky")
    apps = [rpm for rpm in rocky if rpm.name.startswith(("cloud-", "container-"))]
    for name, rpms in {"BaseOS": set(rocky) - set(apps), "AppStream": apps, "extras": []}.items():
        publish(rpms, f"pub/rocky/{major}.8/{name}/x86_64/os", "rocky")
    (out / f"www/pub/rocky/{major}").symlink_to(f"{major}.8")

    policy = build("rancher", {"k3s-selinux": ("Requires: container-selinux", "")})
    newer = build("newer", {"k3s-selinux": ("Version: 2", "")})
    foreign = build("stranger", {"foreign": ("", "")})
    others = build("others", {"unsigned": ("", ""), "broken": ("Requires: absent", "")})
    sign(policy + newer, "rancher")
    sign(foreign, "stranger")
    publish(policy + foreign + others, f"rancher/el{major}", None)
    publish(policy + newer, f"later/el{major}", None)
    shutil.rmtree(root)


(out / "gnupg").mkdir(mode=0o700, parents=True)
try:
    main()
finally:
    run("gpgconf", "--kill", "gpg-agent")
