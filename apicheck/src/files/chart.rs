//! Helm charts, as folders and archives.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use walkdir::WalkDir;

use super::{FileOptions, Origin, Scan, kinds::is_manifest, label};
use crate::{Evidence, Finding, Role, finding::Judge, manifest, text::Text, yaml};

/// Helm itself refuses a chart that unpacks to more than 100 MiB.
const MAX_UNPACKED_MIB: u64 = 256;
const MAX_SUBCHART_DEPTH: usize = 8;

/// A chart's files, by their paths within it.
#[derive(Default)]
struct Chart {
    files: Vec<(PathBuf, Text)>,
    unpacked: u64,
}

pub(super) fn is_archive(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.ends_with(b".tgz") || name.ends_with(b".tar.gz")
}

/// `is_named` says that the user gave this very path, and so expects it to be a chart.
pub(super) fn scan(scan: &mut Scan<'_>, path: &Path, is_named: bool, options: &FileOptions) {
    let name = label(path);
    if !is_named && is_archive(path) && !holds_chart(path).unwrap_or(true) {
        return;
    }
    let chart = match Chart::load(path) {
        Ok(chart) => chart,
        Err(error) => return scan.error(&name, None, format!("{error:#}")),
    };
    // Only `templates` needs rendering. CRDs and other manifests in a chart are read as they are.
    let mut unrendered = Scan::new(scan.judge);
    let is_library = chart.is_library();
    for (inner, text) in chart.files {
        let is_under = |folder| inner.iter().any(|part| part == folder);
        let file = label(&path.join(&inner));
        if is_under("templates") {
            unrendered.file(&file, Ok(text), Origin::ChartTemplate);
        } else if is_manifest(&inner) {
            scan.found(&file, Ok(text));
        }
    }
    scan.dormant.extend(unrendered.dormant);
    let mut unrendered = unrendered.report;
    for finding in &mut unrendered.findings {
        if is_library {
            finding.evidence = Evidence::TemplateBranch;
        } else if finding.evidence == Evidence::Manifest {
            finding.evidence = Evidence::Template;
        }
    }
    scan.report.scanned.files += unrendered.scanned.files;

    if is_library {
        scan.report.notes.push(format!(
            "chart {name} is a library, which makes objects only within other charts"
        ));
        return scan.report.findings.extend(unrendered.findings);
    }

    let cause = match render(path, scan.judge, options) {
        Ok(Some(output)) => {
            scan.report.notes.push(format!("chart {name} was rendered with helm"));
            return scan_rendered(scan, path, &output, unrendered.findings);
        }
        Ok(None) => "helm is not installed",
        Err(error) => {
            scan.error(&name, None, format!("{error:#}"));
            "helm failed"
        }
    };
    scan.report.notes.push(format!("chart {name} was scanned for literal kinds: {cause}"));
    scan.report.scanned.objects += unrendered.scanned.objects;
    scan.report.findings.extend(unrendered.findings);
    scan.report.errors.extend(unrendered.errors);
}

/// Tells a chart from the other archives that may lie in a folder.
fn holds_chart(path: &Path) -> io::Result<bool> {
    let unpacked = flate2::read::GzDecoder::new(File::open(path)?).take(MAX_UNPACKED_MIB << 20);
    let mut archive = tar::Archive::new(unpacked);
    for entry in archive.entries()? {
        if entry?.path()?.iter().skip(1).eq(Path::new("Chart.yaml")) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The chart's manifests as the target would get them, or nothing if helm is not installed.
fn render(path: &Path, judge: Judge<'_>, options: &FileOptions) -> Result<Option<String>> {
    let mut helm = Command::new(&options.helm);
    helm.args(["template", "--kube-version", &format!("{}.0", judge.target)]);
    // Charts test for `group/version/Kind`, which helm knows only from a cluster or from here.
    let served = judge.table.rows().filter(|row| row.role == Role::Resource);
    for row in served.filter(|row| row.is_served(judge.target) && !row.version.contains("alpha")) {
        helm.arg(format!("--api-versions={}/{}", row.api_version(), row.kind));
    }
    for values in &options.values {
        helm.arg("--values").arg(values);
    }
    // An absolute path cannot be taken for the name of a chart in a repository.
    helm.arg("release-name").arg(std::path::absolute(path)?);
    let output = match helm.stdin(Stdio::null()).output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        output => output.context("cannot run helm")?,
    };
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "helm cannot render it (give any values it needs with --values): {}",
        complaint.split_whitespace().collect::<Vec<_>>().join(" ")
    );
    Ok(Some(String::from_utf8_lossy(&output.stdout).into_owned()))
}

/// Reports what helm rendered, and warns of what other values could switch on.
fn scan_rendered(scan: &mut Scan<'_>, chart: &Path, output: &str, literal: Vec<Finding>) {
    let mut rendered = HashSet::new();
    let mut file = label(chart);
    for document in yaml::documents(output) {
        let source = document.text.lines().find_map(|line| line.strip_prefix("# Source: "));
        if let Some((_chart_name, inner)) = source.and_then(|source| source.split_once('/')) {
            file = label(&chart.join(inner));
        }
        let roots = document.parse(manifest::is_identity_key).unwrap_or_else(|error| {
            scan.error(&file, None, format!("it renders to invalid YAML: {}", error.message));
            Vec::new()
        });
        for object in roots.iter().flat_map(|root| manifest::objects(root)) {
            scan.report.scanned.objects += 1;
            rendered.insert((Some(file.clone()), object.kind.to_owned()));
            let Some(found) = object.judge(scan.judge, Evidence::RenderedChart) else { continue };
            let file = Some(file.clone());
            let written = literal.iter().find(|it| {
                it.file == file && it.kind == found.kind && it.api_version == found.api_version
            });
            let line = written.and_then(|it| it.line);
            // helm adds the target's APIs to a list of its own, which has versions that are long gone.
            let is_dormant =
                file.as_ref().zip(line).is_some_and(|(file, line)| scan.is_dormant(file, line));
            let evidence =
                if is_dormant { Evidence::TemplateBranch } else { found.evidence.clone() };
            scan.report.findings.push(Finding { file, line, evidence, ..found });
        }
    }
    let dormant =
        literal.into_iter().filter(|it| !rendered.contains(&(it.file.clone(), it.kind.clone())));
    scan.report
        .findings
        .extend(dormant.map(|it| Finding { evidence: Evidence::TemplateBranch, ..it }));
}

impl Chart {
    fn load(path: &Path) -> Result<Self> {
        let mut chart = Self::default();
        if path.is_dir() {
            for entry in WalkDir::new(path).follow_links(true).sort_by_file_name() {
                let entry = entry?;
                let inner = entry.path().strip_prefix(path)?;
                if entry.file_type().is_file() && is_wanted(inner) {
                    let added = File::open(entry.path()).map_err(Into::into);
                    added
                        .and_then(|mut file| chart.add(inner, &mut file, 0))
                        .with_context(|| label(inner))?;
                }
            }
        } else {
            chart.unpack(Path::new(""), &mut File::open(path).context("cannot open it")?, 0)?;
            let has_manifest =
                chart.files.iter().any(|(inner, _)| inner == Path::new("Chart.yaml"));
            ensure!(has_manifest, "this archive is no Helm chart; unpack it and check the folder");
        }
        Ok(chart)
    }

    fn is_library(&self) -> bool {
        let own = self.files.iter().filter(|(inner, _)| inner == Path::new("Chart.yaml"));
        let mut roots = own
            .flat_map(|(_, text)| yaml::documents(&text.content))
            .flat_map(|it| it.parse(|key| key == "type"))
            .flatten();
        roots.any(|root| root.text_at(&["type"]) == Some("library"))
    }

    fn add(&mut self, inner: &Path, content: &mut dyn Read, depth: usize) -> Result<()> {
        if !is_archive(inner) {
            let mut bytes = Vec::new();
            let room = (MAX_UNPACKED_MIB << 20) - self.unpacked;
            let size = content.take(room + 1).read_to_end(&mut bytes)?;
            self.count(size as u64)?;
            self.files.push((inner.to_owned(), Text::decode(bytes)));
            return Ok(());
        }
        if depth >= MAX_SUBCHART_DEPTH {
            bail!("subcharts nest deeper than the limit of {MAX_SUBCHART_DEPTH}");
        }
        self.unpack(inner, content, depth + 1)
    }

    /// Reads an archive in memory. A subchart's files are named as helm names them: `charts/NAME/…`.
    fn unpack(&mut self, at: &Path, content: &mut dyn Read, depth: usize) -> Result<()> {
        const DAMAGED: &str = "the archive is damaged";
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(content));
        for entry in archive.entries().context(DAMAGED)? {
            let mut entry = entry.context(DAMAGED)?;
            let path = entry.path().context(DAMAGED)?.into_owned();
            let inner = match at.parent() {
                Some(folder) => folder.join(path),
                None => path.iter().skip(1).collect(),
            };
            if entry.header().entry_type().is_file() && is_wanted(&inner) {
                self.add(&inner, &mut entry, depth)?;
            } else {
                self.count(entry.size())?;
            }
        }
        Ok(())
    }

    fn count(&mut self, size: u64) -> Result<()> {
        self.unpacked = self.unpacked.saturating_add(size);
        let fits = self.unpacked <= MAX_UNPACKED_MIB << 20;
        ensure!(fits, "the chart unpacks past the limit of {MAX_UNPACKED_MIB} MiB");
        Ok(())
    }
}

fn is_wanted(inner: &Path) -> bool {
    let is_subchart = is_archive(inner) && inner.parent().is_some_and(|it| it.ends_with("charts"));
    is_manifest(inner) || is_subchart || inner.extension().is_some_and(|it| it == "tpl")
}
