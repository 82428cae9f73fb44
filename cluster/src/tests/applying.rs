//! `apply`, and what follows on day two.

use nodekiln_bootstrap::step::Rotation;
use nodekiln_host::Settings;
use nodekiln_profiles::Distribution;

use super::{Bench, File, Operation, name};
use crate::Backup;

const SETTING: &str = "files.'/etc/note'.text = 'x'";

/// Those that are stopped at every step.
pub(super) fn cases(distribution: Distribution) -> Vec<(Bench, Operation)> {
    let (pair, five) = (Bench::running(distribution, 1, 1), Bench::running(distribution, 3, 2));
    let everything = File { patch: 2, ..File::of(2, 1).with(SETTING) };
    let lost = five.fork();
    lost.site.world().switch_off(&name("x-cp-3"));
    lost.site.world().wipe(&name("x-work-1"));
    let wrecked = Bench::running(distribution, 2, 2).backed_up();
    wrecked.site.world().wipe(&name("x-cp-1"));
    wrecked.site.world().parts.etcd.remove(&name("x-cp-1"));
    vec![
        (Bench::running(distribution, 1, 2), Operation::Apply(everything)),
        (five.fork(), Operation::Apply(File::of(3, 2).with(SETTING).with("max_unavailable = 2"))),
        (lost, Operation::Apply(File::of(2, 2))),
        (
            Bench::with_own_pool(distribution),
            Operation::Apply(File {
                patch: 3,
                work_patch: Some(3),
                ..File::of(1, 2).with("max_unavailable = 2")
            }),
        ),
        (
            pair.fork().on_a_platform(),
            Operation::Apply(File {
                text: File::of(1, 1).text.replace("count", "cpus = 4, count"),
                ..File::of(1, 1)
            }),
        ),
        (pair.fork().foreign(), Operation::Apply(File::of(1, 1))),
        (Bench::running(distribution, 3, 1), Operation::Rotate(Rotation::Certificates)),
        (pair, Operation::Rotate(Rotation::Token)),
        (wrecked, Operation::Recover(File::of(2, 2))),
    ]
}

impl Bench {
    fn backed_up(mut self) -> Self {
        let (out, file) = (
            tempfile::NamedTempFile::new().unwrap(),
            File::of(1, 1).blueprint(self.distribution).file,
        );
        assert!(!self.site.drive(self.open().back_up(&file, out.path())).unwrap().unwrap());
        self.backup = Some(Backup::open(out.path(), &Settings::default()).unwrap().into());
        self
    }

    fn with_own_pool(distribution: Distribution) -> Self {
        let bench = Self::planned_from(
            distribution,
            &File { patch: 2, work_patch: Some(1), ..File::of(1, 2) },
        );
        bench.succeed(&Operation::Create);
        bench
    }

    fn on_a_platform(self) -> Self {
        self.site.world().replaces = true;
        self
    }

    fn foreign(self) -> Self {
        let mut record = self.open().record().clone();
        record.state.foreign = record.plan.nodes().iter().map(|it| it.name.clone()).collect();
        self.site.world().saved = Some(record.into());
        self
    }

    fn changes(&self, file: &File) -> Vec<String> {
        let changes = self.site.drive(self.open().changes(&file.blueprint(self.distribution)));
        changes.unwrap().unwrap().iter().map(ToString::to_string).collect()
    }

    /// Nothing but looking may have been done.
    #[track_caller]
    fn refuse(&self, operation: &Operation, words: &str) {
        let bench = self.fork();
        let error = bench.fail(operation);
        assert!(error.contains(words) && error.contains("\nhint: "), "{error}");
        assert!(!bench.site.world().calls.contains(&true), "{error}");
    }
}

#[test]
fn each_operation_leaves_every_node_as_it_should() {
    for (bench, operation) in Distribution::ALL.iter().flat_map(|it| cases(*it)) {
        bench.succeed(&operation);
        let parts = bench.site.world().parts.clone();
        match &operation {
            Operation::Rotate(Rotation::Token) => assert!(parts.has_new_token),
            Operation::Rotate(_) => {
                assert!(parts.machines.values().all(|it| it.has_new_certificates), "{parts:?}")
            }
            Operation::Apply(file) | Operation::Recover(file) => {
                assert_eq!(bench.changes(file), [""; 0], "{operation:?}");
                assert!(
                    parts.machines.values().all(|it| it.settings == file.text.contains(SETTING)),
                    "{parts:?}"
                );
            }
            _ => unreachable!(),
        }
    }
}

#[test]
fn on_a_platform_every_node_ends_on_its_pools_new_image() {
    for (bench, work_patch) in [
        (Bench::running(Distribution::Rke2, 1, 2), None),
        (Bench::with_own_pool(Distribution::Rke2), Some(3)),
    ] {
        let (bench, file) =
            (bench.on_a_platform(), File { patch: 3, work_patch, ..File::of(1, 2) });
        bench.succeed(&Operation::Apply(file.clone()));
        bench.assert_sound();
        assert!(
            bench
                .site
                .world()
                .parts
                .machines
                .values()
                .all(|it| it.image.to_string() == "v1.36.3+rke2r1")
        );
        assert_eq!(bench.changes(&file), [""; 0]);
    }
}

#[test]
fn the_plan_names_each_nodes_fate() {
    let bench = Bench::running(Distribution::K3s, 3, 2);
    bench.site.world().switch_off(&name("x-cp-3"));
    bench.site.world().wipe(&name("x-work-1"));
    assert_eq!(
        bench.changes(&File::of(2, 3).with(SETTING)),
        [
            "~ x-cp-1 is reconfigured: files",
            "~ x-cp-2 is reconfigured: files",
            "+ x-work-1 is added: it has lost its data, and joins anew",
            "~ x-work-2 is reconfigured: files",
            "+ x-work-3 is added: new in pool `work`",
            "- x-cp-3 is removed: it does not answer, so the cluster only forgets it",
        ]
    );
}

#[test]
fn what_would_cost_etcd_its_quorum_or_its_data_is_refused() {
    for distribution in Distribution::ALL {
        let bench = Bench::running(*distribution, 3, 1);
        let renamed =
            File { text: File::of(3, 1).text.replace("pools.cp", "pools.new"), ..File::of(3, 1) };
        bench.refuse(&Operation::Apply(renamed), "no server would stay");
        bench.refuse(
            &Operation::Apply(File::of(3, 1).with("api.address = 'a.example.com'")),
            "the API's address changes",
        );
        bench.site.world().switch_off(&name("x-cp-3"));
        bench.refuse(&Operation::Apply(File::of(3, 1)), "x-cp-3 does not answer");
        bench.site.world().switch_off(&name("x-cp-2"));
        bench.refuse(
            &Operation::Apply(File::of(1, 1)),
            "without x-cp-2 and x-cp-3, etcd has no quorum",
        );
    }
}

#[test]
fn a_pool_is_upgraded_alone_and_no_more_agents_are_out_than_the_file_allows() {
    for distribution in Distribution::ALL {
        let bench = Bench::with_own_pool(*distribution);
        bench.site.world().pods.insert("web".into(), (name("x-work-2"), true));
        bench.site.world().is_pinned = true;
        let file = File { patch: 2, work_patch: Some(2), ..File::of(1, 2) };
        let upgraded = |file: File| {
            let bench = bench.fork();
            assert!(bench.fail(&Operation::Apply(file)).contains("x-work-2 to drain"));
            let parts = bench.site.world().parts.clone();
            (
                parts.machines[&name("x-work-1")].version.patch,
                parts.nodes.values().filter(|it| **it).count(),
            )
        };
        assert_eq!(
            [upgraded(file.clone()), upgraded(file.with("max_unavailable = 2"))],
            [(2, 1), (1, 2)]
        );
    }
}

#[test]
fn a_host_that_dies_during_an_upgrade_can_be_removed() {
    for distribution in Distribution::ALL {
        let bench = Bench::half_upgraded(*distribution);
        let servers = bench.open().plan().servers().count().try_into().unwrap();
        bench.refuse(&Operation::Apply(File::of(servers, 2)), "name that profile to finish it");
        bench.site.world().switch_off(&name("x-work-2"));
        bench.succeed(&Operation::Apply(File { patch: 2, ..File::of(servers, 1) }));
        bench.assert_sound();
    }
}

#[test]
fn a_recovery_keeps_only_the_agents_that_the_backup_knows() {
    let bench = Bench::running(Distribution::Rke2, 1, 2).backed_up();
    bench.succeed(&Operation::Replace("x-work-2"));
    bench.succeed(&Operation::Scale("work", 3));
    let (cluster, backup) = (bench.open(), bench.backup.clone().unwrap());
    let wiped = bench.site.drive(cluster.wiped_by(&backup, None)).unwrap().unwrap();
    assert_eq!(wiped, ["x-cp-1", "x-work-2", "x-work-3"].map(name).into());

    let moved =
        File { text: File::of(1, 3).text.replace("pools.cp", "pools.new"), ..File::of(1, 3) };
    bench.succeed(&Operation::Recover(moved));
    bench.assert_sound();

    let other = Bench { backup: Some(backup), ..Bench::running(Distribution::Rke2, 1, 1) };
    other.refuse(&Operation::Recover(File::of(1, 1)), "the backup is of another cluster");
}

#[test]
fn a_backup_that_is_cut_short_is_refused() {
    let (bench, out) =
        (Bench::running(Distribution::K3s, 1, 1), tempfile::NamedTempFile::new().unwrap());
    let file = File::of(1, 1).blueprint(Distribution::K3s).file;
    bench.site.drive(bench.open().back_up(&file, out.path())).unwrap().unwrap();
    let whole = std::fs::read(&out).unwrap();
    let end = whole.windows(10).position(|it| it == b"a snapshot").unwrap();
    for length in [0, 700, end + 5] {
        std::fs::write(&out, &whole[..length]).unwrap();
        let error = Backup::open(out.path(), &Settings::default()).err().unwrap().to_string();
        assert!(error.contains("is no whole backup"), "{error}");
    }
}
