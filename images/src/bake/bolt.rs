//! Reads and writes bbolt files, which containerd keeps its metadata in.
//!
//! A file's layout records the history of its transactions. Writing the same buckets here always
//! gives the same bytes: each bucket is one leaf node, which bbolt splits when it next changes it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

const MAGIC: u32 = 0xED0C_DAED;
const VERSION: u32 = 2;
const PAGE_SIZE: usize = 4096;
/// The size of a page's header, of an element of a node, and of a bucket's header.
const HEADER: usize = 16;
/// The part of a meta page that its checksum covers.
const META_SIZE: usize = 56;

const BRANCH: u16 = 0x01;
const LEAF: u16 = 0x02;
const META: u16 = 0x04;
const FREE_LIST: u16 = 0x10;
/// Marks a leaf's element whose value is a bucket.
const BUCKET: u32 = 0x01;

/// Stops a damaged file whose pages form a loop.
const DEEPEST: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Bucket {
    pub(crate) sequence: u64,
    pub(crate) items: BTreeMap<Vec<u8>, Item>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Item {
    Value(Vec<u8>),
    Bucket(Bucket),
}

struct Reader<'a> {
    file: &'a [u8],
    page_size: usize,
}

pub(crate) fn read(file: &[u8]) -> Result<Bucket> {
    let reader = Reader { file, page_size: number::<4>(file, HEADER + 8)? };
    let sound = |page| {
        let meta = slice(reader.page(page).ok()?, HEADER, META_SIZE + 8).ok()?;
        let is_sound =
            meta.starts_with(&MAGIC.to_le_bytes()) && meta.ends_with(&checksum(&meta[..META_SIZE]));
        is_sound.then_some((number::<8>(meta, 48).ok()?, meta))
    };
    let (_transaction, meta) =
        [0, 1].into_iter().filter_map(sound).max().context("it is not a bbolt file")?;
    reader.bucket(&meta[16..32], 0)
}

pub(crate) fn write(root: &Bucket) -> Result<Vec<u8>> {
    let (mut file, free_list) = (vec![0; 2 * PAGE_SIZE], 2_u64);
    append_page(&mut file, FREE_LIST, 0, &[])?;
    let root = append_bucket(&mut file, root)?;
    let pages = (file.len() / PAGE_SIZE) as u64;
    for (transaction, page) in (0..2_u64).zip(file.chunks_mut(PAGE_SIZE)) {
        let start = [MAGIC, VERSION, PAGE_SIZE as u32, 0].map(u32::to_le_bytes).concat();
        let meta =
            [start, root.clone(), [free_list, pages, transaction].map(u64::to_le_bytes).concat()]
                .concat();
        let bytes = [&page_header(transaction, META, 0, 0)[..], &meta, &checksum(&meta)].concat();
        page[..bytes.len()].copy_from_slice(&bytes);
    }
    Ok(file)
}

impl Reader<'_> {
    /// From the page's start to the end of the file.
    fn page(&self, id: usize) -> Result<&[u8]> {
        self.file.get(id.saturating_mul(self.page_size)..).context("a page lies outside the file")
    }

    /// A small bucket has no page of its own: its node follows its header.
    fn bucket(&self, header: &[u8], depth: usize) -> Result<Bucket> {
        let mut bucket = Bucket { sequence: number::<8>(header, 8)? as u64, ..Bucket::default() };
        let node = match number::<8>(header, 0)? {
            0 => &header[HEADER..],
            page => self.page(page)?,
        };
        self.node(node, &mut bucket, depth)?;
        Ok(bucket)
    }

    fn node(&self, page: &[u8], bucket: &mut Bucket, depth: usize) -> Result<()> {
        ensure!(depth < DEEPEST, "its pages form a loop");
        for at in (1..=number::<2>(page, 10)?).map(|index| index * HEADER) {
            match number::<2>(page, 8)? as u16 {
                BRANCH => self.node(self.page(number::<8>(page, at + 8)?)?, bucket, depth + 1)?,
                LEAF => {
                    let start = at + number::<4>(page, at + 4)?;
                    let key = slice(page, start, number::<4>(page, at + 8)?)?;
                    let value = slice(page, start + key.len(), number::<4>(page, at + 12)?)?;
                    let item = match number::<4>(page, at)? as u32 & BUCKET {
                        0 => Item::Value(value.to_vec()),
                        _ => Item::Bucket(self.bucket(value, depth + 1)?),
                    };
                    bucket.items.insert(key.to_vec(), item);
                }
                kind => bail!("a node has the unknown type {kind}"),
            }
        }
        Ok(())
    }
}

/// Returns the bucket's header.
fn append_bucket(file: &mut Vec<u8>, bucket: &Bucket) -> Result<Vec<u8>> {
    let (mut elements, mut data) = (Vec::new(), Vec::new());
    for (key, item) in &bucket.items {
        let (flags, value) = match item {
            Item::Value(value) => (0, value.clone()),
            Item::Bucket(inner) => (BUCKET, append_bucket(file, inner)?),
        };
        let distance = bucket.items.len() * HEADER - elements.len() + data.len();
        for field in [flags, distance.try_into()?, key.len().try_into()?, value.len().try_into()?] {
            elements.extend(field.to_le_bytes());
        }
        data.extend(key.iter().chain(&value));
    }
    let page = append_page(file, LEAF, bucket.items.len().try_into()?, &[elements, data].concat())?;
    Ok([page, bucket.sequence].map(u64::to_le_bytes).concat())
}

fn append_page(file: &mut Vec<u8>, kind: u16, count: u16, body: &[u8]) -> Result<u64> {
    let (id, pages) = (file.len() / PAGE_SIZE, (HEADER + body.len()).div_ceil(PAGE_SIZE));
    file.extend(page_header(id as u64, kind, count, (pages - 1).try_into()?));
    file.extend(body);
    file.resize((id + pages) * PAGE_SIZE, 0);
    Ok(id as u64)
}

fn page_header(id: u64, kind: u16, count: u16, overflow: u32) -> Vec<u8> {
    [&id.to_le_bytes()[..], &kind.to_le_bytes(), &count.to_le_bytes(), &overflow.to_le_bytes()]
        .concat()
}

/// FNV-1a, in 64 bits.
fn checksum(bytes: &[u8]) -> [u8; 8] {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step).to_le_bytes()
}

fn slice(bytes: &[u8], start: usize, length: usize) -> Result<&[u8]> {
    bytes.get(start..start.saturating_add(length)).context("it ends too early")
}

/// A little-endian number of `N` bytes.
fn number<const N: usize>(bytes: &[u8], start: usize) -> Result<usize> {
    Ok(slice(bytes, start, N)?.iter().rev().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample() -> Bucket {
        let bucket = |sequence, items: Vec<(&str, Item)>| Bucket {
            sequence,
            items: items.into_iter().map(|(key, item)| (key.into(), item)).collect(),
        };
        let inner = vec![
            ("empty", Item::Bucket(Bucket::default())),
            ("long", Item::Value(vec![7; 3 * PAGE_SIZE])),
            ("short", Item::Value(vec![])),
        ];
        bucket(0, vec![("v1", Item::Bucket(bucket(9, inner)))])
    }

    fn any_bucket() -> impl Strategy<Value = Bucket> {
        let bytes = |length| prop::collection::vec(any::<u8>(), length);
        let bucket = move |item: BoxedStrategy<Item>| {
            (any::<u64>(), prop::collection::btree_map(bytes(1..9), item, 0..6))
                .prop_map(|(sequence, items)| Bucket { sequence, items })
        };
        let value =
            (0..2 * PAGE_SIZE, any::<u8>()).prop_map(|(size, byte)| Item::Value(vec![byte; size]));
        bucket(
            value
                .prop_recursive(3, 24, 6, move |inner| bucket(inner).prop_map(Item::Bucket))
                .boxed(),
        )
    }

    proptest! {
        #[test]
        fn what_is_written_reads_back(root in any_bucket()) {
            prop_assert_eq!(read(&write(&root).unwrap()).unwrap(), root);
        }
    }

    #[test]
    fn a_cut_file_is_an_error() {
        let file = write(&sample()).unwrap();
        for length in (0..file.len() - PAGE_SIZE).step_by(509) {
            assert!(read(&file[..length]).is_err(), "{length}");
        }
    }
}
