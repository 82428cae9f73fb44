//! `plan` and `cloud-init`, through the binary.

mod common;

use std::{fs, os::unix::fs::PermissionsExt};

use common::Project;

const EDGE: &str = "name = 'edge'
profile = 'debian13-kubeadm-1.31'

[pools.cp]
role = 'server'

[pools.work]
role = 'agent'
count = 2
";

#[test]
fn plan_reads_a_windows_file_as_a_clean_one_and_writes_nothing() {
    let saved = format!("\u{feff}{}", EDGE.replace('\n', "  \r\n"));
    let project = Project::new(&[("edge.toml", EDGE), ("saved.toml", &saved)]);
    assert_eq!(project.run("plan saved.toml"), project.run("plan edge.toml"));
    insta::assert_snapshot!(project.run("plan edge.toml"));
    assert_eq!(fs::read_dir(project.path("")).unwrap().count(), 2);
}

#[test]
fn a_nodes_files_stay_the_same_bytes_as_the_cluster_changes_around_it() {
    let project = Project::new(&[("edge.toml", EDGE)]);
    assert!(project.run("cloud-init edge.toml --out first").starts_with("exit 0"));
    project.write("edge.toml", &format!("{EDGE}[pools.added]\nrole = 'agent'"));
    assert!(project.run("cloud-init edge.toml --out second").starts_with("exit 0"));

    for node in ["edge-cp-1", "edge-work-1", "edge-work-2"] {
        for file in ["user-data", "meta-data", "network-config", "seed.img"] {
            let [first, second] =
                ["first", "second"].map(|out| project.path(out).join(node).join(file));
            assert!(fs::read(&first).unwrap() == fs::read(second).unwrap(), "{node}/{file}");
            assert_eq!(first.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        }
    }
    insta::assert_snapshot!(project.read("edge.nodes.toml"));
}

#[test]
fn lost_secrets_are_an_error_and_not_a_new_identity() {
    let project = Project::new(&[("edge.toml", EDGE)]);
    assert!(project.run("cloud-init edge.toml --out first").starts_with("exit 0"));
    fs::remove_dir_all(project.path("home/secrets")).unwrap();
    insta::assert_snapshot!(project.run("cloud-init edge.toml --out second"));
    assert!(!project.path("second").exists());
}
