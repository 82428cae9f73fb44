//! Finds what a dynamically linked program needs from a root file system.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::CStr,
    io::{Read, Seek, SeekFrom},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use elf::{ElfStream, abi, dynamic::DynamicTable, endian::AnyEndian, segment::ProgramHeader};
use fs_err as fs;

/// Where Debian keeps libraries, and where its loader looks without a cache.
const LIBRARY_FOLDER: &str = "/usr/lib/x86_64-linux-gnu";

/// Enough for any path, and for a thousand libraries.
const LONGEST_READ: u64 = 16 << 10;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// The loader and libraries of `program`: the path that each is looked for at, and its file under
/// `root`. Empty for a static program, and for anything that is not ELF.
pub(crate) fn closure(program: &Path, root: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let (mut found, mut unread) = (BTreeMap::new(), vec![program.to_owned()]);
    while let Some(file) = unread.pop() {
        for path in needs(&file).with_context(|| format!("cannot read {}", file.display()))? {
            if let Entry::Vacant(slot) = found.entry(path.clone()) {
                let library = resolve(root, &path)
                    .with_context(|| format!("{} needs {path}", file.display()))?;
                unread.push(library.clone());
                slot.insert(library);
            }
        }
    }
    Ok(found)
}

/// The file that `path` names when `root` is taken as `/`, for links too.
pub(crate) fn resolve(root: &Path, path: &str) -> Result<PathBuf> {
    let (mut walked, mut rest, mut links) = (PathBuf::new(), PathBuf::from(path), 0);
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok(root.join(walked)) };
        let mut next = parts.as_path().to_owned();
        match part {
            Component::RootDir | Component::Prefix(_) => walked.clear(),
            Component::CurDir => {}
            Component::ParentDir => drop(walked.pop()),
            Component::Normal(name) => {
                let here = root.join(&walked).join(name);
                if !fs::symlink_metadata(&here)?.is_symlink() {
                    walked.push(name);
                } else if links < MAX_LINKS {
                    links += 1;
                    next = fs::read_link(&here)?.join(next);
                } else {
                    bail!("{path} leads to a loop of links in {}", root.display());
                }
            }
        }
        rest = next;
    }
}

fn needs(path: &Path) -> Result<Vec<String>> {
    let file = fs::File::open(path)?.into_file();
    let mut magic = Vec::new();
    (&file).take(4).read_to_end(&mut magic)?;
    if magic != abi::ELFMAGIC {
        return Ok(Vec::new());
    }
    // The loader goes by the segments. Sections may be damaged, as patchelf leaves some of Go's.
    let elf = ElfStream::<AnyEndian, _>::open_stream(&file)?;
    let of_type = |wanted| elf.segments().iter().filter(move |segment| segment.p_type == wanted);
    let read = |offset| {
        let mut bytes = Vec::new();
        (&file).seek(SeekFrom::Start(offset))?;
        (&file).take(LONGEST_READ).read_to_end(&mut bytes).map(|_| bytes)
    };
    let name =
        |offset| anyhow::Ok(CStr::from_bytes_until_nul(&read(offset)?)?.to_str()?.to_owned());
    let mut needs =
        of_type(abi::PT_INTERP).map(|it| name(it.p_offset)).collect::<Result<Vec<_>>>()?;
    let Some(dynamic) = of_type(abi::PT_DYNAMIC).next() else { return Ok(needs) };
    let bytes = read(dynamic.p_offset)?;
    let table = DynamicTable::new(elf.ehdr.endianness, elf.ehdr.class, &bytes);
    let values = |tag| {
        let entries = table.iter().take_while(|it| it.d_tag != abi::DT_NULL);
        entries.filter(move |it| it.d_tag == tag).map(|it| it.d_val())
    };
    let names = values(abi::DT_STRTAB).find_map(|address| {
        let holds = |it: &&ProgramHeader| (it.p_vaddr..it.p_vaddr + it.p_filesz).contains(&address);
        of_type(abi::PT_LOAD).find(holds).map(|it| address - it.p_vaddr + it.p_offset)
    });
    for offset in values(abi::DT_NEEDED) {
        let names = names.context("it has no table of names")?;
        needs.push(format!("{LIBRARY_FOLDER}/{}", name(names + offset)?));
    }
    Ok(needs)
}

#[cfg(test)]
mod tests {
    use fs_err::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_never_leave_the_root() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        fs::create_dir_all(root.join("usr/lib")).unwrap();
        fs::write(root.join("usr/lib/real"), "").unwrap();
        for (link, target) in [
            ("lib", "usr/lib"),
            ("usr/lib/abs", "/lib/real"),
            ("up", "../../lib/abs"),
            ("loop", "loop"),
        ] {
            symlink(target, root.join(link)).unwrap();
        }
        for path in ["/lib/real", "lib/abs", "/up"] {
            assert_eq!(resolve(root, path).unwrap(), root.join("usr/lib/real"));
        }
        assert!(resolve(root, "/loop").unwrap_err().to_string().contains("loop of links"));
        assert!(resolve(root, "/etc/passwd").is_err());
    }

    #[test]
    fn a_damaged_section_is_no_more_to_us_than_to_the_loader() {
        let (sound, damaged) = (Path::new("/bin/sh"), tempfile::NamedTempFile::new().unwrap());
        let mut bytes = fs::read(sound).unwrap();
        let first = usize::from_le_bytes(bytes[0x28..0x30].try_into().unwrap());
        bytes[first + 4..][..4].copy_from_slice(&abi::SHT_DYNAMIC.to_le_bytes());
        bytes[first + 0x18..][..8].copy_from_slice(&(1_u64 << 40).to_le_bytes());
        fs::write(&damaged, bytes).unwrap();
        assert_eq!(needs(damaged.path()).unwrap(), needs(sound).unwrap());
    }

    #[test]
    fn a_program_needs_its_loader_and_libraries_and_a_script_nothing() {
        let program = std::env::current_exe().unwrap();
        let needs = needs(&program).unwrap();
        assert_eq!(needs[0], "/lib64/ld-linux-x86-64.so.2");
        assert!(needs.contains(&format!("{LIBRARY_FOLDER}/libc.so.6")), "{needs:?}");

        let root = tempfile::tempdir().unwrap();
        let error = closure(&program, root.path()).unwrap_err().to_string();
        assert!(error.ends_with("needs /lib64/ld-linux-x86-64.so.2"), "{error}");

        let script = root.path().join("script");
        fs::write(&script, "#!").unwrap();
        assert_eq!(closure(&script, root.path()).unwrap(), BTreeMap::new());
    }
}
