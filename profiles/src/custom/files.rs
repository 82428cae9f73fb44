//! The files, folders and links that a profile bakes in.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::Deserialize;
use walkdir::{DirEntry, WalkDir};

use super::{Mode, NodePath, Owner, existing};
use crate::{FileError, Sha256Digest, Spanned, read::Text, url};

/// The most files, folders and links that a `source` may hold.
const LARGEST_FOLDER: usize = 100_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CustomFile {
    pub mode: Mode,
    pub owner: Option<Owner>,
    pub content: FileContent,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileContent {
    Text(String),
    /// A file on this machine, taken byte for byte.
    Source(PathBuf),
    /// Its address may hold a password.
    Download {
        url: String,
        sha256: Sha256Digest,
    },
    Link(String),
    Folder,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct FileLayer {
    /// What it holds.
    text: Option<String>,
    /// In place of `text`: a file to copy byte for byte, or a folder with all that is in it.
    source: Option<Spanned<String>>,
    /// In place of `text`: where to download it from.
    url: Option<Spanned<String>>,
    /// The digest of that download.
    sha256: Option<Sha256Digest>,
    /// In place of `text`: the target of a symbolic link.
    link: Option<String>,
    /// In place of `text`: it is a folder. One that the OS has already stays as it is.
    #[serde(default)]
    folder: bool,
    /// In octal, by default `"0644"`. In a `source` folder it is every file's, and by default
    /// programs get `"0755"`.
    mode: Option<Mode>,
    /// `USER` or `USER:GROUP`, by name or number. By default `root`.
    owner: Option<Owner>,
}

impl FileContent {
    pub fn download(&self) -> Option<(&str, Sha256Digest)> {
        let Self::Download { url, sha256 } = self else { return None };
        Some((url, *sha256))
    }
}

impl FileLayer {
    /// One entry, or for a `source` folder one for each thing in it.
    pub(super) fn read(
        self,
        path: Spanned<NodePath>,
        text: &Text,
        folder: &Path,
    ) -> Result<Vec<(NodePath, CustomFile)>, FileError> {
        let fault = |cause: &str, hint: &str| {
            text.error_at(path.span(), format!("the file {} {cause}", path.get_ref()))
                .with_hint(hint)
        };
        let content = match (&self.text, &self.source, &self.url, &self.link, self.folder) {
            _ if self.url.is_some() != self.sha256.is_some() => {
                return Err(fault(
                    "needs `url` and `sha256` together",
                    "`sha256sum` prints a file's digest",
                ));
            }
            (Some(content), None, None, None, false) => FileContent::Text(content.clone()),
            (None, Some(source), None, None, false) => {
                let root = folder.join(source.get_ref().trim());
                if root.is_dir() {
                    let fault = |cause| {
                        text.error_at(source.span(), cause)
                            .with_hint("mend that folder, or name another")
                    };
                    return self.tree(path.get_ref(), &root).map_err(fault);
                }
                FileContent::Source(existing(source, text, folder)?)
            }
            (None, None, Some(url), None, false) => match (url.get_ref().trim(), self.sha256) {
                (url, Some(sha256)) if url::is_http(url) => {
                    FileContent::Download { url: url.into(), sha256 }
                }
                _ => {
                    return Err(fault(
                        "has no http:// or https:// address",
                        "for a file on this machine, use `source`",
                    ));
                }
            },
            (None, None, None, Some(target), false) if !target.trim().is_empty() => {
                FileContent::Link(target.trim().into())
            }
            (None, None, None, None, true) => FileContent::Folder,
            _ => {
                let cause = "needs one of `text`, `source`, `url`, `link` and `folder`";
                return Err(fault(cause, "give its text, or the path of a file to copy"));
            }
        };
        let mode =
            self.mode.unwrap_or(Mode(if content == FileContent::Folder { 0o755 } else { 0o644 }));
        Ok(vec![(path.into_inner(), CustomFile { mode, owner: self.owner, content })])
    }

    /// Of a file's own mode, only what git keeps counts.
    fn tree(&self, path: &NodePath, root: &Path) -> Result<Vec<(NodePath, CustomFile)>, String> {
        let read = |entry: walkdir::Result<DirEntry>| {
            let entry = entry.map_err(|error| error.to_string())?;
            let (own, kind) = (entry.path(), entry.file_type());
            let unfit =
                || format!("{} is no file, folder or link with a plain name", own.display());
            let within = own.strip_prefix(root).ok().and_then(Path::to_str).ok_or_else(unfit)?;
            let (content, mode) = if kind.is_dir() || entry.depth() == 0 {
                (FileContent::Folder, Mode(0o755))
            } else if kind.is_symlink() {
                let target = fs::read_link(own).ok().and_then(|it| it.to_str().map(str::to_owned));
                (FileContent::Link(target.ok_or_else(unfit)?), Mode(0o644))
            } else {
                let stats = entry.metadata().ok().filter(|it| it.is_file()).ok_or_else(unfit)?;
                let usual = if stats.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
                (FileContent::Source(own.into()), self.mode.unwrap_or(Mode(usual)))
            };
            let path =
                format!("{path}/{within}").trim_end_matches('/').parse().map_err(|_| unfit())?;
            Ok((path, CustomFile { mode, owner: self.owner.clone(), content }))
        };
        let entries = WalkDir::new(root).into_iter().filter_entry(|it| it.file_name() != ".git");
        let files: Vec<_> =
            entries.take(LARGEST_FOLDER + 1).map(read).collect::<Result<_, String>>()?;
        match files.len() > LARGEST_FOLDER {
            true => Err(format!("{} holds more than {LARGEST_FOLDER} files", root.display())),
            false => Ok(files),
        }
    }
}
