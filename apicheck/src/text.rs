//! Text files in the encodings that editors and shells write.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};

/// Above the `kubectl get -A -o yaml` of a cluster at Kubernetes' own limit of 150,000 pods.
const MAX_FILE_GIB: u64 = 2;

const BOM: char = '\u{feff}';

/// A file's content, and how to write it back the way it was.
#[derive(Debug)]
pub(crate) struct Text {
    pub(crate) content: String,
    /// The first line with bytes that are not valid in the encoding, which read as U+FFFD.
    pub(crate) damaged_line: Option<usize>,
    encoding: Encoding,
    has_bom: bool,
}

#[derive(Debug, Clone, Copy)]
enum Encoding {
    Utf8,
    Utf16Le,
    Utf16Be,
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
        // YAML and JSON start with an ASCII character, so a zero byte gives UTF-16 away.
        let encoding = match bytes[..] {
            [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => Encoding::Utf16Le,
            [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => Encoding::Utf16Be,
            _ => Encoding::Utf8,
        };
        let decoded = match encoding {
            Encoding::Utf8 => String::from_utf8(bytes)
                .map_err(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
            Encoding::Utf16Le => decode_utf16(&bytes, u16::from_le_bytes),
            Encoding::Utf16Be => decode_utf16(&bytes, u16::from_be_bytes),
        };
        let damaged_line = decoded.as_ref().err().map(|lossy| {
            1 + lossy.lines().take_while(|it| !it.contains(char::REPLACEMENT_CHARACTER)).count()
        });
        let (Ok(mut content) | Err(mut content)) = decoded;
        let has_bom = content.starts_with(BOM);
        if has_bom {
            content.remove(0);
        }
        Self { content, damaged_line, encoding, has_bom }
    }

    /// `content` in this file's encoding.
    pub(crate) fn encode(&self, content: &str) -> Vec<u8> {
        let content: String =
            self.has_bom.then_some(BOM).into_iter().chain(content.chars()).collect();
        match self.encoding {
            Encoding::Utf8 => content.into_bytes(),
            Encoding::Utf16Le => content.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            Encoding::Utf16Be => content.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        }
    }
}

/// The text, or as the error a lossy reading of it.
fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    let text = String::from_utf16(&units).ok().filter(|_| odd_byte.is_empty());
    text.ok_or_else(|| String::from_utf16_lossy(&units))
}

pub(crate) fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}
