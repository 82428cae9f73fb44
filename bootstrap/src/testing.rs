//! Inputs shared by this crate's tests.

use nodekiln_profiles::{ClusterFile, Distribution, FileErrors, read::Text};

use crate::{Assignments, Plan, Software, recipe::Versions};

pub(crate) const EDGE: &str = r#"
name = "edge"
profile = "debian13-kubeadm-1.31"
ssh_keys = ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 ops: \"a\" #1 $HOME"]

[networks.cluster]
dns = ["10.20.0.2"]

[pools.cp]
role = "server"
count = 2

[pools.work]
role = "agent"
"#;

pub(crate) fn try_plan(text: &str) -> Result<Plan, FileErrors> {
    let file = ClusterFile::parse(Text::new("edge.toml", text)).unwrap();
    Plan::new(&file, &mut Assignments::default())
}

pub(crate) fn kubeadm(kubernetes: &str, etcd: &str) -> Software {
    let packages = [("kubernetes-server", kubernetes), ("etcd-server", etcd), ("coredns", "1.8.4")];
    let packages = packages.map(|(name, version)| (name.to_owned(), version.to_owned())).into();
    Software::new(Distribution::Kubeadm, Versions { packages }).unwrap()
}
