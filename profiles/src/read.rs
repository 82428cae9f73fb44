//! The one way in for every TOML file that people write: decoding, format version, and errors
//! that name file, line, cause and fix.

use std::{fmt, ops::Range, path::Path};

use serde::{Deserialize, de::DeserializeOwned};
use toml::de::DeTable;

use crate::{Spanned, invisible, url};

/// A file's text, without BOM and with LF line ends, and the name to report it under.
#[derive(Debug, Clone)]
pub struct Text {
    name: String,
    text: String,
    /// The file that this one extends. Its spans follow this one's.
    base: Option<Box<Text>>,
}

/// What a file is, as far as its size goes.
#[derive(Debug, Clone, Copy)]
pub enum Kind {
    /// A secret, a key or certificates.
    Key,
    /// A profile, a cluster file, a scenario or a script.
    Written,
    /// A lock, a record, a manifest, a chart or a snapshot.
    Generated,
}

impl Kind {
    pub fn mib(self) -> u64 {
        match self {
            Self::Key => 4,
            Self::Written => 8,
            Self::Generated => 64,
        }
    }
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
    typed(text, document(text, text.as_str(), newest)?)
}

/// Parses `padded`, which is `text` after any number of spaces.
pub(crate) fn document<'a>(
    text: &Text,
    padded: &'a str,
    newest: u32,
) -> Result<toml::Spanned<DeTable<'a>>, FileError> {
    // The version is read alone first, since a newer format may have keys that we don't know.
    unknown_format(text, newest).map_or(Ok(()), Err)?;
    DeTable::parse(padded).map_err(|error| {
        if let Some(at) = text.text.find("\n<<<<<<< ") {
            let marker = text.error_at(at + 1..at + 1, "a merge has left a conflict here");
            return marker.with_hint("keep what both sides need, and remove the markers");
        }
        let at = error.span().map(|it| it.start.saturating_sub(padded.len() - text.text.len()));
        text.explain_at(&error, at)
    })
}

pub(crate) fn typed<T: DeserializeOwned>(
    text: &Text,
    document: toml::Spanned<DeTable>,
) -> Result<T, FileError> {
    T::deserialize(toml::de::Deserializer::from(document))
        .map_err(|error| text.explain_at(&error, error.span().map(|span| span.start)))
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
    let at = value.span().start;
    value.into_inner().try_into().map_err(|error| text.explain_at(&error, Some(at)))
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
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        Self { name: name.into(), text, base: None }
    }

    pub fn load(path: &Path) -> Result<Self, FileError> {
        Self::load_as(path, Kind::Written)
    }

    /// Reads UTF-8, or UTF-16 with a BOM as PowerShell writes it.
    pub fn load_as(path: &Path, kind: Kind) -> Result<Self, FileError> {
        let name = path.display().to_string();
        let bytes = nodekiln_host::files::read_within(path, kind.mib())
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

    /// This file as one that extends `base`.
    pub fn over(self, base: Option<Self>) -> Self {
        Self { base: base.map(Box::new), ..self }
    }

    /// This file, then the one that it extends, and so on.
    pub fn layers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |text| text.base.as_deref())
    }

    /// How many offsets are this file's, the one at its end included.
    pub(crate) fn extent(&self) -> usize {
        self.text.len() + 1
    }

    /// An error about the file as a whole.
    pub fn error(&self, cause: impl Into<String>) -> FileError {
        FileError::new(&self.name, url::hide_credentials(&cause.into()))
    }

    pub fn error_at(&self, span: Range<usize>, cause: impl Into<String>) -> FileError {
        if let Some((base, start)) = self.base.as_ref().zip(span.start.checked_sub(self.extent())) {
            return base.error_at(start..start, cause);
        }
        let before = self.text.get(..span.start).unwrap_or(&self.text);
        let line = self.text[before.rfind('\n').map_or(0, |at| at + 1)..].lines().next();
        let code = line.and_then(|line| line.split(" # ").next());
        let unseen = code.and_then(invisible::find).map(|it| format!("; the line holds {it}"));
        let cause = cause.into() + &unseen.unwrap_or_default();
        FileError { line: Some(line_at(self.text.as_bytes(), span.start)), ..self.error(cause) }
    }

    fn explain_at(&self, error: &toml::de::Error, at: Option<usize>) -> FileError {
        let message = error.message().trim();
        let (cause, hint) = reword(message).unwrap_or_else(|| (message.to_owned(), None));
        let error = match at {
            Some(at) => self.error_at(at..at, cause),
            None => self.error(cause),
        };
        FileError { hint, ..error }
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
    // The text is left out, since it may be a password.
    if let Some((_, wanted)) =
        message.strip_prefix("invalid type: string ").and_then(|it| it.rsplit_once(", expected "))
    {
        let (form, hint) = match wanted {
            "a sequence" => ("a list", "put it in brackets, as in `[\"…\"]`"),
            _ if wanted == "a map" || wanted.starts_with("struct ") => {
                ("a table", "give keys and values, as in `{ key = \"…\" }`")
            }
            _ => return Some((format!("this is text, where {wanted} belongs"), None)),
        };
        return Some((format!("this is text, where {form} belongs"), Some(hint.into())));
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
    fn what_cannot_be_seen_is_named_and_what_must_not_be_is_not() {
        for (text, expected) in [
            ("name\u{a0}= 'a'", "; the line holds a no-break space (U+00A0)"),
            ("name = 'a'\n'cou\u{200b}nt' = 1", "; the line holds a zero-width space (U+200B)"),
            ("name = “a”", "; the line holds a curly quote (U+201C)"),
            ("name = 'a'\n<<<<<<< HEAD\n", "x.toml:2: a merge has left a conflict here"),
            ("count = 'http://me:s3cr3t@host'", "x.toml:1: \"http://host\" is text"),
        ] {
            let error = load(text.as_bytes()).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        let error = load(&vec![b'#'; 9 << 20]).unwrap_err();
        assert!(error.ends_with("larger than 8 MiB, the limit for this kind of file"), "{error}");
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
