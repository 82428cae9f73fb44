//! Text files in the encodings that editors and shells write.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// Above the `kubectl get -A -o yaml` of a cluster at Kubernetes' own limit of 150,000 pods.
const MAX_FILE_GIB: u64 = 2;

const BOM: char = '\u{feff}';

/// A file's content, and how to write it back the way it was.
#[derive(Debug)]
pub(crate) struct Text {
    pub(crate) content: String,
    /// The first line with bytes that are not valid in the encoding, which read as U+FFFD.
    pub(crate) damaged_line: Option<usize>,
    encoding: &'static Encoding,
    has_bom: bool,
}

impl Text {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).context("cannot open it")?;
        let size = file.metadata().context("cannot read it")?.len();
        Self::read(file, size)
    }

    /// Reads to the end. `size` is the length expected, or zero if it is unknown.
    pub(crate) fn read(reader: impl Read, size: u64) -> Result<Self> {
        let limit = MAX_FILE_GIB << 30;
        let too_large = || anyhow!("it is larger than the limit of {MAX_FILE_GIB} GiB; split it");
        ensure!(size <= limit, too_large());
        let mut bytes = Vec::with_capacity(usize::try_from(size)?);
        reader.take(limit + 1).read_to_end(&mut bytes).context("cannot read it")?;
        ensure!(bytes.len() as u64 <= limit, too_large());
        Ok(Self::decode(bytes))
    }

    pub(crate) fn decode(bytes: Vec<u8>) -> Self {
        // YAML's own rule for a file without a BOM.
        let unmarked = match bytes[..] {
            [1..=0x7f, 0, ..] => UTF_16LE,
            [0, 1..=0x7f, ..] => UTF_16BE,
            _ => UTF_8,
        };
        let (content, encoding, is_damaged) = unmarked.decode(&bytes);
        let damage = is_damaged.then(|| content.find(char::REPLACEMENT_CHARACTER)).flatten();
        let damaged_line = damage.map(|at| line_at(&content, at));
        let has_bom = Encoding::for_bom(&bytes).is_some();
        Self { content: content.into_owned(), damaged_line, encoding, has_bom }
    }

    /// `content` in this file's encoding.
    pub(crate) fn encode(&self, content: &str) -> Vec<u8> {
        let content: String =
            self.has_bom.then_some(BOM).into_iter().chain(content.chars()).collect();
        match self.encoding {
            it if it == UTF_16LE => content.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            it if it == UTF_16BE => content.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => content.into_bytes(),
        }
    }
}

pub(crate) fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}
