//! Takes Ubuntu's path from lock to boot, with the real apt and dpkg.
//!
//! The repository is a stand-in: signed, on loopback and in Ubuntu's layout, it holds Debian's
//! packages, and empty ones under the names that only Ubuntu has.

mod common;

use std::{fs, os::unix::fs::symlink, process::Command};

use common::{
    Project,
    firmware::{Firmware, Hardware, boot},
    nvidia,
    server::serve_folder,
};
use nodekiln_profiles::{
    ProfileSource,
    lock::{Architecture, Lock},
    read::Text,
};

const MAKE_REPOSITORY: &str = r#"
export GNUPGHOME=$PWD/gnupg
mkdir -m 700 gnupg
gpg --batch --quiet --passphrase '' --quick-generate-key test ed25519
gpg --export --armor >key.asc
cd served/ubuntu
empty() {
    mkdir -p "$1/DEBIAN"
    printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: none\nDescription: stand-in\nDepends: %s\n' \
        "$1" "$2" "$3" >"$1/DEBIAN/control"
    SOURCE_DATE_EPOCH=0 dpkg-deb -Zzstd --root-owner-group --build "$1" "$4" >/dev/null
}
mkdir -p pool/new ../corp
empty linux-image-virtual 1 linux-image-cloud-amd64 pool/main
empty initramfs-tools 1 apt pool/main
empty grub-pc 3 grub-pc-bin pool/main
empty app 1 apt pool/main
empty other 1 apt pool/main
empty app 2 apt pool/new
empty other 2 apt pool/new
empty corp-agent 1 apt ../corp
sign() {
    apt-ftparchive -o "APT::FTPArchive::Release::Suite=$2" release "$1" | gpg --clearsign >signed
    mv signed "$1/InRelease"
}
# The suite `later` takes the place of the updates half way through the test.
for suite in noble:main noble-updates: noble-security: later:new; do
    name=${suite%:*} pool=${suite#*:}
    for component in main restricted universe; do
        mkdir -p "dists/$name/$component/binary-amd64"
        : >"dists/$name/$component/binary-amd64/Packages"
    done
    [ -z "$pool" ] || apt-ftparchive packages "pool/$pool" >"dists/$name/main/binary-amd64/Packages"
    sign "dists/$name" "$(echo "$name" | sed s/later/noble-updates/)"
done
cd ../corp
apt-ftparchive packages . >Packages
sign . ''
gpgconf --kill all
"#;

#[test]
#[ignore = "downloads packages and boots a VM"]
fn a_stand_in_for_ubuntu_locks_reproduces_and_boots() {
    let project = Project::with_kept_store(&[]);
    let base = "debian13-kubeadm-1.32";
    project.build(base);
    let Ok(ProfileSource::Builtin(builtin)) = ProfileSource::find(base, "".as_ref()) else {
        panic!("{base}")
    };
    let lock = |text: &str| {
        Lock::parse(&Text::new("lock", text)).unwrap().arch.remove(&Architecture::X86_64).unwrap()
    };
    fs::create_dir_all(project.path("served/ubuntu/pool/main")).unwrap();
    for package in lock(builtin.lock.unwrap()).os.packages {
        let link = project.path("served/ubuntu/pool/main").join(package.path.file_name());
        symlink(project.path(format!("home/store/v1/files/{}", package.sha256)), link).unwrap();
    }
    let installed = lock(builtin.lock.unwrap()).os.packages;
    let mut images = installed.iter().filter_map(|it| it.name.strip_prefix("linux-image-"));
    let release = images.find(|rest| rest.starts_with(char::is_numeric)).unwrap();
    nvidia::make(&["ubuntu", release], &project.path("served/ubuntu/pool/main")).unwrap();
    let made = project.transcript(
        Command::new("sh").args(["-ec", MAKE_REPOSITORY]).current_dir(project.path("")),
    );
    assert!(made.starts_with("exit 0"), "{made}");

    let url = serve_folder(project.path("served")).unwrap();
    let profile = format!(
        "extends = '{base}'\nos = 'ubuntu2404'\npackages = ['app', 'other', 'corp-agent']
        repositories.corp = {{ url = '{url}/corp', key = 'key.asc' }}\n"
    );
    let lock_with = |arguments: &str| {
        let mut command = project.online_command(&format!("lock node.toml{arguments}"));
        project.transcript(command.env("NODEKILN_UBUNTU_MIRROR", format!("{url}/ubuntu")))
    };
    // Ubuntu's own key did not sign this mirror.
    project.write("node.toml", &profile);
    project.write("node.lock", builtin.lock.unwrap());
    let refused = lock_with("");
    assert!(refused.starts_with("exit 1") && refused.contains("is not signed"), "{refused}");

    project.write(
        "node.toml",
        &format!("{profile}repositories.ubuntu = {{ url = '{url}/ubuntu', key = 'key.asc' }}"),
    );
    let versions = |arguments| {
        let said = lock_with(arguments);
        assert!(said.starts_with("exit 0"), "{said}");
        let os = lock(&project.read("node.lock")).os;
        ["app", "other"].map(|name| os.package(name).unwrap().version.to_string())
    };
    assert_eq!(versions(""), ["1", "1"]);
    let suites = project.path("served/ubuntu/dists");
    fs::remove_dir_all(suites.join("noble-updates")).unwrap();
    fs::rename(suites.join("later"), suites.join("noble-updates")).unwrap();
    assert_eq!(versions(""), ["1", "1"]);
    assert_eq!(versions(" --update app"), ["2", "1"]);

    let with_gpu =
        format!("{}\ngpu = {{ model = 'h100', toolkit = false }}", project.read("node.toml"));
    project.write("gpu.toml", &with_gpu);
    assert_eq!(project.json("build gpu.toml --format raw")["gpu"]["driver"], "580.10.01");
    assert!(!project.read("gpu.lock").contains(".modules]"), "Ubuntu's modules come compiled");

    assert_eq!(project.json("verify node.toml")["identical"], true);
    let script =
        "dpkg-query -W app other corp-agent linux-image-virtual; mount -a; ls /boot/efi/EFI";
    insta::assert_snapshot!(
        boot(&project.build("node.toml"), Firmware::Bios, Hardware::Virtio, script).unwrap()
    );
}
