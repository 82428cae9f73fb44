//! Fixtures: a loopback mirror, scratch stores, and packages.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    thread,
    time::Instant,
};

use nodekiln_profiles::{
    Sha256Digest,
    lock::{Package, PackageVersion, Repository},
};
use tempfile::TempDir;

use crate::{Progress, Store, http::Clock, mirrors::Mirrors, url::Url};

pub(crate) struct Quiet;

impl Progress for Quiet {
    fn note(&self, _: &str) {}
    fn activity(&self, _: &str) {}
}

/// Stands still, and skips to the end of any sleep.
pub(crate) struct SkippingClock(Mutex<Instant>);

impl SkippingClock {
    /// Takes over from `clock`, for as long as the tests run.
    pub(crate) fn after(clock: &dyn Clock) -> &'static Self {
        Box::leak(Box::new(Self(Mutex::new(clock.now()))))
    }
}

impl Clock for SkippingClock {
    fn now(&self) -> Instant {
        *self.0.lock().unwrap()
    }

    fn sleep_until(&self, time: Instant) {
        let mut now = self.0.lock().unwrap();
        *now = time.max(*now);
    }
}

#[derive(Clone)]
pub(crate) enum Reply {
    Body(Vec<u8>),
    /// Promises the whole body, and hangs up half way.
    Cut(Vec<u8>),
    Status(u16),
    /// Status 429, with these seconds in `Retry-After`.
    Limited(u32),
    /// Closes the connection without a word, as a firewall may.
    HangUp,
}

/// Answers each path with its replies in turn, repeating the last, and other paths with 404.
pub(crate) struct Mirror {
    pub(crate) url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mirror {
    pub(crate) fn serve<const N: usize>(paths: [(&str, Vec<Reply>); N]) -> Self {
        let mut paths = BTreeMap::from(paths.map(|(path, replies)| (format!("/{path}"), replies)));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&requests);
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else {
                    continue;
                };
                log.lock().unwrap().push(path.to_owned());
                let reply = match paths.get_mut(path) {
                    Some(replies) if replies.len() > 1 => replies.remove(0),
                    Some(replies) => replies[0].clone(),
                    None => Reply::Status(404),
                };
                let (status, length, body) = match &reply {
                    Reply::Body(body) => (200, body.len(), &body[..]),
                    Reply::Cut(body) => (200, body.len(), &body[..body.len() / 2]),
                    Reply::Status(status) => (*status, 0, &[][..]),
                    Reply::Limited(_) => (429, 0, &[][..]),
                    Reply::HangUp => continue,
                };
                let wait = match reply {
                    Reply::Limited(seconds) => format!("Retry-After: {seconds}\r\n"),
                    _ => String::new(),
                };
                let head = format!(
                    "HTTP/1.1 {status} Reply\r\n{wait}Content-Length: {length}\r\n\
                     Connection: close\r\n\r\n"
                );
                // The client may have left, which is its right.
                let _ = stream.write_all(&[head.as_bytes(), body].concat());
            }
        });
        Self { url, requests }
    }

    /// Every repository is served here, so no test can fall back to a default address.
    pub(crate) fn mirrors(&self) -> Mirrors {
        BTreeMap::from(Repository::STOCK.map(|repository| (repository, Url::new(&self.url)))).into()
    }

    pub(crate) fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

pub(crate) fn store() -> (TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    (folder, store)
}

/// What the store holds that is, or might pass for, a download or a stage.
pub(crate) fn store_contents(folder: &TempDir) -> Vec<String> {
    let list = |part: &'static str| {
        let entries = std::fs::read_dir(folder.path().join("v1").join(part)).unwrap();
        entries.map(move |entry| format!("{part}/{}", entry.unwrap().file_name().display()))
    };
    ["files", "stages", "work"].into_iter().flat_map(list).collect()
}

/// The pin of `bytes`, named after `path`.
pub(crate) fn package(path: &str, bytes: &[u8]) -> Package {
    Package {
        name: path.to_owned(),
        version: PackageVersion("1.0".into()),
        repository: Repository::Debian,
        path: path.parse().unwrap(),
        size: bytes.len() as u64,
        sha256: Sha256Digest::of(bytes),
        bootstrap: false,
    }
}

/// A tar archive in which each file holds its own path.
pub(crate) fn tar_of<'a>(paths: impl IntoIterator<Item = &'a str>) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for path in paths {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(path.len() as u64);
        tar.append_data(&mut header, path.trim_start_matches('/'), path.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

pub(crate) fn deb_of(data: &[u8], build_time: u64) -> Vec<u8> {
    let data = liblzma::encode_all(data, 0).unwrap();
    let mut deb = ar::Builder::new(Vec::new());
    for (name, bytes) in [("debian-binary", &b"2.0\n"[..]), ("data.tar.xz", &data)] {
        let mut header = ar::Header::new(name.into(), bytes.len() as u64);
        header.set_mtime(build_time);
        deb.append(&header, bytes).unwrap();
    }
    deb.into_inner().unwrap()
}

/// A conda package in the format that `file_name` calls for.
pub(crate) fn conda_of(file_name: &str, data: &[u8]) -> Vec<u8> {
    let Some(stem) = file_name.strip_suffix(".conda") else {
        let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
        bzip2.write_all(data).unwrap();
        return bzip2.finish().unwrap();
    };
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let stored =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    zip.start_file(format!("pkg-{stem}.tar.zst"), stored).unwrap();
    zip.write_all(&zstd::encode_all(data, 1).unwrap()).unwrap();
    zip.finish().unwrap().into_inner()
}

/// A channel's index of `files`, each named `<name>-<version>-<build number>.<format>`.
pub(crate) fn repodata_of(files: &[&str]) -> String {
    let mut index = serde_json::json!({});
    for file in files {
        let parts: Vec<_> = file.rsplitn(3, '-').collect();
        let (build, format) = parts[0].split_once('.').unwrap();
        let section = if format == "conda" { "packages.conda" } else { "packages" };
        index[section][file] = serde_json::json!({
            "name": parts[2],
            "version": parts[1],
            "build_number": build.parse::<u64>().unwrap(),
            "size": 1,
            "sha256": Sha256Digest::of(file),
        });
    }
    index.to_string()
}

/// Each member of a tar archive, by path: its mode, and its bytes or link target.
pub(crate) fn members(tar: &[u8]) -> BTreeMap<String, (u32, Vec<u8>)> {
    let mut archive = tar::Archive::new(tar);
    let member = |entry: std::io::Result<tar::Entry<_>>| {
        let mut entry = entry.unwrap();
        let header = entry.header().clone();
        assert_eq!([header.uid(), header.gid(), header.mtime()].map(Result::unwrap), [0; 3]);
        let mut bytes = entry.link_name_bytes().unwrap_or_default().into_owned();
        std::io::copy(&mut entry, &mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), (header.mode().unwrap(), bytes))
    };
    archive.entries().unwrap().map(member).collect()
}
