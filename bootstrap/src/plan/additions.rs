//! Checks the keys, accounts and files that go onto nodes.

use std::path::Path;

use nodekiln_profiles::{
    Spanned,
    cluster::{Inputs, NodeFile},
};
use russh::keys::PublicKey;

use super::Check;

/// What payloads write, beside the files that are named after nodekiln.
const OURS: [&str; 9] = [
    "/etc/containerd/cni.conflist.template",
    "/etc/kubernetes/coredns.yaml",
    "/etc/kubernetes/gpu.yaml",
    "/etc/kubernetes/kubeadm.yaml",
    "/etc/kubernetes/pki",
    "/etc/rancher/k3s/config.yaml",
    "/etc/rancher/k3s/registries.yaml",
    "/etc/rancher/rke2/config.yaml",
    "/etc/rancher/rke2/registries.yaml",
];

pub(super) fn check(check: &mut Check, inputs: &Inputs) {
    let spec = check.spec();
    let of_users = spec.all_users().flat_map(|(_, user)| &user.get_ref().ssh_keys);
    spec.ssh_keys.iter().chain(of_users).for_each(|key| check_key(check, key));
    for (name, user) in spec.all_users() {
        if name.as_str() == "root" {
            check.fail(user.span(), "root cannot log in", "name another user, with `sudo = true`");
        }
        let Some(source) = &user.get_ref().password_hash else { continue };
        if inputs
            .secret(source.get_ref())
            .is_some_and(|it| !it.starts_with('$') || it.contains(':'))
        {
            let hint = "give what `openssl passwd -6` prints, and not the password";
            check.fail(source.span(), format!("{source} gives no password hash"), hint);
        }
    }
    for (path, file) in spec.all_files() {
        let NodeFile { text, source, secret, .. } = file.get_ref();
        if [text.is_some(), source.is_some(), secret.is_some()].iter().filter(|it| **it).count()
            != 1
        {
            let cause = format!("the file {path} needs one of `text`, `source` and `secret`");
            check.fail(file.span(), cause, "give its content in one way");
        }
        let own = Path::new(path.as_str());
        let is_ours = |ours: &&str| own.starts_with(ours) || Path::new(ours).starts_with(own);
        if OURS.iter().any(is_ours)
            || own.iter().any(|it| it.as_encoded_bytes().starts_with(b"nodekiln"))
        {
            let cause = format!("{path} is among the paths that nodekiln writes");
            check.fail(
                file.span(),
                cause,
                "use another, or the cluster file's keys for its settings",
            );
        }
    }
}

/// A line of `authorized_keys`, which may begin with options.
fn check_key(check: &mut Check, key: &Spanned<String>) {
    let text = key.get_ref().trim();
    let words = Vec::from_iter(text.split_whitespace());
    let hint = "paste the line from a `.pub` file, such as `ssh-ed25519 AAAA… name`";
    match words.windows(2).find(|pair| pair[1].starts_with("AAAA")).filter(|_| !text.contains('\n'))
    {
        None => check.fail(key.span(), "this is not an OpenSSH public key", hint),
        // sshd parts the words at plain spaces and tabs only.
        Some(pair)
            if PublicKey::from_openssh(&pair.join(" ")).is_err()
                || !text.split([' ', '\t']).any(|word| word == pair[1]) =>
        {
            check.refuse(key.span(), "this SSH key is cut short or damaged", hint);
        }
        Some(_) => {}
    }
}
