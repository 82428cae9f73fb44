//! Moves manifests to their replacement APIs, changing no byte that need not change.

mod condition;
mod ingress;
mod kustomize;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    io::Write,
    ops::Range,
    os::unix::fs::{MetadataExt, fchown},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use crate::{
    Evidence, Finding, Report, Table, Unchecked,
    finding::Judge,
    manifest::{self, Object},
    migration::{self, Migration},
    report::place,
    text::Text,
    yaml::{self, Document, Node},
};

/// The rewrites that are safe to make, and why the other findings are left alone.
#[derive(Debug, Default)]
pub struct Fixes {
    files: Vec<FileFix>,
    left: Vec<String>,
}

#[derive(Debug)]
struct FileFix {
    path: String,
    before: Text,
    after: String,
    done: Vec<String>,
}

#[derive(Debug, Clone)]
struct Edit {
    range: Range<usize>,
    text: String,
}

impl Fixes {
    /// Works out a fix for each finding of `report` that lies in a plain file. Writes nothing.
    pub fn plan(report: &Report, table: &Table) -> Self {
        let mut fixes = Self::default();
        let mut by_file: BTreeMap<&str, Vec<&Finding>> = BTreeMap::new();
        let patches = kustomize::Patches::read(&report.kustomizations);
        for finding in &report.findings {
            match (&finding.file, &finding.evidence) {
                (Some(_), Evidence::Manifest) if let Some(other) = patches.naming(finding) => {
                    let reason = format!(
                        "a kustomize patch in {other} names this version, and would be skipped; change both by hand"
                    );
                    fixes.leave(finding, &reason);
                }
                (Some(file), Evidence::Manifest) => by_file.entry(file).or_default().push(finding),
                (Some(_), Evidence::HelmRelease { .. }) => {
                    fixes.leave(finding, "only helm may change a stored release");
                }
                (Some(_), _) => fixes.leave(finding, "templates are not rewritten"),
                (None, _) => {}
            }
        }
        let judge = Judge { table, target: report.target };
        for (path, findings) in by_file {
            if let Err(error) = fixes.plan_file(path, &findings, judge) {
                findings.iter().for_each(|finding| fixes.leave(finding, &format!("{error:#}")));
            }
        }
        fixes
    }

    fn plan_file(&mut self, path: &str, findings: &[&Finding], judge: Judge<'_>) -> Result<()> {
        ensure!(Path::new(path).is_file(), "it is not in a file of its own");
        let before = Text::open(Path::new(path))?;
        ensure!(before.damaged_line.is_none(), "the file is not valid text");
        let mut pending: HashMap<_, Vec<&Finding>> = HashMap::new();
        findings.iter().for_each(|it| pending.entry(it.line).or_default().push(it));
        let (mut edits, mut done) = (Vec::new(), Vec::new());

        for document in yaml::documents(&before.content) {
            let Ok(roots) = document.parse(|_| true) else { continue };
            let objects: Vec<_> = roots.iter().flat_map(|root| manifest::objects(root)).collect();
            let mut expected: Vec<Json> = Vec::new();
            let (mut document_edits, mut converted) = (Vec::new(), Vec::new());
            for object in &objects {
                let mut data = object.node.to_json();
                let candidates = pending.entry(Some(object.line)).or_default();
                let index = candidates.iter().position(|finding| is_about(finding, object));
                if let Some(finding) = index.map(|index| candidates.remove(index)) {
                    match convert(object, &data, &before.content, judge) {
                        Ok((object_edits, new_data)) => {
                            document_edits.extend(object_edits);
                            converted.push(finding);
                            data = new_data;
                        }
                        Err(reason) => self.leave(finding, &format!("{reason:#}")),
                    }
                }
                expected.push(data);
            }
            if converted.is_empty() || reads_as(document, &mut document_edits, &expected) {
                edits.extend(document_edits);
                done.extend(converted.into_iter().map(describe));
            } else {
                let reason = "its layout is too unusual to rewrite safely";
                converted.iter().for_each(|finding| self.leave(finding, reason));
            }
        }
        let mut unparsed: Vec<_> = pending.into_values().flatten().collect();
        unparsed.sort_by_key(|finding| finding.line);
        unparsed.iter().for_each(|finding| self.leave(finding, "its document is not valid YAML"));
        if !edits.is_empty() {
            let after = apply(&before.content, 0, &edits).context("two edits overlap")?;
            self.files.push(FileFix { path: path.to_owned(), before, after, done });
        }
        Ok(())
    }

    fn leave(&mut self, finding: &Finding, reason: &str) {
        self.left.push(format!("not fixed: {}: {reason}", describe(finding)));
    }

    /// One line for each finding that stays, with the reason.
    pub fn left(&self) -> &[String] {
        &self.left
    }

    /// The changes as a unified diff.
    pub fn diff(&self) -> String {
        let diff = |FileFix { path, before, after, .. }: &FileFix| {
            let diff = similar::TextDiff::from_lines(&before.content, after);
            diff.unified_diff().header(path, path).to_string()
        };
        self.files.iter().map(diff).collect()
    }

    /// Returns a line for each fix, and the failures.
    pub fn write(&self) -> (Vec<String>, Vec<Unchecked>) {
        let (mut done, mut failed) = (Vec::new(), Vec::new());
        for file in &self.files {
            match file.write() {
                Ok(()) => done.extend(file.done.iter().map(|object| format!("fixed: {object}"))),
                Err(error) => failed.push(Unchecked {
                    file: Some(file.path.clone()),
                    line: None,
                    message: format!("cannot write the fix: {error:#}"),
                }),
            }
        }
        (done, failed)
    }
}

impl FileFix {
    fn write(&self) -> Result<()> {
        // Writing beside the real file keeps a link to it a link.
        let path = fs::canonicalize(&self.path)?;
        let (old, bytes) = (fs::metadata(&path)?, self.before.encode(&self.after));
        ensure!(!old.permissions().readonly(), "it is read-only");
        let mut new = nodekiln_host::files::draft(&path, 0o600)?;
        new.write_all(&bytes)?;
        let is_as_read = Text::open(&path)?.content == self.before.content;
        ensure!(is_as_read, "it was changed after it was read; run this again");
        // Only root may give a file away, and a new file would part from the old one's other names.
        if old.nlink() > 1 || fchown(new.as_file(), Some(old.uid()), Some(old.gid())).is_err() {
            return Ok(fs::write(&path, bytes)?);
        }
        new.as_file().set_permissions(old.permissions())?;
        new.persist(&path)?;
        Ok(())
    }
}

fn is_about(finding: &Finding, object: &Object<'_, '_>) -> bool {
    let name = object.name();
    (&*finding.api_version, &*finding.kind) == (object.api_version, object.kind)
        && (&finding.name, &finding.namespace) == (&name.name, &name.namespace)
}

fn describe(finding: &Finding) -> String {
    let place = place(finding.file.as_deref(), finding.line).unwrap_or_default();
    format!("{place}: {}", finding.object())
}

/// The edits for one object, and the data it must hold afterwards. An error is a reason to leave it.
fn convert(
    object: &Object<'_, '_>,
    data: &Json,
    text: &str,
    judge: Judge<'_>,
) -> Result<(Vec<Edit>, Json)> {
    let from = judge.table.find(object.api_version, object.kind).context("it is not listed")?;
    let to = judge.table.replacement(from, judge.target);
    let to = to.with_context(|| format!("Kubernetes {} has no replacement", judge.target))?;
    let written = object.node.get("apiVersion").context("it takes its apiVersion from its list")?;
    ensure_unshared(written)?;
    let at = text[written.span.clone()].find(object.api_version);
    let at = written.span.start + at.context("its apiVersion is written with escapes")?;
    let mut edits = vec![Edit { range: at..at + object.api_version.len(), text: to.api_version() }];
    let mut data = data.clone();
    data["apiVersion"] = to.api_version().into();

    match migration::between(from, to).0 {
        Migration::Rename => {}
        Migration::RenameIf(condition) => condition::check(condition, &data["spec"])?,
        Migration::Ingress => {
            edits.extend(ingress::edits(object.node, text)?);
            ingress::convert_data(&mut data);
        }
        Migration::Manual => bail!("more than its apiVersion may have to change"),
    }
    Ok((edits, data))
}

fn ensure_unshared(node: &Node<'_>) -> Result<()> {
    let line = node.line;
    ensure!(!node.is_shared, "line {line} is under a YAML anchor, and may be used elsewhere");
    Ok(())
}

/// The safety net: the edited text is parsed again, and must hold exactly the expected objects.
fn reads_as(document: Document<'_>, edits: &mut [Edit], expected: &[Json]) -> bool {
    edits.sort_by_key(|edit| (edit.range.start, edit.range.end));
    let Some(text) = apply(document.text, document.offset, edits) else { return false };
    let Ok(roots) = (Document { text: &text, ..document }).parse(|_| true) else { return false };
    let objects = roots.iter().flat_map(|root| manifest::objects(root));
    objects.map(|object| object.node.to_json()).collect::<Vec<_>>() == expected
}

/// Applies sorted edits to `text`, which starts at `offset` in its file. Fails if two overlap.
fn apply(text: &str, offset: usize, edits: &[Edit]) -> Option<String> {
    let mut result = String::with_capacity(text.len());
    let mut copied = 0;
    for Edit { range, text: new } in edits {
        result.extend([text.get(copied..range.start - offset)?, new]);
        copied = range.end - offset;
    }
    Some(result + text.get(copied..)?)
}
