//! Inputs shared by this crate's tests.

pub(crate) mod clusters;

use k8s_openapi::api::core::v1::Pod;
use nodekiln_bootstrap::{Assignments, Contents, Plan};
use nodekiln_images::{DiskFormat, Image};
use nodekiln_profiles::{ClusterFile, ProfileSource, Sha256Digest, read::Text};
use serde_json::json;

pub(crate) fn plan() -> Plan {
    let text = Text::new("x", "name = 'x'\nprofile = 'x'\npools.cp.role = 'server'");
    let profile =
        ProfileSource::find("debian13-kubeadm-1.31", "".as_ref()).unwrap().load().unwrap();
    let file = ClusterFile::parse(text, None).unwrap();
    Plan::new(
        &file,
        &Contents::of_profile(&profile).into(),
        &Default::default(),
        &mut Assignments::default(),
    )
    .unwrap()
}

pub(crate) fn image() -> Image {
    Image {
        selinux: false,
        needs_avx2: false,
        disk: "/store/disk.qcow2".into(),
        format: DiskFormat::Qcow2,
        sha256: Sha256Digest::of(""),
        kernel: "/store/vmlinuz".into(),
        initrd: "/store/initrd".into(),
        cmdline: "root=LABEL=root rw".into(),
        gpu: None,
    }
}

/// A running pod on node `a`, whose owner is given by kind and name.
pub(crate) fn pod(name: &str, owner: Option<(&str, &str)>, ready: bool) -> Pod {
    let owner_json =
        |(kind, name)| json!({"apiVersion": "v1", "kind": kind, "name": name, "uid": ""});
    serde_json::from_value(json!({
        "metadata": {"name": name, "uid": name, "ownerReferences": Vec::from_iter(owner.map(owner_json))},
        "spec": {"nodeName": "a", "containers": []},
        "status": {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": if ready { "True" } else { "False" }}],
        },
    }))
    .unwrap()
}
