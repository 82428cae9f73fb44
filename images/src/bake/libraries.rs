//! Finds what a dynamically linked program needs from a root file system.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::CStr,
    io::Read,
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use elf::{ElfStream, abi, endian::AnyEndian};
use fs_err as fs;

/// Where Debian keeps libraries, and where its loader looks without a cache.
const LIBRARY_FOLDER: &str = "/usr/lib/x86_64-linux-gnu";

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
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(&file)?;
    let mut needs = Vec::new();
    if let Some(loader) = elf.segments().iter().find(|segment| segment.p_type == abi::PT_INTERP) {
        let mut name = vec![0; usize::try_from(loader.p_filesz.min(4096))?];
        file.read_exact_at(&mut name, loader.p_offset)?;
        needs.push(CStr::from_bytes_until_nul(&name)?.to_str()?.to_owned());
    }
    let Some(dynamic) = elf.dynamic()? else { return Ok(needs) };
    let offsets: Vec<_> =
        dynamic.iter().filter(|it| it.d_tag == abi::DT_NEEDED).map(|it| it.d_val()).collect();
    if !offsets.is_empty() {
        let section = *elf.section_header_by_name(".dynstr")?.context("it has no .dynstr")?;
        let names = elf.section_data_as_strtab(&section)?;
        for offset in offsets {
            needs.push(format!("{LIBRARY_FOLDER}/{}", names.get(usize::try_from(offset)?)?));
        }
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
