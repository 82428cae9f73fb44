//! The few programs that come from the host. None of them writes an image's bytes.

use std::{env, ffi::OsStr, path::PathBuf, process::Command};

use anyhow::{Context, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HostNeed {
    /// A name on the PATH, or an absolute path.
    pub program: &'static str,
    /// The package that has it for apt, and for dnf.
    packages: [&'static str; 2],
    pub purpose: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PackageManager {
    Apt,
    Dnf,
}

pub const ISO_WRITER: HostNeed = HostNeed::new("xorrisofs", ["xorriso"; 2], "writes seed CDs");
/// Its options for a CD that is labelled as Proxmox labels its own. The file and a folder follow.
pub const SEED_CD: [&str; 7] = ["-quiet", "-iso-level", "3", "-R", "-V", "cidata", "-o"];

pub const HELM: HostNeed = HostNeed::new("helm", ["helm"; 2], "renders and installs charts");
pub const APT_GET: HostNeed = HostNeed::new("apt-get", ["apt"; 2], "resolves packages");
pub const APT_CACHE: HostNeed = HostNeed::new("apt-cache", ["apt"; 2], "describes packages");
pub const APT_CONFIG: HostNeed = HostNeed::new("apt-config", ["apt"; 2], "reads apt's settings");
pub const UNSHARE: HostNeed = HostNeed::new("unshare", ["util-linux"; 2], "makes the sandbox");
pub const SETPRIV: HostNeed =
    HostNeed::new("setpriv", ["util-linux"; 2], "ends the sandbox with its parent");
pub const MOUNT: HostNeed = HostNeed::new("mount", ["mount", "util-linux"], "lays out the sandbox");
pub const NEWUIDMAP: HostNeed =
    HostNeed::new("newuidmap", ["uidmap", "shadow-utils"], "gives the sandbox its user ids");
pub const NEWGIDMAP: HostNeed =
    HostNeed::new("newgidmap", ["uidmap", "shadow-utils"], "gives the sandbox its group ids");

impl PackageManager {
    /// By the host's release, since either kind of host may have the other's tool too.
    pub fn of_host() -> Option<Self> {
        Self::of(&std::fs::read_to_string("/etc/os-release").ok()?)
    }

    fn of(os_release: &str) -> Option<Self> {
        let ids = os_release
            .lines()
            .filter_map(|line| line.strip_prefix("ID=").or(line.strip_prefix("ID_LIKE=")));
        ids.flat_map(|ids| ids.split(['"', '\'', ' '])).find_map(|id| match id {
            "debian" | "ubuntu" => Some(Self::Apt),
            "fedora" | "rhel" => Some(Self::Dnf),
            _ => None,
        })
    }
}

impl HostNeed {
    pub const fn new(
        program: &'static str,
        packages: [&'static str; 2],
        purpose: &'static str,
    ) -> Self {
        Self { program, packages, purpose }
    }

    pub fn package(self, manager: PackageManager) -> &'static str {
        self.packages[manager as usize]
    }

    pub fn is_installed(self) -> bool {
        self.find().is_some()
    }

    pub fn locate(self) -> Result<PathBuf> {
        self.find().with_context(|| {
            let hint = match PackageManager::of_host() {
                Some(apt @ PackageManager::Apt) => {
                    format!("sudo apt-get install {}", self.package(apt))
                }
                Some(dnf @ PackageManager::Dnf) => {
                    format!("sudo dnf install {}", self.package(dnf))
                }
                None => "install it with this host's package manager".to_owned(),
            };
            format!("`{}`, which {}, is not installed\nhint: {hint}", self.program, self.purpose)
        })
    }

    fn find(self) -> Option<PathBuf> {
        let search = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&search)
            .map(|folder| folder.join(self.program))
            .find(|path| path.is_file())
    }

    pub fn command(self) -> Result<Command> {
        Ok(in_english(Command::new(self.locate()?)))
    }

    /// For a program that may wait on the network, and must not outlive this one.
    pub fn tied_command(self) -> Result<Command> {
        Ok(in_english(tied(self.locate()?)))
    }
}

const TIE: [&str; 3] = ["--pdeathsig", "TERM", "--"];

/// A command that is ended when the thread that starts it ends, on a host that can do that.
pub fn tied(program: impl AsRef<OsStr>) -> Command {
    let Ok(setpriv) = SETPRIV.locate() else { return Command::new(program) };
    let mut command = Command::new(setpriv);
    command.args(TIE).arg(program);
    command
}

/// The program that `command` runs, whether or not it is [`tied`].
pub(crate) fn program_of(command: &Command) -> &OsStr {
    let mut words = command.get_args();
    let is_tied = words.by_ref().take(TIE.len()).eq(TIE);
    words.next().filter(|_| is_tied).unwrap_or(command.get_program())
}

fn in_english(mut command: Command) -> Command {
    command.env("LC_ALL", "C");
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tied_program_ends_with_whoever_started_it() {
        use std::{io::Read, os::unix::process::ExitStatusExt, process::Stdio};

        let start = || {
            let mut sh = tied("sh");
            let mut child =
                sh.args(["-c", "echo; exec sleep 600"]).stdout(Stdio::piped()).spawn()?;
            child.stdout.take().unwrap().read_exact(&mut [0]).map(|()| child)
        };
        let mut child = std::thread::spawn(start).join().unwrap().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(15));
    }

    #[test]
    fn a_host_is_known_by_its_own_id_or_one_that_it_is_like() {
        let found = [
            "ID=fedora",
            "ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"",
            "ID=pop\nID_LIKE='ubuntu debian'",
            "VERSION_ID=debian\nID=nixos",
        ];
        let (apt, dnf) = (Some(PackageManager::Apt), Some(PackageManager::Dnf));
        assert_eq!(found.map(PackageManager::of), [dnf, dnf, apt, None]);
    }
}
