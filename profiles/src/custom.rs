//! What a profile adds to an image beside packages: files, units, settings and scripts.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Value;

use crate::{FileError, InvalidValue, Spanned, checked_string, keyword_enum, read::Text};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Custom {
    pub files: BTreeMap<NodePath, CustomFile>,
    pub units: BTreeMap<UnitName, UnitState>,
    pub sysctls: BTreeMap<String, String>,
    pub kernel_arguments: Vec<KernelArgument>,
    /// In the order that they run.
    pub scripts: Vec<Script>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CustomFile {
    pub mode: Mode,
    pub content: FileContent,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileContent {
    Text(String),
    /// A file on this machine, taken byte for byte.
    Source(PathBuf),
}

/// A script or a patch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Script {
    /// Its file's name, for messages.
    pub name: String,
    pub text: String,
}

keyword_enum! {
    pub enum UnitState {
        Enabled = "enabled",
        Disabled = "disabled",
        Masked = "masked",
    }
}

checked_string!(
    /// An absolute path on the node.
    NodePath,
    "an absolute path on the node, without `.` or `..`",
    |text| {
        let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(char::is_control);
        text.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_plain))
    }
);

checked_string!(UnitName, "a unit's whole name, such as `iscsid.service`", |text| {
    let kinds = ["automount", "mount", "path", "service", "slice", "socket", "target", "timer"];
    text.rsplit_once('.').is_some_and(|(_, kind)| kinds.contains(&kind))
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c))
});

checked_string!(
    KernelArgument,
    "one kernel argument, without spaces, quotes, `\\` or `$`",
    |text| !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && !"\"'`\\$".contains(c))
);

/// Permission bits, written in octal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mode(pub u32);

/// The keys of one profile file that make up a [`Custom`].
pub(crate) struct CustomLayer {
    pub(crate) files: BTreeMap<NodePath, FileLayer>,
    pub(crate) units: BTreeMap<UnitName, UnitState>,
    pub(crate) sysctls: BTreeMap<Spanned<String>, Value>,
    pub(crate) kernel_arguments: Vec<KernelArgument>,
    pub(crate) scripts: Vec<Spanned<String>>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct FileLayer {
    /// What it holds.
    pub(crate) text: Option<Spanned<String>>,
    /// A file to copy byte for byte, in place of `text`.
    pub(crate) source: Option<Spanned<String>>,
    /// In octal, by default `"0644"`.
    pub(crate) mode: Option<Mode>,
}

impl Custom {
    /// Paths in `layer` start from `folder`.
    pub(crate) fn extend(
        &mut self,
        layer: CustomLayer,
        text: &Text,
        folder: &Path,
    ) -> Result<(), FileError> {
        for (path, file) in layer.files {
            let content = match (file.text, file.source) {
                (Some(content), None) => FileContent::Text(content.into_inner()),
                (None, Some(source)) => FileContent::Source(existing(&source, text, folder)?),
                (content, _) => {
                    let cause = format!("the file {path} needs one of `text` and `source`");
                    let error = match content {
                        Some(content) => text.error_at(content.span(), cause),
                        None => text.error(cause),
                    };
                    return Err(error.with_hint("give its text, or the path of a file to copy"));
                }
            };
            self.files.insert(path, CustomFile { mode: file.mode.unwrap_or(Mode(0o644)), content });
        }
        self.units.extend(layer.units);
        for (key, value) in layer.sysctls {
            self.add_sysctl(key.get_ref().trim().to_owned(), value).map_err(|name| {
                text.error_at(key.span(), format!("the sysctl `{name}` cannot be written"))
                    .with_hint(
                        "give a name such as `vm.max_map_count`, and a number or one line of text",
                    )
            })?;
        }
        self.kernel_arguments.extend(layer.kernel_arguments);
        for script in layer.scripts {
            self.scripts.push(Script::load(&script, text, folder)?);
        }
        Ok(())
    }

    /// TOML reads an unquoted `vm.swappiness` as nested tables. An error is the faulty name.
    fn add_sysctl(&mut self, name: String, value: Value) -> Result<(), String> {
        let is_name = !name.is_empty()
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/*".contains(c));
        let value = match value {
            Value::Table(table) => {
                return table
                    .into_iter()
                    .try_for_each(|(key, value)| self.add_sysctl(format!("{name}.{key}"), value));
            }
            Value::Integer(number) if is_name => number.to_string(),
            Value::Boolean(flag) if is_name => u8::from(flag).to_string(),
            Value::String(line) if is_name && !line.contains(['\n', '\r']) => {
                line.trim().to_owned()
            }
            _ => return Err(name),
        };
        self.sysctls.insert(name, value);
        Ok(())
    }
}

impl Script {
    pub(crate) fn load(
        path: &Spanned<String>,
        text: &Text,
        folder: &Path,
    ) -> Result<Self, FileError> {
        let path = existing(path, text, folder)?;
        let name = path.file_name().unwrap_or_default().display().to_string();
        Ok(Self { name, text: Text::load(&path)?.as_str().to_owned() })
    }
}

/// The file that a profile names, by a path from `folder`.
pub(crate) fn existing(
    path: &Spanned<String>,
    text: &Text,
    folder: &Path,
) -> Result<PathBuf, FileError> {
    let file = folder.join(path.get_ref().trim());
    if file.is_file() {
        return Ok(file);
    }
    Err(text
        .error_at(path.span(), format!("{} is not a file", file.display()))
        .with_hint("give a path from this profile's folder"))
}

impl FromStr for Mode {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let bits = u32::from_str_radix(text, 8).ok().filter(|bits| *bits <= 0o7777);
        bits.map(Self).ok_or_else(|| InvalidValue::new(text, "a mode in octal, such as \"0644\""))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04o}", self.0)
    }
}

crate::serde_as_string!(Mode);

pub(crate) fn is_package_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !name.ends_with('-')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c))
}
