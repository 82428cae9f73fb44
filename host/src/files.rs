//! Writes files whole or not at all, and reads back the JSON ones.

use std::{
    fs::Permissions,
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tempfile::NamedTempFile;

/// A cluster's secrets hold its add-ons, of which each may be near 1 MiB.
const LARGEST_JSON_MIB: u64 = 256;
/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// A JSON file's content beside its format version.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_with_mode(path, bytes.as_ref(), 0o666, false)
}

/// As [`write`], for a file that must outlast a loss of power.
pub fn write_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with_mode(path, bytes, 0o666, true)
}

/// As [`write`], for the owner's eyes only from the first byte.
pub fn write_private(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_with_mode(path, bytes.as_ref(), 0o600, false)
}

/// Adds to a log, which is made if need be.
pub fn append(path: &Path, text: &str) -> Result<()> {
    fs_err::create_dir_all(folder_of(path))?;
    Ok(fs_err::File::options().create(true).append(true).open(path)?.write_all(text.as_bytes())?)
}

pub fn write_script(path: &Path, text: String) -> Result<()> {
    write_with_mode(path, text.as_bytes(), 0o755, false)
}

pub fn save_json(path: &Path, format: u32, content: &impl Serialize) -> Result<()> {
    write_with_mode(path, &to_json(format, content)?, 0o600, true)
}

pub fn to_json(format: u32, content: &impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec_pretty(&Versioned { format, content })?)
}

/// Refuses a file of more than `mib` MiB without reading it, and an endless one at that size.
pub fn read_within(path: &Path, mib: u64) -> io::Result<Vec<u8>> {
    let (file, limit, mut bytes) = (std::fs::File::open(path)?, mib << 20, Vec::new());
    if file.metadata()?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit
    {
        let cause = format!("it is larger than {mib} MiB, the limit for this kind of file");
        return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
    }
    Ok(bytes)
}

pub fn load_json<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<T> {
    let bytes = read_within(path, LARGEST_JSON_MIB);
    from_json(&bytes.with_context(|| format!("cannot read {}", path.display()))?, path, newest)
}

/// `path` is where `bytes` came from. No error quotes them, since they may be secrets.
pub fn from_json<T: DeserializeOwned>(bytes: &[u8], path: &Path, newest: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }

    let damaged =
        |error: serde_json::Error| anyhow!("{}:{} is damaged", path.display(), error.line());
    let Header { format } = serde_json::from_slice(bytes).map_err(damaged)?;
    ensure!(
        format <= newest,
        "{} has format {format}; the newest this nodekiln reads is {newest}\nhint: upgrade nodekiln",
        path.display()
    );
    Ok(serde_json::from_slice::<Versioned<T>>(bytes).map_err(damaged)?.content)
}

pub fn remove_if_there(path: &Path) -> Result<()> {
    let is_folder = path.is_dir() && !path.is_symlink();
    match if is_folder { fs_err::remove_dir_all(path) } else { fs_err::remove_file(path) } {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// The entries of `folder` in order. It may be absent, or go at any time.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths: Vec<PathBuf> = match fs_err::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        entries => entries?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?,
    };
    paths.sort();
    Ok(paths)
}

/// The entries of `folder` that are called by a valid name.
pub fn names_in<Name: FromStr>(folder: &Path) -> Result<Vec<Name>> {
    Ok(list(folder)?.iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect())
}

/// The last `count` lines of `text` that are not blank.
pub fn tail(text: &str, count: usize) -> String {
    let lines: Vec<&str> =
        text.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

/// A log's text, which is empty until its writer has started.
pub fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// A new file beside `path`, to be persisted there once it is whole. Its name starts as that one's.
pub fn draft(path: &Path, mode: u32) -> io::Result<NamedTempFile> {
    let name = path.with_added_extension("new");
    (tempfile::Builder::new().permissions(Permissions::from_mode(mode)))
        .prefix(name.file_name().unwrap_or_default())
        .tempfile_in(folder_of(path))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// The file at the end of any links, which need not exist yet.
fn behind_links(path: &Path) -> Result<PathBuf> {
    let follow = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    let mut chain = std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS);
    chain.find(|it| !it.is_symlink()).with_context(|| format!("{} links to itself", path.display()))
}

fn write_with_mode(path: &Path, bytes: &[u8], mode: u32, is_durable: bool) -> Result<()> {
    let path = &behind_links(path)?;
    fs_err::create_dir_all(folder_of(path))?;
    let write = || -> io::Result<()> {
        let mut file = draft(path, mode)?;
        // A seed disk is nearly all zeros at its end, which so become a hole.
        let zeros = bytes.rchunks_exact(4096).take_while(|block| *block == [0; 4096]).count();
        file.write_all(&bytes[..bytes.len() - zeros * 4096])?;
        file.as_file().set_len(bytes.len() as u64)?;
        if is_durable {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        if is_durable {
            std::fs::File::open(folder_of(path))?.sync_all()?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn zeros_at_the_end_read_back() {
        let folder = tempfile::tempdir().unwrap();
        let (path, bytes) = (folder.path().join("seed"), [&[0, 1][..], &[0; 10_000]].concat());
        write(&path, &bytes).unwrap();
        assert_eq!(std::fs::read(path).unwrap(), bytes);
    }

    #[test]
    fn a_link_is_written_through_even_before_its_file_exists() {
        let folder = tempfile::tempdir().unwrap();
        let [link, file, circle] = ["link", "safe/file", "circle"].map(|it| folder.path().join(it));
        std::os::unix::fs::symlink("safe/file", &link).unwrap();
        for text in ["first", "second"] {
            write_durably(&link, text.as_bytes()).unwrap();
            assert!(link.is_symlink() && std::fs::read_to_string(&file).unwrap() == text);
        }
        std::os::unix::fs::symlink("circle", &circle).unwrap();
        assert!(write(&circle, "").unwrap_err().to_string().ends_with("links to itself"));
    }

    #[test]
    fn a_huge_or_endless_file_is_refused() {
        let file = NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 20).unwrap();
        assert_eq!(read_within(file.path(), 1).unwrap().len(), 1 << 20);
        file.as_file().set_len(1 << 40).unwrap();
        for path in [file.path(), Path::new("/dev/zero")] {
            assert_eq!(read_within(path, 1).unwrap_err().kind(), ErrorKind::FileTooLarge);
        }
    }

    #[test]
    fn damage_is_placed_and_never_quoted() {
        let bytes = b"{\"format\": 1,\n\"token\": \"s3cr3t\"}";
        let error = from_json::<BTreeMap<String, u8>>(bytes, Path::new("x"), 1).unwrap_err();
        assert_eq!(format!("{error:#}"), "x:2 is damaged");
    }

    #[test]
    fn json_is_private_and_a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/state.json");
        let content = BTreeMap::from([("nodes".to_owned(), 3)]);
        save_json(&path, 2, &content).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(load_json::<BTreeMap<String, u8>>(&path, 2).unwrap(), content);
        let error = load_json::<BTreeMap<String, u8>>(&path, 1).unwrap_err().to_string();
        assert!(error.contains("has format 2"), "{error}");
    }
}
