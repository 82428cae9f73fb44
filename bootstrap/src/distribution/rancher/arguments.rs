//! Checks the values in `config` that another program reads, by that program's rules.

use std::ops::Range;

use nodekiln_apicheck::Refusals;
use nodekiln_profiles::{Minor, cluster::PassThrough};

use crate::plan::{Check, items, marks};

/// The keys that hold a component's flags.
const COMPONENTS: [(&str, &str); 6] = [
    ("kube-apiserver-arg", "kube-apiserver"),
    ("kube-controller-arg", "kube-controller-manager"),
    ("kube-controller-manager-arg", "kube-controller-manager"),
    ("kube-proxy-arg", "kube-proxy"),
    ("kube-scheduler-arg", "kube-scheduler"),
    ("kubelet-arg", "kubelet"),
];

/// `minor` is that of the nodes which get `config`, if it is known.
pub(super) fn check(check: &mut Check, config: &PassThrough, minor: Option<Minor>) {
    for (key, value) in config {
        let (at, key) = (key.span(), key.get_ref().as_str());
        let Some((_, component)) = COMPONENTS.iter().find(|(known, _)| *known == key) else {
            continue;
        };
        let flags = Vec::from_iter(
            items(value)
                .iter()
                .filter_map(|it| Some(format!("--{}", it.as_str()?.trim_start_matches('-')))),
        );
        for flag in flags.iter().filter(|_| *component == "kubelet") {
            check_marks(check, &at, flag);
        }
        let Some(minor) = minor else { continue };
        match Refusals::among(component, &flags, minor) {
            Ok(refused) => refused.iter().for_each(|setting| {
                let cause = format!("{component} {minor} does not start with {setting}");
                check.refuse(at.clone(), cause, "remove it");
            }),
            Err(error) => check.fail(at, format!("{error:#}"), "reinstall nodekiln"),
        }
    }
}

fn check_marks(check: &mut Check, at: &Range<usize>, flag: &str) {
    let Some((name, list)) = flag.split_once('=') else { return };
    for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        match name {
            "--node-labels" => {
                let (key, value) = item.split_once('=').unwrap_or((item, ""));
                marks::check_label(check, at.clone(), key, value);
            }
            "--register-with-taints" => match item.parse() {
                Ok(taint) => marks::check_taint(check, at.clone(), &taint),
                Err(error) => check.refuse(at.clone(), format!("{error}"), "use a pool's `taints`"),
            },
            _ => {}
        }
    }
}
