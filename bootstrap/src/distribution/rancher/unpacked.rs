//! What K3s and RKE2 would unpack at first boot, done in the bake.
//!
//! Both import every archive at the top of their images' folder at each start. So the archives lie in
//! a folder beneath it, the shelf, where RKE2 still looks for its runtime.

use anyhow::Result;
use nodekiln_profiles::{Role, Sha256Digest};

use super::{Rancher, settings::Settings};
use crate::{
    Plan, Software,
    distribution::Bootstrap,
    recipe::{Content, File, Unpacked},
};

const UNSHELVE: &str = "/usr/local/sbin/nodekiln-unshelve";

pub(super) fn of(rancher: Rancher, software: &Software) -> Result<Unpacked> {
    let store = rancher.data_path("agent/containerd");
    let program = format!(
        include_str!("files/unshelve.sh"),
        shelf = shelf(rancher),
        store = store,
        config = rancher.config_path("config.yaml"),
        unshelve = unshelve(rancher),
    );
    let mut files = vec![File::program(UNSHELVE, Content::Text(program))];
    files.extend([Role::Server, Role::Agent].map(|role| {
        let path = format!("/etc/systemd/system/{}.d/images.conf", rancher.unit(role));
        File::text(path, format!("[Service]\nExecStartPre={UNSHELVE}\n"))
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
    Ok(Unpacked { store, shelf: Some(shelf(rancher)), copy, files, script })
}

/// Lines for the join script. Agents learn of these settings from a server, so no image can tell.
pub(super) fn join_script(rancher: Rancher, plan: &Plan) -> String {
    let settings = Settings::of_cluster(&plan.spec);
    let renames = ["system-default-registry", "airgap-extra-registry"];
    // The embedded registry serves layers, which only an import keeps.
    match settings.is_on("embedded-registry") || renames.iter().any(|it| settings.get(it).is_some())
    {
        true => format!("[ ! -d {} ] || {}", shelf(rancher), unshelve(rancher)),
        false => String::new(),
    }
}

/// Lets the kubelet collect the baked images once no pod uses them. The next start pins its own.
pub(super) fn unpin(rancher: Rancher) -> String {
    let (ctr, pinned) = (format!("{} -n k8s.io images", rancher.ctr()), "io.cri-containerd.pinned");
    format!(
        "[ ! -d {} ] || for image in $({ctr} list -q 'labels.\"{pinned}\"==pinned,name~=/.*:'); do \
         {ctr} label \"$image\" {pinned}=; done\n",
        shelf(rancher)
    )
}

/// Until an upgrade has finished, a rollback may need the old archives.
pub(super) fn discard(rancher: Rancher) -> String {
    format!("rm -rf {}\n", shelf(rancher))
}

fn unshelve(rancher: Rancher) -> String {
    format!("{{ mv {0}/* {0}/.. && rmdir {0}; }}\n", shelf(rancher))
}

fn shelf(rancher: Rancher) -> String {
    rancher.data_path("agent/images/unpacked")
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
    fn a_node_that_cannot_use_the_store_gets_its_archives_back() {
        let unpacked = of(Rancher::K3s, &software("1.36.5+k3s1")).unwrap();
        let Content::Text(program) = &unpacked.files[0].content else { panic!("no script") };
        let imports = |config: &str, has_store: bool| {
            let root = tempfile::tempdir().unwrap();
            let at = |path: &str| root.path().join(path.trim_start_matches('/'));
            let store = format!("{}/io.containerd.snapshotter.v1.overlayfs", unpacked.store);
            let folders = [&shelf(Rancher::K3s), "/etc/rancher/k3s", &store];
            for folder in &folders[..if has_store { 3 } else { 2 }] {
                fs::create_dir_all(at(folder)).unwrap();
            }
            fs::write(at(folders[0]).join("a.tar"), "").unwrap();
            fs::write(at("/etc/rancher/k3s/config.yaml"), config).unwrap();
            let program = program.replace(" /var/", " var/").replace(" /etc/", " etc/");
            let run = || Command::new("sh").args(["-c", &program]).current_dir(&root).status();
            assert!(run().unwrap().success() && run().unwrap().success());
            at("/var/lib/rancher/k3s/agent/images/a.tar").exists()
        };
        assert!(!imports("node-name: a\nsnapshotter: overlayfs\ndocker: false\n", true));
        assert!(imports("snapshotter: btrfs\n", true));
        assert!(imports("node-name: a\n", false));
    }
}
