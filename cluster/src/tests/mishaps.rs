//! Each operation meets each mishap at each of its calls, and is then run again.

use std::time::Duration;

use nodekiln_profiles::Distribution;
use serde_json::Value;

use super::{Bench, Operation, name};
use crate::testing::Trouble;

fn cases(distribution: Distribution) -> Vec<(Bench, Operation)> {
    let (pair, five) = (Bench::running(distribution, 1, 1), Bench::running(distribution, 3, 2));
    vec![
        (Bench::planned(distribution, 3, 1), Operation::Create),
        (pair.fork(), Operation::Scale("cp", 3)),
        (five.fork(), Operation::Scale("cp", 1)),
        (five.fork(), Operation::Scale("work", 1)),
        (five.fork(), Operation::Replace("x-cp-1")),
        (five.fork(), Operation::Upgrade(2)),
        (pair.fork(), Operation::UpgradeByReplacing(2)),
        (Bench::half_upgraded(distribution), Operation::RollBack),
        (five, Operation::Destroy),
    ]
}

impl Bench {
    /// The cluster and its record, less what only counts runs.
    fn outcome(&self) -> (impl PartialEq + std::fmt::Debug + use<>, Value) {
        let world = self.site.world();
        let mut state = serde_json::to_value(&world.saved.as_ref().unwrap().state).unwrap();
        state["serial"].take();
        state["arrivals"].take();
        (world.parts.clone(), state)
    }
}

/// `mishaps` is given a call's number and whether it changes anything. `check` is given the error.
fn meet(
    cases: Vec<(Bench, Operation)>,
    mishaps: impl Fn(usize, bool) -> Vec<Trouble>,
    check: impl Fn(&Trouble, &str) -> bool,
) {
    for (start, operation) in cases {
        let unbroken = start.fork();
        unbroken.succeed(&operation);
        let wanted = unbroken.outcome();
        let calls = unbroken.site.world().calls.clone();
        if operation != Operation::Destroy {
            unbroken.assert_sound();
        }
        for (at, changes) in calls.iter().copied().enumerate() {
            for trouble in mishaps(at, changes) {
                let (bench, case) =
                    (start.fork(), format!("{operation:?}, with {trouble:?} at call {at}"));
                // A rule that is broken fails deep within, where the case is not known.
                println!("{case}");
                bench.site.world().trouble = Some((at, trouble.clone()));
                let result = bench.attempt(&operation);
                if let Some(Err(error)) = &result {
                    assert!(check(&trouble, &format!("{error:#}")), "{case}: {error:#}");
                }
                bench.site.world().calm_down();
                if matches!(trouble, Trouble::Death(_)) {
                    bench.succeed(&Operation::PowerOn);
                }
                // Once the last call has had its effect, the same command is a new operation.
                let is_over = at + 1 == calls.len() && bench.outcome() == wanted;
                if !matches!(result, Some(Ok(()))) && !is_over {
                    bench.attempt(&operation).unwrap().expect(&case);
                }
                assert_eq!(bench.outcome(), wanted, "{case}");
            }
        }
    }
}

fn stop(distribution: Distribution) {
    stop_in(cases(distribution));
}

fn stop_on_day_two(distribution: Distribution) {
    stop_in(super::applying::cases(distribution));
}

/// To stop after each change is to stop before each next one too, and so anywhere in any step.
fn stop_in(cases: Vec<(Bench, Operation)>) {
    let after = |at, changes| {
        Vec::from_iter((changes || at == 0).then_some(Trouble::Stop { after: changes }))
    };
    meet(cases, after, |_, _| false);
}

fn fail(distribution: Distribution) {
    let once = |_, changes| {
        Vec::from_iter(
            [Trouble::Fail { after: false }]
                .into_iter()
                .chain(bool::then_some(changes, Trouble::Fail { after: true })),
        )
    };
    meet(cases(distribution), once, |_, error| error.contains("a passing fault"));
}

fn die(distribution: Distribution) {
    let victim =
        |at: usize, _| vec![Trouble::Death(name(["x-cp-1", "x-work-1", "x-cp-2"][at % 3]))];
    meet(
        cases(distribution),
        victim,
        |trouble, error| matches!(trouble, Trouble::Death(node) if error.contains(node.as_str())),
    );
}

fn lose_the_api(distribution: Distribution) {
    let away = |at: usize, _| vec![Trouble::ApiAway(Duration::from_secs([5, 5, 5, 1000][at % 4]))];
    meet(cases(distribution), away, |_, error| error.contains("the API is away"));
}

macro_rules! on_each_distribution {
    ($($test:ident = $run:ident),+) => {$(
        mod $test {
            use nodekiln_profiles::Distribution;

            #[test]
            fn on_kubeadm() {
                super::$run(Distribution::Kubeadm);
            }

            #[test]
            fn on_k3s() {
                super::$run(Distribution::K3s);
            }

            #[test]
            fn on_rke2() {
                super::$run(Distribution::Rke2);
            }
        }
    )+};
}

on_each_distribution!(
    a_run_that_is_killed_resumes = stop,
    an_apply_a_rotation_or_a_recovery_that_is_killed_resumes = stop_on_day_two,
    a_call_that_fails_once_is_overcome_or_named = fail,
    a_node_that_dies_is_named = die,
    an_api_that_is_away_is_awaited_or_named = lose_the_api
);
