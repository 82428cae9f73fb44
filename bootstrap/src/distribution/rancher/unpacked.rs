//! What K3s and RKE2 would unpack at first boot, done in the bake.
//!
//! Both import every archive in their images' folder at each start, unless the file `.cache.json` there
//! lists it.

use anyhow::Result;
use nodekiln_profiles::{Role, Sha256Digest};

use super::{Rancher, settings::Settings};
use crate::{
    Plan, Software,
    distribution::Bootstrap,
    recipe::{Content, File, Unpacked},
};

const CHECK_STORE: &str = "/usr/local/sbin/nodekiln-check-image-store";

pub(super) fn of(rancher: Rancher, software: &Software) -> Result<Unpacked> {
    let store = rancher.data_path("agent/containerd");
    let program = format!(
        include_str!("files/check-image-store.sh"),
        cache = import_cache(rancher),
        store = store,
        config = rancher.config_path("config.yaml"),
    );
    let mut files = vec![File::program(CHECK_STORE, Content::Text(program))];
    files.extend([Role::Server, Role::Agent].map(|role| {
        File::text(drop_in(rancher, role), format!("[Service]\nExecStartPre={CHECK_STORE}\n"))
    }));
    let (copy, script) = match rancher {
        // Any subcommand makes it unpack the programs that it carries.
        Rancher::K3s => (None, "timeout 300 /usr/local/bin/k3s ctr --version\n".to_owned()),
        Rancher::Rke2 => {
            let (image, folder) = runtime(&software.kubernetes.to_string());
            let mark = format!("[ ! -d {folder} ] || printf %s {image} >{folder}/.extracted\n");
            (Some((image.parse()?, folder)), mark)
        }
    };
    Ok(Unpacked { store, import_cache: Some(import_cache(rancher)), copy, files, script })
}

/// Lines for the join script. Agents learn of these settings from a server, so no image can tell.
pub(super) fn join_script(rancher: Rancher, plan: &Plan) -> String {
    let settings = Settings::of_cluster(&plan.spec);
    let renames = ["system-default-registry", "airgap-extra-registry"];
    // The embedded registry serves layers, which only an import keeps.
    if settings.is_on("embedded-registry") || renames.iter().any(|key| settings.get(key).is_some())
    {
        format!("rm -f {}\n", import_cache(rancher))
    } else {
        String::new()
    }
}

/// Leaves a baked node's images to the release, which from its next start imports and pins the new ones.
/// Some releases clear their pins at each start, and do not set them again for an archive in the cache.
pub(super) fn hand_over(rancher: Rancher) -> String {
    format!(
        include_str!("files/unpin-images.sh"),
        drop_in = drop_in(rancher, Role::Server),
        cache = import_cache(rancher),
        ctr = rancher.ctr()
    )
}

/// Images that were baked before the import cache have their archives in this folder, where every
/// start would import them again. A rollback needs them until the upgrade has finished.
pub(super) fn discard(rancher: Rancher) -> String {
    format!("rm -rf {}\n", rancher.data_path("agent/images/unpacked"))
}

fn drop_in(rancher: Rancher, role: Role) -> String {
    format!("/etc/systemd/system/{}.d/images.conf", rancher.unit(role))
}

fn import_cache(rancher: Rancher) -> String {
    rancher.data_path("agent/images/.cache.json")
}

/// The image of RKE2's programs and charts, and the folder that it extracts them to.
fn runtime(version: &str) -> (String, String) {
    let tag = version.replace('+', "-");
    let image = format!("rancher/rke2-runtime:{tag}");
    let folder = format!("data/{tag}-{:.12}", Sha256Digest::of(&image));
    (image, Rancher::Rke2.data_path(&folder))
}

#[cfg(test)]
mod tests {
    use std::{fs, process::Command};

    use super::*;
    use crate::testing::software;

    /// The folder is from the log in rancher/rke2's issue 2443.
    #[test]
    fn the_runtime_lies_where_rke2_extracts_it() {
        let folder = "/var/lib/rancher/rke2/data/v1.22.6-rke2r1-e6c1502b55cd";
        assert_eq!(runtime("v1.22.6+rke2r1").1, folder);
    }

    #[test]
    fn a_node_that_cannot_use_the_store_imports_its_archives() {
        let unpacked = of(Rancher::K3s, &software("1.36.5+k3s1")).unwrap();
        let Content::Text(program) = &unpacked.files[0].content else { panic!("no script") };
        let imports = |config: &str, has_store: bool| {
            let root = tempfile::tempdir().unwrap();
            let at = |path: &str| root.path().join(path.trim_start_matches('/'));
            let store = format!("{}/io.containerd.snapshotter.v1.overlayfs", unpacked.store);
            let folders = ["/var/lib/rancher/k3s/agent/images", "/etc/rancher/k3s", &store];
            for folder in &folders[..if has_store { 3 } else { 2 }] {
                fs::create_dir_all(at(folder)).unwrap();
            }
            fs::write(at(&import_cache(Rancher::K3s)), "{}").unwrap();
            fs::write(at("/etc/rancher/k3s/config.yaml"), config).unwrap();
            let program = program.replace(" /var/", " var/").replace(" /etc/", " etc/");
            let run = || Command::new("sh").args(["-c", &program]).current_dir(&root).status();
            assert!(run().unwrap().success() && run().unwrap().success());
            !at(&import_cache(Rancher::K3s)).exists()
        };
        assert!(!imports("node-name: a\nsnapshotter: overlayfs\ndocker: false\n", true));
        assert!(imports("snapshotter: btrfs\n", true));
        assert!(imports("node-name: a\n", false));
    }
}
