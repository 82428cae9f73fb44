//! Keeps the files that an upgrade in place replaces, so that it can be rolled back.

use crate::{
    Node, Plan,
    step::{BUNDLE_VARIABLE, Step},
};

pub(crate) const FOLDER: &str = "/var/lib/nodekiln/backup";

/// Where [`keep_manifests`] puts its copy.
const MANIFESTS: &str = "manifests";

/// Every node keeps its `files`, and the first server saves the `datastore` too.
pub(crate) fn step(plan: &Plan, files: impl Fn(&Node) -> String, datastore: &str) -> Step {
    Step::on_each("make a backup", plan.nodes(), |node| match node == plan.first_server() {
        true => files(node) + datastore,
        false => files(node),
    })
}

/// Hard links cost no time, and outlast `tar`, which unlinks a file before it writes one. A node
/// whose `/var` is a file system of its own gets copies.
pub(crate) fn keep_programs() -> String {
    format!(
        "rm -rf {FOLDER}\nmkdir -p {FOLDER}/files\nchmod 700 {FOLDER}\n\
         tar -tf \"${BUNDLE_VARIABLE}\" files | while read -r file; do\n    \
             [ ! -f \"${{file#files}}\" ] || cp -Pl --parents \"${{file#files}}\" {FOLDER}/files 2>/dev/null ||\n        \
                 cp -a --parents \"${{file#files}}\" {FOLDER}/files\n\
         done\n"
    )
}

/// A copy from another file system is renamed into place, so that no program is ever half written.
pub(crate) fn put_back() -> String {
    format!(
        "find {FOLDER}/files ! -type d -printf '%P\\n' | while read -r file; do\n    \
             [ ! \"{FOLDER}/files/$file\" -ef \"/$file\" ] || continue\n    \
             cp -Plf \"{FOLDER}/files/$file\" \"/$file.restored\" 2>/dev/null || cp -af \"{FOLDER}/files/$file\" \"/$file.restored\"\n    \
             mv -f \"/$file.restored\" \"/$file\"\n\
         done\n"
    )
}

/// Follows [`keep_programs`]. A server rewrites its manifests in place, so links would not keep them.
pub(crate) fn keep_manifests(folder: &str) -> String {
    format!("mkdir -p {folder}\ncp -aT {folder}/ {FOLDER}/{MANIFESTS}\n")
}

/// Also removes what `folder` has gained. An upgrade that an earlier nodekiln began has no copy.
pub(crate) fn put_back_manifests(folder: &str) -> String {
    format!(
        "if [ -d {FOLDER}/{MANIFESTS} ]; then\n    \
             find {folder}/ -mindepth 1 -delete\n    \
             cp -aT {FOLDER}/{MANIFESTS} {folder}/\n\
         fi\n"
    )
}

/// The datastore's snapshot stays.
pub(crate) fn discard() -> String {
    format!("rm -rf {FOLDER}/files {FOLDER}/{MANIFESTS}\n")
}
