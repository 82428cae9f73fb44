//! Many operations in a row, and operations on many nodes.

use nodekiln_profiles::Distribution;
use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

use super::{Bench, Operation};
use crate::testing::Trouble;

fn operation() -> impl Strategy<Value = Operation> {
    prop_oneof![
        (1..=4_u16).prop_map(|count| Operation::Scale("cp", count)),
        (1..=3_u16).prop_map(|count| Operation::Scale("work", count)),
        Just(Operation::Replace("x-work-1")),
        Just(Operation::Replace("x-cp-1")),
        Just(Operation::Upgrade(0)),
        Just(Operation::UpgradeByReplacing(0)),
        Just(Operation::RollBack),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(13), failure_persistence: None, ..ProptestConfig::default() })]

    /// Any may be killed, and be followed by another. The site checks its rules at every call.
    #[test]
    fn any_sequence_keeps_the_rules_and_can_be_finished(
        distribution in proptest::sample::select(Distribution::ALL),
        sequence in vec((operation(), option::of(0..90_usize)), 1..7),
    ) {
        let (bench, mut upgrade) = (Bench::running(distribution, 2, 1), Operation::Create);
        for (patch, (operation, killed_at)) in (2..).zip(sequence) {
            let operation = match operation {
                Operation::Upgrade(_) => Operation::Upgrade(patch),
                Operation::UpgradeByReplacing(_) => Operation::UpgradeByReplacing(patch),
                other => other,
            };
            let was_upgrading = bench.open().record().state.upgrading.is_some();
            if !was_upgrading {
                upgrade = operation.clone();
            }
            let calls = bench.site.world().calls.len();
            bench.site.world().trouble = killed_at.map(|at| (calls + at, Trouble::Stop { after: true }));
            if let Some(Err(error)) = bench.attempt(&operation) {
                let refusals = ["hint: ", "is the only server"];
                let error = format!("{error:#}");
                prop_assert!(refusals.iter().any(|it| error.contains(it)), "{error}");
            }
            bench.site.world().calm_down();
        }
        match bench.open().record().state.upgrading.as_ref().map(|it| it.rolling_back) {
            Some(Some(_)) => bench.succeed(&Operation::RollBack),
            Some(None) => bench.succeed(&upgrade),
            None => bench.succeed(&Operation::Create),
        }
        bench.assert_sound();
        prop_assert_eq!(bench.site.world().pods.len(), 2);
    }
}

fn calls_grow_no_faster_than_nodes(distribution: Distribution) {
    let calls = |nodes: u16| {
        let bench = Bench::planned(distribution, 3, nodes - 3);
        let operations = [
            Operation::Create,
            Operation::Upgrade(2),
            Operation::UpgradeByReplacing(3),
            Operation::Scale("work", (nodes - 3) / 2),
            Operation::Destroy,
        ];
        operations.map(|operation| {
            // Shrinking and destroying each start from the whole cluster.
            let copy = bench.fork();
            let on = if matches!(operation, Operation::Scale(..)) { &copy } else { &bench };
            on.site.world().calls.clear();
            on.succeed(&operation);
            let calls = on.site.world().calls.len();
            (operation, calls)
        })
    };
    for ((operation, few), (_, many)) in calls(20).into_iter().zip(calls(200)) {
        println!("{operation:?}: {few} calls, and {many}");
        assert!(
            many <= 12 * few,
            "{operation:?} takes {few} calls for 20 nodes, and {many} for 200"
        );
    }
}

#[test]
fn ten_times_the_kubeadm_nodes_take_at_most_twelve_times_the_calls() {
    calls_grow_no_faster_than_nodes(Distribution::Kubeadm);
}

#[test]
fn ten_times_the_k3s_nodes_take_at_most_twelve_times_the_calls() {
    calls_grow_no_faster_than_nodes(Distribution::K3s);
}

#[test]
fn ten_times_the_rke2_nodes_take_at_most_twelve_times_the_calls() {
    calls_grow_no_faster_than_nodes(Distribution::Rke2);
}
