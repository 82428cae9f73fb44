//! The store as its users see it: downloads, `--offline`, `export`, `import` and `gc`.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nodekiln_profiles::{
    Builtin, Sha256Digest,
    lock::{Lock, Package},
    read::Text,
};
use serde_json::{Value, json};

use crate::common::{Project, server::serve};

const BASE: &str = "debian13-kubeadm-1.32";
const EXPORT: &str = "export edge.toml --out edge.tar";
const PACKAGES: [&str; 3] = ["conda", "os", "tools"];
const SIZE: usize = 6000;

/// A profile whose lock pins three made-up packages, and a mirror of them.
struct Site {
    project: Project,
    url: String,
    mirror: Arc<Mutex<Mirror>>,
}

#[derive(Default)]
struct Mirror {
    /// Each request's path and the offset that it asked for.
    requests: Vec<String>,
    /// Whether to send half of `os`, and then nothing until the client leaves.
    stalls: bool,
    /// Whether to refuse the next request, and ask for a second's wait.
    limits: bool,
}

fn bytes(name: &str) -> Vec<u8> {
    name.bytes().cycle().take(SIZE).collect()
}

/// Is a proxy too, of which every tunnel leads back here.
fn answer(mut stream: &TcpStream, mirror: &Mutex<Mirror>) -> Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let request = head.first().context("no request")?;
    if request.starts_with("CONNECT") {
        stream.write_all(b"HTTP/1.1 200 -\r\n\r\n")?;
        return answer(stream, mirror);
    }
    let name = request.split([' ', '/']).nth(2).context("no path")?;
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
    let start: usize = range.unwrap_or("0").parse()?;
    let stalls = {
        let mut mirror = mirror.lock().ok().context("poisoned")?;
        mirror.requests.push(format!("{name} {start}"));
        if std::mem::take(&mut mirror.limits) {
            let refusal = "429 -\r\nretry-after: 1\r\nconnection: close\r\ncontent-length: 0";
            return Ok(write!(stream, "HTTP/1.1 {refusal}\r\n\r\n")?);
        }
        mirror.stalls && name == "os"
    };
    write!(
        stream,
        "HTTP/1.1 {} -\r\nconnection: close\r\ncontent-length: {}\r\n\
         content-range: bytes {start}-{}/{SIZE}\r\n\r\n",
        if start > 0 { 206 } else { 200 },
        SIZE - start,
        SIZE - 1,
    )?;
    stream.write_all(&bytes(name)[start..if stalls { SIZE / 2 } else { SIZE }])?;
    io::copy(&mut stream, &mut io::sink())?;
    Ok(())
}

impl Site {
    fn new() -> Result<Self> {
        let text = Builtin::named(BASE).and_then(|it| it.lock).context("no built-in lock")?;
        let mut lock = Lock::parse(&Text::new(BASE, text))?;
        for pins in lock.arch.values_mut() {
            let sets = [&mut pins.conda, &mut pins.os, &mut pins.tools];
            for (set, name) in sets.into_iter().zip(PACKAGES) {
                let (path, sha256) = (name.parse()?, Sha256Digest::of(bytes(name)));
                let model = set.packages.swap_remove(0);
                set.packages = vec![Package { path, sha256, size: SIZE as u64, ..model }];
            }
        }
        let profile = format!("extends = '{BASE}'");
        let project = Project::new(&[("edge.toml", &profile), ("edge.lock", &lock.to_toml()?)]);
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let url = format!("http://{}", listener.local_addr()?);
        let mirror = Arc::new(Mutex::new(Mirror::default()));
        let shared = Arc::clone(&mirror);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mirror = Arc::clone(&shared);
                thread::spawn(move || answer(&stream, &mirror));
            }
        });
        Ok(Self { project, url, mirror })
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.project.command(line);
        for mirror in ["DEBIAN", "DEBIAN_SECURITY", "CONDA_FORGE"] {
            command.env(format!("NODEKILN_{mirror}_MIRROR"), &self.url);
        }
        command
    }

    /// What a command that must succeed prints.
    fn run(&self, line: &str) -> Result<String> {
        let transcript = self.project.transcript(&mut self.command(line));
        Ok(transcript.strip_prefix("exit 0\n").context(transcript.clone())?.to_owned())
    }

    fn mirror(&self) -> std::sync::MutexGuard<'_, Mirror> {
        self.mirror.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// The requests since the last call, sorted.
    fn requests(&self) -> Vec<String> {
        let mut requests = std::mem::take(&mut self.mirror().requests);
        requests.sort();
        requests
    }

    fn stored(&self, folder: &str, name: &str) -> PathBuf {
        self.project.path(format!("home/store/v1/{folder}/{}", Sha256Digest::of(bytes(name))))
    }

    /// How many downloads the store holds. Each must have its digest.
    fn files(&self) -> Result<usize> {
        let files = fs::read_dir(self.project.path("home/store/v1/files"))?;
        let check = |file: io::Result<fs::DirEntry>| {
            let path = file?.path();
            ensure!(path.ends_with(Sha256Digest::of(fs::read(&path)?).to_string()));
            Ok(1)
        };
        files.map(check).sum()
    }

    fn empty_store(&self) -> Result<()> {
        Ok(fs::remove_dir_all(self.project.path("home"))?)
    }
}

#[test]
fn an_export_serves_an_empty_store_offline() -> Result<()> {
    let site = Site::new()?;
    site.run(EXPORT)?;
    site.empty_store()?;
    site.requests();
    let offline = "export edge.toml --out again.tar --offline";
    let error = format!("{:#}", site.run(offline).unwrap_err());
    assert!(error.contains("offline, and the store lacks") && error.contains("2 more"), "{error}");
    assert!(!site.project.path("again.tar").exists());

    assert!(site.run("import edge.tar")?.starts_with("imported edge: 3 files, 3 new"));
    assert_eq!(
        site.project.read("home/store/v1/imports/edge.lock"),
        site.project.read("edge.lock")
    );
    site.run("gc --forget edge.toml")?;
    site.run(offline)?;
    assert!(fs::read(site.project.path("again.tar"))? == fs::read(site.project.path("edge.tar"))?);
    assert_eq!(site.requests(), [""; 0]);
    Ok(())
}

#[test]
fn offline_no_lock_is_made() -> Result<()> {
    let site = Site::new()?;
    fs::remove_file(site.project.path("edge.lock"))?;
    site.project.write("edge.toml", &format!("extends = '{BASE}'\npackages = ['jq']"));
    let said = site.project.transcript(site.command(EXPORT).env("NODEKILN_OFFLINE", "1"));
    assert!(said.contains("offline, and edge.toml needs a new lock\nhint: run"), "{said}");
    assert_eq!(site.requests(), [""; 0]);
    Ok(())
}

#[test]
fn a_builtins_lock_travels_with_its_export() -> Result<()> {
    let site = Site::new()?;
    let (path, lock) = (format!("home/store/v1/locks/{BASE}.lock"), site.project.read("edge.lock"));
    site.project.write(&path, &lock);
    site.run(&format!("export {BASE} --out base.tar"))?;
    site.empty_store()?;
    assert!(site.run("import base.tar")?.contains("its lock is now"));
    assert_eq!(site.project.read(&path), lock);
    assert_eq!(site.run("import base.tar")?, format!("imported {BASE}: 3 files, 0 new\n"));
    site.run("gc")?;
    assert_eq!(site.files()?, 3);
    Ok(())
}

#[test]
fn a_faulty_archive_is_refused_and_leaves_the_store_sound() -> Result<()> {
    let site = Site::new()?;
    site.run(EXPORT)?;
    let good = fs::read(site.project.path("edge.tar"))?;
    let at = |text: &[u8]| good.windows(text.len()).position(|it| it == text).unwrap();
    let edited = |old: &str, new: &str| {
        let (mut copy, start) = (good.clone(), at(old.as_bytes()));
        copy[start..start + new.len()].copy_from_slice(new.as_bytes());
        copy
    };
    // The same bytes in another order leave the header's checksum right.
    let renamed = edited("files/", "/selif");
    for (archive, expected) in [
        (b"something else".to_vec(), "it is not a nodekiln export"),
        (good[..at(b"ososos") + 100].to_vec(), "ends after 100 of 6000 bytes"),
        (good[..at(b"profile.lock")].to_vec(), "the lock is missing"),
        (edited("ososos", "OS"), "is damaged: it has SHA-256"),
        (edited("# Written", "# w"), "profile.lock is damaged"),
        (edited("\"format\": 1", "\"format\": 2"), "hint: upgrade nodekiln"),
        (edited("\"edge\"", "\"../e\""), "\"../e\" is not a profile's name"),
        (renamed, "its member `/selif"),
    ] {
        site.empty_store()?;
        fs::write(site.project.path("bad.tar"), archive)?;
        let error = site.run("import bad.tar").unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains("\nhint: "), "{expected}: {error}");
        site.files()?;
        assert_eq!(fs::read_dir(site.project.path("home/store/v1/imports"))?.count(), 0);
    }
    Ok(())
}

#[test]
fn a_killed_download_is_spared_while_it_runs_and_resumed_after() -> Result<()> {
    let site = Site::new()?;
    site.mirror().stalls = true;
    let mut child = site.command(EXPORT).stderr(Stdio::null()).spawn()?;
    let is_stalled = || {
        fs::metadata(site.stored("partial", "os")).is_ok_and(|it| it.len() == SIZE as u64 / 2)
            && ["conda", "tools"].iter().all(|name| site.stored("files", name).exists())
    };
    while !is_stalled() {
        ensure!(child.try_wait()?.is_none(), "it ended by itself");
        thread::sleep(Duration::from_millis(10));
    }
    let collected = site.run("gc --forget edge.toml");
    child.kill()?;
    child.wait()?;
    assert!(collected?.contains("freed 0 B"));
    assert_eq!(site.files()?, 2);

    site.mirror().stalls = false;
    site.requests();
    site.run(EXPORT)?;
    assert_eq!((site.requests(), site.files()?), (vec!["os 3000".to_owned()], 3));
    Ok(())
}

#[test]
fn processes_side_by_side_download_each_file_once() -> Result<()> {
    let site = Site::new()?;
    thread::scope(|scope| {
        let runs = [EXPORT, "gc", EXPORT, "gc"].map(|line| scope.spawn(|| site.run(line)));
        runs.into_iter().try_for_each(|run| run.join().unwrap().map(drop))
    })?;
    assert_eq!(site.requests(), ["conda 0", "os 0", "tools 0"]);
    assert_eq!(site.files()?, 3);
    Ok(())
}

#[test]
fn a_damaged_download_is_fetched_again_with_a_note() -> Result<()> {
    let site = Site::new()?;
    site.run(EXPORT)?;
    site.requests();
    fs::write(site.stored("files", "os"), bytes("rot"))?;
    assert_eq!(site.run(EXPORT)?.matches("is damaged, and must be replaced").count(), 1);
    assert_eq!((site.requests(), site.files()?), (vec!["os 0".to_owned()], 3));
    Ok(())
}

#[test]
fn a_rate_limit_is_reported_and_waited_out() -> Result<()> {
    let site = Site::new()?;
    site.mirror().limits = true;
    let said = site.run(EXPORT)?;
    assert!(said.contains(" limits requests; waiting 2 s\n"), "{said}");
    assert_eq!((site.requests().len(), site.files()?), (4, 3));
    Ok(())
}

#[test]
fn what_the_hosts_mirror_has_dropped_comes_from_the_snapshots() -> Result<()> {
    let site = Site::new()?;
    let (project, emptied) = (&site.project, serve(|_| None)?);
    project.write("apt/sources.list", &format!("deb {emptied}/debian trixie-updates main\n"));
    let folders = ["Etc", "State", "Cache"]
        .map(|key| format!("Dir::{key} \"{}\";\n", project.path("apt").display()));
    project.write("apt.conf", &folders.concat());
    let export = |snapshots: &str| {
        let mut command = site.command(EXPORT);
        command.env_remove("NODEKILN_DEBIAN_MIRROR").env_remove("NODEKILN_DEBIAN_SECURITY_MIRROR");
        command.env("APT_CONFIG", project.path("apt.conf"));
        project.transcript(command.env("NODEKILN_DEBIAN_SNAPSHOTS", snapshots))
    };

    let said = export("http://127.0.0.1:9");
    let parts = ["exit 1", " no longer has ", "the snapshots failed too: ", "edge.toml --update"];
    assert!(parts.iter().all(|part| said.contains(part)), "{said}");

    let snapshots = serve(|path| match path.split('/').collect::<Vec<_>>()[..] {
        ["", "debian" | "debian-security", time, name] if time.ends_with('Z') => Some(bytes(name)),
        _ => None,
    })?;
    let said = export(&snapshots);
    assert!(said.starts_with("exit 0"), "{said}");
    assert_eq!(site.files()?, 3);
    Ok(())
}

#[test]
fn downloads_go_through_the_proxy() -> Result<()> {
    let site = Site::new()?;
    let mut command = site.project.command(EXPORT);
    for name in ["ALL_PROXY", "all_proxy", "NO_PROXY", "no_proxy"] {
        command.env_remove(name);
    }
    let said = site.project.transcript(command.env("HTTPS_PROXY", &site.url));
    assert!(said.starts_with("exit 0"), "{said}");
    assert_eq!(site.requests().len(), 3);
    Ok(())
}

#[test]
fn gc_keeps_what_profiles_and_clusters_use() -> Result<()> {
    let site = Site::new()?;
    let project = &site.project;
    site.run(EXPORT)?;
    let disks = BTreeMap::from(["new", "old", "stray"].map(|name| {
        let path = format!("home/store/v1/stages/disk-{name}/disk.qcow2");
        project.write(&path, name);
        (name, project.path(path).display().to_string())
    }));
    let state = "home/clusters/edge/state.json";
    project.write(state, &json!({"image": {"image": {"disk": disks["new"]}}}).to_string());
    let length = (disks["old"].len() as u32).to_be_bytes();
    let overlay =
        [b"QFI\xfb\0\0\0\x03", &20_u64.to_be_bytes()[..], &length, disks["old"].as_bytes()];
    fs::write(project.path("home/clusters/edge/edge-cp-1.qcow2"), overlay.concat())?;
    let left =
        || Vec::from_iter(disks.iter().filter(|it| project.path(it.1).exists()).map(|it| *it.0));

    let plan: Value = serde_json::from_str(&site.run("gc --dry-run --output json")?)?;
    assert_eq!(plan["roots"], json!(["./edge.toml"]));
    assert_eq!(plan["removed"][0]["path"], "./home/store/v1/stages/disk-stray");
    assert_eq!(left().len(), 3);
    site.run("gc")?;
    assert_eq!((left(), site.files()?), (vec!["new", "old"], 3));

    fs::remove_file(project.path("edge.toml"))?;
    project.write(state, "{");
    let error = site.run("gc").unwrap_err().to_string();
    assert!(error.contains("hint: end it with `nodekiln destroy edge`"), "{error}");
    assert_eq!(site.files()?, 3);
    fs::remove_dir_all(project.path("home/clusters"))?;
    site.run("gc")?;
    assert_eq!((left().len(), site.files()?), (0, 0));
    Ok(())
}
