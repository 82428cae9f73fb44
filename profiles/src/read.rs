//! The one way in for every TOML file that people write: decoding, format version, and errors
//! that name file, line, cause and fix.

use std::{fmt, ops::Range, path::Path};

use serde::{Deserialize, de::DeserializeOwned};
use toml::de::DeTable;

use crate::Spanned;

/// A file's text, without BOM and with LF line ends, and the name to report it under.
#[derive(Debug, Clone)]
pub struct Text {
    name: String,
    text: String,
}

/// One thing wrong with a file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileError {
    pub file: String,
    pub line: Option<usize>,
    pub cause: String,
    pub hint: Option<String>,
}

/// Everything found wrong in one pass.
#[derive(Debug)]
pub struct FileErrors(pub Vec<FileError>);

/// Parses TOML of format `newest` or older. A file without a `format` key is format 1.
pub fn parse<T: DeserializeOwned>(text: &Text, newest: u32) -> Result<T, FileError> {
    parse_edited(text, newest, |_| Ok(()))
}

/// As [`parse`], letting `edit` rearrange the document first. Values keep their lines.
pub(crate) fn parse_edited<T: DeserializeOwned>(
    text: &Text,
    newest: u32,
    edit: impl FnOnce(&mut DeTable) -> Result<(), FileError>,
) -> Result<T, FileError> {
    // The version is read alone first, since a newer format may have keys that we don't know.
    unknown_format(text, newest).map_or(Ok(()), Err)?;
    let mut document = DeTable::parse(&text.text).map_err(|error| text.explain(&error))?;
    edit(document.get_mut())?;
    T::deserialize(toml::de::Deserializer::from(document)).map_err(|error| text.explain(&error))
}

/// The error for a file that states a format other than 1 to `newest`.
pub fn unknown_format(text: &Text, newest: u32) -> Option<FileError> {
    #[derive(Deserialize)]
    struct Header {
        format: Option<Spanned<toml::Value>>,
    }

    let format = toml::from_str::<Header>(&text.text).ok()?.format?;
    let (span, format) = (format.span(), convert::<u32>(text, format));
    let cause = match format {
        Ok(format) if (1..=newest).contains(&format) => return None,
        Ok(format) => {
            format!("format {format} is unknown; the newest this nodekiln reads is {newest}")
        }
        Err(error) => return Some(error),
    };
    Some(text.error_at(span, cause).with_hint("upgrade nodekiln"))
}

/// Reads one value of a parsed file as a `T`. serde loses the lines of what is in a tagged enum,
/// and this keeps the value's own.
pub fn convert<T: DeserializeOwned>(
    text: &Text,
    value: Spanned<toml::Value>,
) -> Result<T, FileError> {
    let line = Some(line_at(text.text.as_bytes(), value.span().start));
    value.into_inner().try_into().map_err(|error| FileError { line, ..text.explain(&error) })
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.trim().to_lowercase();
    let scored = candidates.into_iter().map(|known| (strsim::osa_distance(&word, known), known));
    scored.min().filter(|(edits, _)| *edits <= word.len().div_ceil(3)).map(|(_, known)| known)
}

/// The fix for a `word` that is not among the `known` ones.
pub fn suggestion(word: &str, known: &[&str]) -> String {
    match closest(word, known.iter().copied()) {
        Some(known) => format!("did you mean `{known}`?"),
        None if known.is_empty() => "remove it".to_owned(),
        None => format!("use one of: {}", known.join(", ")),
    }
}

impl Text {
    pub fn new(name: impl Into<String>, text: &str) -> Self {
        Self { name: name.into(), text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n") }
    }

    /// Reads UTF-8, or UTF-16 with a BOM as PowerShell writes it.
    pub fn load(path: &Path) -> Result<Self, FileError> {
        let name = path.display().to_string();
        let bytes = std::fs::read(path)
            .map_err(|error| FileError::new(&name, format!("cannot be read: {error}")))?;
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
        let text = Self::new(name, &text);
        match text.text.find(char::REPLACEMENT_CHARACTER).filter(|_| is_damaged) {
            Some(at) => Err(text
                .error_at(at..at, "this is not Unicode text")
                .with_hint("save the file as UTF-8")),
            None => Ok(text),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// An error about the file as a whole.
    pub fn error(&self, cause: impl Into<String>) -> FileError {
        FileError::new(&self.name, cause)
    }

    pub fn error_at(&self, span: Range<usize>, cause: impl Into<String>) -> FileError {
        FileError { line: Some(line_at(self.text.as_bytes(), span.start)), ..self.error(cause) }
    }

    fn explain(&self, error: &toml::de::Error) -> FileError {
        let message = error.message().trim();
        let (cause, hint) = reword(message).unwrap_or_else(|| (message.to_owned(), None));
        let line = error.span().map(|span| line_at(self.text.as_bytes(), span.start));
        FileError { line, hint, ..self.error(cause) }
    }
}

/// Turns serde's stock messages into a cause and a fix.
fn reword(message: &str) -> Option<(String, Option<String>)> {
    if let Some(rest) = message.strip_prefix("invalid type: string ")
        && let Some((text, "u8" | "u16" | "u32" | "u64" | "a boolean")) =
            rest.rsplit_once(", expected ")
    {
        let cause = format!("{text} is text, where a number, `true` or `false` belongs");
        return Some((cause, Some("write the value without quotes".into())));
    }
    let mut quoted = message.split('`').skip(1).step_by(2);
    let first = quoted.next()?;
    if message.starts_with("missing field") {
        return Some((format!("the key `{first}` is missing"), Some(format!("add `{first} = …`"))));
    }
    if message.starts_with("invalid type") && message.ends_with("expected a string") {
        return Some((format!("`{first}` must be text"), Some("put the value in quotes".into())));
    }
    let noun = match message.split(' ').take(2).collect::<Vec<_>>()[..] {
        ["unknown", "field"] => "key",
        ["unknown", "variant"] => "value",
        _ => return None,
    };
    let hint = suggestion(first, &quoted.collect::<Vec<_>>());
    Some((format!("unknown {noun} `{first}`"), Some(hint)))
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

impl FileError {
    pub fn new(file: &str, cause: impl Into<String>) -> Self {
        Self { file: file.to_owned(), line: None, cause: cause.into(), hint: None }
    }

    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        write!(f, ": {}", self.cause)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl fmt::Display for FileErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(FileError::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for FileError {}
impl std::error::Error for FileErrors {}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sample {
        name: String,
        count: Option<u8>,
    }

    fn load(bytes: &[u8]) -> Result<Sample, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        (Text::load(file.path()).and_then(|text| parse(&text, 1)))
            .map_err(|error| FileError { file: "x.toml".into(), ..error }.to_string())
    }

    #[test]
    fn files_read_the_same_however_they_were_saved() {
        let saved = "\u{feff}name = \"é\"  \r\n  count = 2\r\n";
        let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [saved.as_bytes(), &little, &big] {
            assert_eq!(load(bytes), Ok(Sample { name: "é".into(), count: Some(2) }));
        }
    }

    #[test]
    fn errors_name_line_cause_and_fix() {
        let cases: [(&[u8], &str); 7] = [
            (
                b"name = 'a'\ncuont = 1",
                "x.toml:2: unknown key `cuont`\nhint: did you mean `count`?",
            ),
            (b"zebra = 1", "x.toml:1: unknown key `zebra`\nhint: use one of: name, count"),
            (
                b"count = '1'",
                "x.toml:1: \"1\" is text, where a number, `true` or `false` belongs\nhint: write the value without quotes",
            ),
            (b"count = 1", "x.toml:1: the key `name` is missing\nhint: add `name = …`"),
            (b"\nname = 1.5", "x.toml:2: `1.5` must be text\nhint: put the value in quotes"),
            (b"\n# caf\xe9", "x.toml:2: this is not Unicode text\nhint: save the file as UTF-8"),
            (
                b"format = 2\nnew = 1",
                "x.toml:1: format 2 is unknown; the newest this nodekiln reads is 1\n\
                 hint: upgrade nodekiln",
            ),
        ];
        for (bytes, expected) in cases {
            assert_eq!(load(bytes).unwrap_err(), expected);
        }
    }
}
