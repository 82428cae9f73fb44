//! Keeps one sealed QEMU for each VM that a stand-in says is running.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Instant,
};

use jiff::Timestamp;
use nodekiln_harness::{Accelerator, Aid};
use nodekiln_host::Settings;
use nodekiln_profiles::Sha256Digest;
use serde_json::Value;

use super::{
    jump::Doors,
    lan::{self, Lan},
    standin::server::{Handler, Request},
};
use crate::common::Project;

pub(crate) trait Platform: Handler {
    /// As `cloud-id` names it.
    const DATA_SOURCE: &str;

    /// The cluster file's table.
    fn provider(project: &Project, url: &str, approach: &Value) -> Value;
    /// By their ids.
    fn running(&self) -> BTreeMap<String, Guest>;
    fn volumes(&self) -> BTreeSet<String>;
    /// A list of all that a cluster has made.
    fn leftovers(&self) -> Value;
}

pub(crate) struct Guest {
    pub(crate) cpus: String,
    pub(crate) mib: String,
    pub(crate) disks: Vec<Disk>,
    pub(crate) cd: Option<Sha256Digest>,
    pub(crate) mac: String,
    /// What the router tells it.
    pub(crate) lease: Option<Lease>,
    /// More options for QEMU.
    pub(crate) options: Vec<String>,
}

pub(crate) struct Disk {
    pub(crate) volume: String,
    /// The upload that it starts from. Without one it is blank.
    pub(crate) image: Option<Sha256Digest>,
    /// With its unit.
    pub(crate) size: String,
    pub(crate) device: String,
}

pub(crate) struct Lease {
    pub(crate) address: Ipv4Addr,
    /// By their paths.
    pub(crate) pages: Vec<(String, Vec<u8>)>,
}

pub(crate) struct WithGuests<P> {
    pub(crate) platform: P,
    pub(crate) hypervisor: Hypervisor,
}

impl<P: Platform> Handler for WithGuests<P> {
    fn writes(request: &Request) -> bool {
        P::writes(request)
    }

    fn answer(&mut self, request: &Request) -> (u16, Value) {
        let answer = self.platform.answer(request);
        if request.header("content-type").starts_with("multipart/") {
            self.hypervisor.keep(&request.bytes);
        }
        self.hypervisor.follow(self.platform.running(), self.platform.volumes());
        answer
    }
}

pub(crate) struct Hypervisor {
    folder: PathBuf,
    accelerator: Accelerator,
    lan: Lan,
    doors: Doors,
    began: (Timestamp, Instant),
    guests: BTreeMap<String, Child>,
    volumes: BTreeSet<String>,
    images: usize,
}

impl Hypervisor {
    pub(crate) fn new(folder: PathBuf) -> Self {
        fs::create_dir(&folder).unwrap();
        let accelerator = Accelerator::choose(&Settings::new(std::env::vars())).unwrap().0;
        Self {
            lan: Lan::new(&folder),
            folder,
            accelerator,
            doors: Doors::default(),
            began: (Timestamp::now(), Instant::now()),
            guests: BTreeMap::new(),
            volumes: BTreeSet::new(),
            images: 0,
        }
    }

    pub(crate) fn doors(&self) -> Doors {
        self.doors.clone()
    }

    pub(crate) fn clock_factor(&self) -> u32 {
        match self.accelerator {
            Accelerator::Kvm => 1,
            Accelerator::Tcg { clock_factor, .. } => clock_factor,
        }
    }

    /// What emulation needs, for the profile to carry.
    pub(crate) fn kernel_arguments(&self) -> Vec<String> {
        let aids = [Aid::SlowedClock, Aid::NoHardening, Aid::NoAudit, Aid::NoAppArmor];
        let lines = aids.iter().filter(|_| self.accelerator != Accelerator::Kvm);
        let lines = Vec::from_iter(lines.filter_map(|it| it.kernel_arguments(self.accelerator)));
        lines.iter().flat_map(|it| it.split(' ')).map(str::to_owned).collect()
    }

    pub(crate) fn uploaded_images(&self) -> usize {
        self.images
    }

    pub(crate) fn consoles(&self) -> String {
        let tail = |id: &String| {
            let text = nodekiln_host::files::read_log(&self.folder.join(id).join("console"));
            format!("VM {id}:\n{}\n", nodekiln_host::files::tail(&text, 60))
        };
        self.guests.keys().map(tail).collect()
    }

    fn keep(&mut self, upload: &[u8]) {
        self.images += usize::from(upload.starts_with(b"QFI"));
        fs::write(self.folder.join(Sha256Digest::of(upload).to_string()), upload).unwrap();
    }

    fn follow(&mut self, running: BTreeMap<String, Guest>, volumes: BTreeSet<String>) {
        for (id, mut qemu) in self.guests.extract_if(.., |id, _| !running.contains_key(id)) {
            qemu.kill().and_then(|()| qemu.wait()).unwrap();
            self.lan.unplug(&id);
            self.doors.lock().unwrap().remove(&id);
        }
        for gone in self.volumes.extract_if(.., |it| !volumes.contains(it)) {
            fs::remove_file(self.folder.join(gone.replace(':', "-"))).unwrap();
        }
        for (id, guest) in running {
            if !self.guests.contains_key(&id) {
                let qemu = self.boot(&id, guest);
                self.guests.insert(id, qemu);
            }
        }
    }

    /// SeaBIOS on an i440FX board, as both platforms have by default.
    fn boot(&mut self, id: &str, guest: Guest) -> Child {
        let own = self.folder.join(id);
        fs::create_dir_all(&own).unwrap();
        let accel = match self.accelerator {
            Accelerator::Kvm => "kvm -cpu host",
            Accelerator::Tcg { .. } => "tcg,thread=multi,tb-size=1024 -cpu Westmere",
        };
        // Slowed guests fall behind this machine, and must agree with each other.
        let clock = self.began.0 + self.began.1.elapsed() / self.clock_factor();
        let mut line = format!(
            "--pdeathsig KILL qemu-system-x86_64 -nodefaults -no-user-config -display none -machine pc -accel {accel} \
             -smp {} -m {} -rtc base={} -serial file:{id}/console",
            guest.cpus,
            guest.mib,
            clock.strftime("%Y-%m-%dT%H:%M:%S"),
        );
        line.extend(guest.options.iter().map(|it| format!(" {it}")));
        for (at, Disk { volume, image, size, device }) in guest.disks.into_iter().enumerate() {
            let (file, format) =
                (volume.replace(':', "-"), if image.is_some() { "qcow2" } else { "raw" });
            if self.volumes.insert(volume) {
                let base = image.map(|it| format!("-F qcow2 -b {it} ")).unwrap_or_default();
                let line = format!("create -q -f {format} {base}{file} {size}");
                assert!(command("qemu-img", &line, &self.folder).status().unwrap().success());
            }
            line += &format!(
                " -drive if=none,id=disk{at},cache=unsafe,format={format},file={file} -device {device},drive=disk{at}"
            );
        }
        line.extend(guest.cd.map(|it| {
            format!(" -drive if=none,id=cd,format=raw,readonly=on,file={it} -device ide-cd,bus=ide.1,drive=cd")
        }));

        let mut forwards = String::new();
        for address in lan::node_addresses() {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            forwards += &format!(",hostfwd=tcp:127.0.0.1:{port}-{address}:22");
            self.doors.lock().unwrap().entry(id.into()).or_default().insert(address, port);
        }
        if let Some(Lease { pages, .. }) = &guest.lease {
            for (path, bytes) in pages {
                fs::write(own.join(path.replace('/', "_")), bytes).unwrap();
            }
            fs::write(own.join("serve"), include_str!("serve.sh")).unwrap();
            forwards += &format!(",guestfwd=tcp:{}:80-cmd:sh\0{id}/serve", lan::ROUTER);
        }
        line += &self.lan.plug(id, &guest.mac, guest.lease.map(|it| it.address), &forwards);
        command("setpriv", &line, &self.folder).stdin(Stdio::null()).spawn().unwrap()
    }
}

/// In `line`, a NUL stands for a space within a word.
fn command(program: &str, line: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(line.split(' ').map(|it| it.replace('\0', " "))).current_dir(folder);
    command
}
