//! The gate's scanners and `--fix`, on a manifest and on a chart's template.

#![no_main]

use std::{fs, sync::LazyLock};

use nodekiln_apicheck::{FileOptions, Fixes, Format, Minor, Status, Table, scan_paths};

static TABLE: LazyLock<Table> = LazyLock::new(|| Table::builtin().unwrap());
static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir_all(folder.path().join("chart/templates")).unwrap();
    fs::write(folder.path().join("chart/Chart.yaml"), "name: chart\n").unwrap();
    folder
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let options = FileOptions { helm: FOLDER.path().join("no-helm"), values: Vec::new() };
    let (file, path) = match bytes.windows(2).any(|it| it == b"{{") && bytes.len() % 2 == 0 {
        true => ("chart/templates/a.yaml", "chart"),
        false => ("a.yaml", "a.yaml"),
    };
    fs::write(FOLDER.path().join(file), bytes).unwrap();
    let report = scan_paths(&[FOLDER.path().join(path)], &TABLE, Minor::new(1, 32), &options);
    report.render(Format::Table, Status::Removed).unwrap();
    Fixes::plan(&report, &TABLE).diff();
});
