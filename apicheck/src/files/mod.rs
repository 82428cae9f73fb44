//! The checks on files, folders, charts and standard input.

mod chart;
mod guards;
mod kinds;
mod template;

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::Result;
use walkdir::WalkDir;

use crate::{
    Evidence, Finding, Minor, Report, Row, Table, Unchecked,
    finding::Judge,
    helm::{self, Driver, Releases},
    manifest::{self, Object},
    text::Text,
    yaml::{self, Document},
};

/// The path that stands for standard input.
pub const STDIN: &str = "-";

const SKIPPED_FOLDERS: [&str; 3] = [".git", ".hg", "node_modules"];

#[derive(Debug, Clone)]
pub struct FileOptions {
    /// The program that renders charts. If it is not installed, they are read unrendered.
    pub helm: PathBuf,
    /// Values files for every chart.
    pub values: Vec<PathBuf>,
}

impl Default for FileOptions {
    fn default() -> Self {
        Self { helm: "helm".into(), values: Vec::new() }
    }
}

/// Checks each path. Whatever cannot be read is listed in [`Report::errors`].
pub fn scan_paths(
    paths: &[PathBuf],
    table: &Table,
    target: Minor,
    options: &FileOptions,
) -> Report {
    let mut scan = Scan::new(Judge { table, target });
    paths.iter().for_each(|path| scan.path(path, options));
    let Scan { mut report, releases, .. } = scan;
    releases.report(&mut report);
    if report.scanned.objects == 0 && report.errors.is_empty() {
        report.notes.push("warning: the input holds no Kubernetes object".to_owned());
    }
    report
}

struct Scan<'a> {
    judge: Judge<'a>,
    report: Report,
    releases: Releases,
    /// Paths may overlap, as a folder and a file in it do.
    visited: HashSet<String>,
    /// The lines of each template that the target would never render.
    dormant: HashMap<String, Vec<Range<usize>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Plain,
    /// A file under a chart's `templates`, which need not be YAML.
    ChartTemplate,
}

impl<'a> Scan<'a> {
    fn new(judge: Judge<'a>) -> Self {
        let report = Report::new(judge.table, judge.target);
        Self {
            judge,
            report,
            releases: Releases::default(),
            visited: HashSet::new(),
            dormant: HashMap::new(),
        }
    }

    fn path(&mut self, root: &Path, options: &FileOptions) {
        if root == Path::new(STDIN) {
            let before = (self.report.scanned.objects, self.report.errors.len());
            self.file("<stdin>", Text::read(std::io::stdin().lock(), 0), Origin::Plain);
            if before == (self.report.scanned.objects, self.report.errors.len()) {
                let message = "standard input holds no Kubernetes object; see that the command before the pipe did not fail";
                self.error("<stdin>", None, message.to_owned());
            }
            return;
        }
        let mut walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    self.walk_error(root, &error);
                    continue;
                }
            };
            let (path, is_named) = (entry.path(), entry.depth() == 0);
            if entry.file_type().is_dir() {
                if !is_named && SKIPPED_FOLDERS.iter().any(|name| entry.file_name() == *name) {
                    walk.skip_current_dir();
                } else if path.join("Chart.yaml").is_file() {
                    walk.skip_current_dir();
                    chart::scan(self, path, is_named, options);
                }
            } else if chart::is_archive(path) {
                chart::scan(self, path, is_named, options);
            } else if kinds::is_program(path) && entry.file_type().is_file() {
                self.program(&label(path), Text::open(path));
            } else if is_named {
                self.file(&label(path), Text::open(path), Origin::Plain);
            } else if entry.file_type().is_file()
                && (kinds::is_manifest(path) || kinds::is_template(path))
            {
                self.found(&label(path), Text::open(path));
            }
        }
    }

    /// A file that nobody named may be another program's, and broken or not is none of our business.
    fn found(&mut self, file: &str, text: Result<Text>) {
        let is_other = text.as_ref().is_ok_and(|it| !kinds::may_be_an_object(&it.content))
            && !kinds::is_kustomization(file.as_ref());
        let before = (self.report.errors.len(), self.report.notes.len());
        self.file(file, text, Origin::Plain);
        if is_other {
            self.report.errors.truncate(before.0);
            self.report.notes.truncate(before.1);
        }
    }

    fn program(&mut self, file: &str, text: Result<Text>) {
        match text.map(|it| it.content.lines().position(|line| line.contains("apiVersion"))) {
            Ok(Some(index)) if self.visited.insert(file.to_owned()) => {
                self.error(
                    file,
                    Some(index + 1),
                    "this is a program that makes objects; run it, and check its output".to_owned(),
                );
            }
            Ok(_) => {}
            Err(error) => self.error(file, None, format!("{error:#}")),
        }
    }

    fn walk_error(&mut self, root: &Path, error: &walkdir::Error) {
        // What a link loop leads to is read by its own path.
        if let Some(cause) = error.io_error() {
            let path = error.path().unwrap_or(root);
            self.error(&label(path), None, format!("cannot read it: {cause}"));
        }
    }

    fn file(&mut self, file: &str, text: Result<Text>, origin: Origin) {
        if !self.visited.insert(file.to_owned()) {
            return;
        }
        self.report.scanned.files += 1;
        let text = match text {
            Ok(text) => text,
            Err(error) => return self.error(file, None, format!("{error:#}")),
        };
        if text.damaged_line.is_some() {
            let message = "this is not UTF-8 or UTF-16 text; save the file as UTF-8";
            self.error(file, text.damaged_line, message.to_owned());
        }
        self.report
            .kustomizations
            .extend(kinds::is_kustomization(file.as_ref()).then(|| file.to_owned()));
        let Judge { table, target } = self.judge;
        let dormant = guards::dormant_lines(&text.content, |it| table.lacks(it, target));
        self.dormant.extend((!dormant.is_empty()).then(|| (file.to_owned(), dormant)));
        let mut was_template = false;
        for document in yaml::documents(&text.content) {
            was_template |= self.document(file, document, origin) == Origin::ChartTemplate;
        }
        if was_template && origin == Origin::Plain {
            let note =
                format!("{file} is a template; it was scanned for literal kinds, unrendered");
            self.report.notes.push(note);
        }
    }

    /// Returns what the document turned out to be.
    fn document(&mut self, file: &str, document: Document<'_>, origin: Origin) -> Origin {
        if origin == Origin::ChartTemplate && template::has_action(document.text) {
            self.sketches(file, document, Evidence::Template);
            return origin;
        }
        let is_template = match document.parse(manifest::is_identity_key) {
            // `apiVersion: {{ .Values.api }}` happens to be valid YAML.
            Ok(roots) if roots.iter().any(|root| has_computed_type(root)) => true,
            Ok(roots) => {
                let objects = roots.iter().flat_map(|root| manifest::objects(root));
                objects.for_each(|object| self.object(file, &object));
                return Origin::Plain;
            }
            Err(error) if error.is_limit => {
                self.error(file, Some(error.line), error.message);
                false
            }
            Err(error) if template::is_template(document, error.line) => true,
            Err(yaml::Error { line, message, .. }) => {
                self.error(file, Some(line), format!("not valid YAML or JSON: {message}"));
                false
            }
        };
        if is_template {
            self.sketches(file, document, Evidence::Template);
            Origin::ChartTemplate
        } else {
            self.sketches(file, document, Evidence::Manifest);
            Origin::Plain
        }
    }

    fn object(&mut self, file: &str, object: &Object<'_, '_>) {
        self.report.scanned.objects += 1;
        match object.judge(self.judge, Evidence::Manifest) {
            Some(finding) => {
                self.report.findings.push(Finding { file: Some(file.into()), ..finding })
            }
            None => self.doubt(file, object.line, object.api_version, object.kind),
        }
        self.joined(file, object);

        let driver = match object.kind {
            "Component" | "HelmRelease" | "Kustomization" => {
                return self.report.kustomizations.push(file.to_owned());
            }
            "Secret" if object.node.text_at(&["type"]) == Some(helm::SECRET_TYPE) => Driver::Secret,
            "ConfigMap"
                if object.node.text_at(&["metadata", "labels", "owner"]) == Some("helm") =>
            {
                Driver::ConfigMap
            }
            _ => return,
        };
        let payload = object.node.text_at(&["data", "release"]).unwrap_or_default();
        let place = Some((file, object.line));
        if let Err(error) = self.releases.add(payload, driver, place, self.judge) {
            self.error(file, Some(object.line), format!("a stored Helm release: {error:#}"));
        }
    }

    /// kubectl takes the last of two equal keys, and so drops the first of two manifests with no `---`.
    fn joined(&mut self, file: &str, object: &Object<'_, '_>) {
        let all =
            |name| object.node.entries().iter().filter(move |(key, _)| key.as_str() == Some(name));
        let mut types = all("apiVersion").zip(all("kind")).peekable();
        while let Some(((key, api_version), (_, kind))) =
            types.next().filter(|_| types.peek().is_some())
        {
            let earlier = api_version
                .as_str()
                .zip(kind.as_str())
                .filter(|it| *it != (object.api_version, object.kind));
            let Some((api_version, kind)) = earlier else { continue };
            let finding = self.judge.api(api_version, kind, Evidence::Manifest);
            self.report.findings.extend(finding.map(|it| Finding {
                file: Some(file.into()),
                line: Some(key.line),
                ..it
            }));
            self.error(file, Some(object.line), format!("a second object begins here, within the {kind} before it; put `---` between the two"));
        }
    }

    /// For a type in which the table finds no fault, and of which it may not know enough.
    fn doubt(&mut self, file: &str, line: usize, api_version: &str, kind: &str) {
        let Judge { table, target } = self.judge;
        let served = Vec::from_iter(
            table
                .configurations(api_version, kind)
                .filter(|row| row.is_served(target))
                .map(Row::api_version),
        );
        let message = if self.could_be_flagged(api_version, kind) {
            "a template computes this object's type; check it rendered, by installing helm or piping in the output".to_owned()
        } else if !served.is_empty() && !served.iter().any(|it| it == api_version) {
            format!(
                "{target} is not known to read a {kind} of {api_version}; write it as {}",
                served.join(" or ")
            )
        } else {
            return;
        };
        self.error(file, Some(line), message);
    }

    fn is_dormant(&self, file: &str, line: usize) -> bool {
        self.dormant.get(file).is_some_and(|all| all.iter().any(|lines| lines.contains(&line)))
    }

    fn sketches(&mut self, file: &str, document: Document<'_>, evidence: Evidence) {
        for sketch in template::sketches(document) {
            self.report.scanned.objects += 1;
            let is_removed = |api_version, kind| {
                self.judge.api(api_version, kind, Evidence::Template).is_some_and(|it| it.blocks())
            };
            let is_doomed = sketch
                .api_versions
                .iter()
                .all(|it| sketch.kinds.iter().all(|kind| is_removed(it.0, kind)));
            let has_choice =
                evidence == Evidence::Template && sketch.api_versions.len() > 1 && !is_doomed;
            for (&(api_version, line), kind) in sketch
                .api_versions
                .iter()
                .flat_map(|api| sketch.kinds.iter().map(move |it| (api, it)))
            {
                let is_dormant = self.is_dormant(file, line);
                let evidence = if has_choice || is_dormant {
                    Evidence::TemplateBranch
                } else {
                    evidence.clone()
                };
                if let Some(finding) = self.judge.api(api_version, kind, evidence) {
                    let finding = finding.named(sketch.name.clone());
                    let (file, line) = (Some(file.to_owned()), Some(line));
                    self.report.findings.push(Finding { file, line, ..finding });
                } else if !is_dormant {
                    self.doubt(file, line, api_version, kind);
                }
            }
        }
    }

    /// Whether a computed `apiVersion` or `kind` could come out as one the target objects to.
    fn could_be_flagged(&self, api_version: &str, kind: &str) -> bool {
        let [any_version, any_kind] = [api_version, kind].map(template::is_computed);
        (any_version || any_kind)
            && self.judge.table.rows().any(|row| {
                row.status(self.judge.target).is_some()
                    && (any_kind || row.kind == kind)
                    && (any_version || row.api_version() == api_version)
            })
    }

    fn error(&mut self, file: &str, line: Option<usize>, message: String) {
        self.report.errors.push(Unchecked { file: Some(file.to_owned()), line, message });
    }
}

fn has_computed_type(root: &yaml::Node<'_>) -> bool {
    let is_action = |node: &yaml::Node<'_>| match node.as_str() {
        Some(text) => template::has_action(text),
        None => node.entries().iter().any(|(key, _)| key.as_str().is_none()),
    };
    ["apiVersion", "kind"].iter().filter_map(|key| root.get(key)).any(is_action)
}

/// A path as reports show it. CI systems match annotations to files only without a leading `./`.
fn label(path: &Path) -> String {
    let short = path.strip_prefix(".").ok().filter(|short| !short.as_os_str().is_empty());
    short.unwrap_or(path).display().to_string()
}
