//! Labels and taints, held to the rules by which a kubelet starts and registers.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use nodekiln_profiles::{
    Name, Spanned,
    cluster::{StatedNode, Taint},
};

use super::{Check, Node};

const FORM: &str = "use up to 63 letters, digits and inner `-`, `_` and `.`, in a key after any \
                    lower-case domain and `/`";

pub(super) fn labels(
    check: &mut Check,
    stated: &BTreeMap<Spanned<String>, String>,
) -> BTreeMap<String, String> {
    let checked = |(key, value): (&Spanned<String>, &String)| {
        let (name, value) = (key.get_ref().trim(), value.trim());
        check_label(check, key.span(), name, value);
        (name.to_owned(), value.to_owned())
    };
    stated.iter().map(checked).collect()
}

pub(super) fn taints(check: &mut Check, stated: &[Spanned<Taint>]) -> Vec<Taint> {
    let mut seen = BTreeSet::new();
    for (taint, at) in stated.iter().map(|it| (it.get_ref(), it.span())) {
        check_taint(check, at.clone(), taint);
        if !seen.insert((&taint.key, taint.effect)) {
            let cause = format!("two taints have the key `{}` and the same effect", taint.key);
            check.refuse(at, cause, "remove one");
        }
    }
    stated.iter().map(|taint| taint.get_ref().clone()).collect()
}

pub(super) fn add_own(check: &mut Check, node: &mut Node, stated: &StatedNode) {
    node.labels.extend(labels(check, &stated.labels));
    for own in taints(check, &stated.taints) {
        node.taints.retain(|it| (&it.key, it.effect) != (&own.key, own.effect));
        node.taints.push(own);
    }
}

pub(crate) fn check_label(check: &mut Check, at: Range<usize>, key: &str, value: &str) {
    let (domain, name) = key.rsplit_once('/').unwrap_or(("", key));
    let is_in = |parent: &str| domain == parent || domain.ends_with(&format!(".{parent}"));
    let kubelet_may = is_in("node.kubernetes.io")
        || is_in("kubelet.kubernetes.io")
        || matches!(
            (domain, name),
            ("topology.kubernetes.io" | "failure-domain.beta.kubernetes.io", "region" | "zone")
                | ("kubernetes.io", "arch" | "hostname" | "os")
                | ("beta.kubernetes.io", "arch" | "instance-type" | "os")
        );
    if (is_in("kubernetes.io") || is_in("k8s.io")) && !kubelet_may {
        let cause = format!("a kubelet may not give itself the label `{key}`, and would not start");
        check.refuse(at, cause, "use a domain of your own, or node.kubernetes.io");
    } else if !is_key(key) || !is_value(value) {
        check.refuse(at, format!("Kubernetes will not accept the label `{key}={value}`"), FORM);
    }
}

pub(crate) fn check_taint(check: &mut Check, at: Range<usize>, taint: &Taint) {
    if !is_key(&taint.key) || !taint.value.as_deref().is_none_or(is_value) {
        check.refuse(at, format!("Kubernetes will not accept the taint `{taint}`"), FORM);
    }
}

fn is_key(key: &str) -> bool {
    let is_domain =
        |it: &str| it.len() <= 253 && it.split('.').all(|part| part.parse::<Name>().is_ok());
    match key.split_once('/') {
        Some((domain, name)) => is_domain(domain) && !name.is_empty() && is_value(name),
        None => !key.is_empty() && is_value(key),
    }
}

fn is_value(text: &str) -> bool {
    let inner = ['-', '_', '.'];
    text.len() <= 63
        && text.trim_matches(inner) == text
        && text.chars().all(|c| c.is_ascii_alphanumeric() || inner.contains(&c))
}
