//! Runs a stage's script with the tools tree as its root, and nothing else of the host.
//!
//! The script is root in a user namespace, has no network, and dies with this process. It reads
//! `/in`, writes `/out`, and assembles trees in `/work`. That is a tmpfs, so no file with a
//! foreign owner ever reaches the host's disk, and a killed bake leaves none to clean up.

use std::{
    env,
    ffi::OsString,
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Child, Stdio},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fs_err as fs;
use nodekiln_host::{
    command,
    id_maps::{IDS, IdMaps},
    programs::{HostNeed, MOUNT, NEWUIDMAP, SETPRIV, UNSHARE},
};
use nodekiln_store::Work;

/// Folders that the tools tree must have.
pub(crate) const MOUNT_POINTS: [&str; 6] = ["dev", "in", "out", "proc", "tmp", "work"];

/// Runs on the host's programs, and ends by entering the tools tree.
pub(crate) const ENTER: &str = include_str!("sandbox/enter.sh");

/// Shell functions that every script may use.
pub(crate) const PRELUDE: &str = include_str!("sandbox/prelude.sh");

/// Says that the user namespace exists, waits for its ids to be mapped, and goes on as its root.
const AWAIT_IDS: &str = r#"echo && read -r _ && exec "$@""#;

/// As in the prelude.
const CAUSE: &str = "==== the cause ====\n";

/// What the host's shell runs, beside `mount`, until it enters the tools tree.
const CORE_PROGRAMS: [&str; 3] = ["chown", "ln", "mkdir"];

const NAMESPACES: [&str; 7] =
    ["--mount", "--pid", "--net", "--uts", "--ipc", "--fork", "--kill-child"];

#[derive(Clone)]
pub(crate) struct Sandbox {
    tools: PathBuf,
    inputs: PathBuf,
    out: PathBuf,
    variables: Vec<String>,
    secret: Vec<u8>,
}

/// What this user needs on the host to bake. Making a lock also takes apt.
pub fn host_needs() -> Vec<HostNeed> {
    let mut needs = vec![UNSHARE, SETPRIV, MOUNT];
    if !rustix::process::geteuid().is_root() {
        needs.push(NEWUIDMAP);
    }
    needs
}

/// Fails, with the fix, on a host where this user cannot bake.
pub fn check_sandbox() -> Result<()> {
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "images can be baked only on x86-64 Linux"
    );
    for need in [MOUNT, SETPRIV, UNSHARE] {
        need.locate()?;
    }
    let log = tempfile::NamedTempFile::new()?;
    let probe = "echo; mount -t proc proc /proc; mount -t tmpfs tmpfs /tmp; chown 65534:65534 /tmp";
    run_isolated(id_maps()?, probe, &[], &[], log.path()).map_err(|error| {
        let said = command::tail(&fs::read(log.path()).unwrap_or_default());
        anyhow!("cannot make a sandbox: {error:#}\n{said}\nhint: {}", remedy(read_sysctl))
    })
}

impl Sandbox {
    pub(crate) fn new(tools: &Path, work: &Work) -> Result<Self> {
        let inputs = work.path().join("in");
        fs::create_dir(&inputs)?;
        Ok(Self {
            tools: tools.to_owned(),
            inputs,
            out: work.out(),
            variables: Vec::new(),
            secret: Vec::new(),
        })
    }

    /// The place on the host of `/in/<name>`, for the caller to write.
    pub(crate) fn input(&self, name: &str) -> Result<PathBuf> {
        let path = self.inputs.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&self.inputs))?;
        Ok(path)
    }

    /// Shows a file of the store as `/in/<name>`.
    pub(crate) fn link(&self, name: &str, file: &Path) -> Result<()> {
        Ok(fs::hard_link(file, self.input(name)?)?)
    }

    /// The bytes that the files under `/in` take.
    pub(crate) fn input_size(&self) -> Result<u64> {
        let files = walkdir::WalkDir::new(&self.inputs).into_iter();
        files.map(|file| Ok(file?.metadata()?.len())).sum()
    }

    pub(crate) fn set(&mut self, variable: &str, value: impl std::fmt::Display) {
        self.variables.push(format!("{variable}={value}"));
    }

    /// For the script's `read_secret`. It goes through a pipe.
    pub(crate) fn give_secret(&mut self, secret: Vec<u8>) {
        self.secret = secret;
    }

    pub(crate) fn run(self, script: &str, log: &Path) -> Result<()> {
        fs::write(self.input("script")?, script)?;
        let mut arguments = vec![self.tools, self.inputs, self.out];
        arguments.extend(self.variables.into_iter().map(PathBuf::from));
        run_isolated(id_maps()?, ENTER, &arguments, &self.secret, log).map_err(|error| {
            let said = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
            let said = command::tail(said.rsplit(CAUSE).next().unwrap_or_default().as_bytes());
            let hint = match said.contains("No space left on device") {
                true => "a bake needs room in the store, and half of the memory for its root; ",
                false => "",
            };
            anyhow!("{error:#}:\n{said}\nhint: {hint}the whole log is {}", log.display())
        })
    }
}

/// The sandbox's root is the user who bakes, so that the stage's output belongs to that user.
fn id_maps() -> Result<IdMaps> {
    if rustix::process::geteuid().is_root() {
        return Ok(IdMaps::starting_at(0));
    }
    Ok(IdMaps::subordinate(IDS - 1)?.with_own_id_as_root())
}

/// Runs `script` with the host's shell in new namespaces. It must start by printing a line.
fn run_isolated(
    maps: IdMaps,
    script: &str,
    arguments: &[PathBuf],
    secret: &[u8],
    log: &Path,
) -> Result<()> {
    let mut child = (UNSHARE.command()?.env_clear().env("PATH", search_path()?).current_dir("/"))
        .args(["--user", "/bin/sh", "-c", AWAIT_IDS, "sh"])
        // Gaining capabilities clears the parent-death signal, so it is set only after that. It
        // follows this thread, which waits below.
        .arg(SETPRIV.locate()?)
        .args(["--pdeathsig", "KILL"])
        .arg(UNSHARE.locate()?)
        .args(NAMESPACES)
        .args(["/bin/sh", "-euc", script, "sh"])
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(fs::File::create(log)?.into_file())
        .spawn()
        .context("cannot run unshare")?;
    let started = start(&mut child, &maps, secret);
    let status = child.wait()?;
    started?;
    ensure!(status.success(), "the sandbox ended with {status}");
    Ok(())
}

/// The usual folders come last: on NixOS they are next to empty, and each package has its own.
fn search_path() -> Result<OsString> {
    let core = CORE_PROGRAMS.map(|it| HostNeed::new(it, ["coreutils"; 2], MOUNT.purpose).locate());
    let programs = [MOUNT.locate()?].into_iter().chain(core.into_iter().flatten());
    let usual = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from);
    Ok(env::join_paths(programs.filter_map(|it| Some(it.parent()?.to_owned())).chain(usual))?)
}

/// The child exits if this returns early, since its pipes close. Its second line proves that we
/// were still alive once its parent-death signal was set.
fn start(child: &mut Child, maps: &IdMaps, secret: &[u8]) -> Result<()> {
    let (Some(mut stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
        bail!("the sandbox has no pipes");
    };
    let mut lines = BufReader::new(stdout).lines();
    lines.next().context("the host refused a user namespace")??;
    maps.apply(child.id())?;
    stdin.write_all(b"\n")?;
    lines.next().context("the host refused the sandbox's namespaces")??;
    Ok(stdin.write_all(secret)?)
}

fn read_sysctl(name: &str) -> Option<String> {
    fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/"))).ok()
}

fn remedy(sysctl: impl Fn(&str) -> Option<String>) -> String {
    // Each setting, the value that forbids a sandbox, and one that allows it.
    let switches = [
        ("user.max_user_namespaces", "0", "15000"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ];
    let forbidding = (switches.into_iter())
        .find(|(name, forbids, _)| sysctl(name).is_some_and(|value| value.trim() == *forbids));
    match forbidding {
        Some((name, _, allows)) => format!(
            "this host restricts user namespaces: run `sudo sysctl -w {name}={allows}`, and put \
             that setting in /etc/sysctl.d/ to keep it"
        ),
        None => "a container must allow user namespaces and mounts: with Docker or Podman, start \
                 it with `--privileged`"
            .to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Read, os::unix::fs::symlink, process::Command};

    use rustix::fs::{CWD, Mode, mkfifoat};

    use super::*;

    const LOG_VARIABLE: &str = "NODEKILN_TEST_SANDBOX_LOG";

    /// A host that cannot make a sandbox must at least be told how to mend that. CI must have one.
    fn host_has_sandbox() -> bool {
        let Err(error) = check_sandbox() else { return true };
        assert!(error.to_string().contains("\nhint: "), "{error}");
        assert!(env::var_os("CI").is_none(), "{error}");
        // The test runner would hide what `eprintln!` says in a test that passes.
        writeln!(std::io::stderr(), "not run: a test of the sandbox: {error}").unwrap();
        false
    }

    #[test]
    fn a_script_is_root_has_no_network_and_can_fail() {
        if !host_has_sandbox() {
            return;
        }
        let log = tempfile::NamedTempFile::new().unwrap();
        let script = "echo; exec >&2; id -u; echo $$; readlink /proc/self/ns/net; exit 7";
        let error = run_isolated(id_maps().unwrap(), script, &[], &[], log.path()).unwrap_err();
        assert_eq!(error.to_string(), "the sandbox ended with exit status: 7");
        let said = fs::read_to_string(log.path()).unwrap();
        let network = said.strip_prefix("0\n1\n").unwrap().trim();
        assert_ne!(Path::new(network), fs::read_link("/proc/self/ns/net").unwrap());
    }

    #[test]
    fn a_script_dies_with_its_parent() {
        if let Some(log) = env::var_os(LOG_VARIABLE) {
            let script = "echo; echo started >&2; sleep 60; echo survived >&2";
            return run_isolated(id_maps().unwrap(), script, &[], &[], Path::new(&log)).unwrap();
        }
        if !host_has_sandbox() {
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("log");
        mkfifoat(CWD, &log, Mode::RWXU).unwrap();
        let mut parent = Command::new(env::current_exe().unwrap())
            .args(["--exact", "sandbox::tests::a_script_dies_with_its_parent"])
            .env(LOG_VARIABLE, &log)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let (mut log, mut said) = (BufReader::new(fs::File::open(log).unwrap()), String::new());
        log.read_line(&mut said).unwrap();
        parent.kill().unwrap();
        parent.wait().unwrap();
        log.read_to_string(&mut said).unwrap();
        assert_eq!(said, "started\n");
    }

    #[test]
    fn a_script_finds_programs_that_are_in_no_usual_folder() {
        if let Some(log) = env::var_os(LOG_VARIABLE) {
            let script = "echo; for it in mount chown ln mkdir; do command -v $it; done >&2";
            return run_isolated(id_maps().unwrap(), script, &[], &[], Path::new(&log)).unwrap();
        }
        if !host_has_sandbox() {
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let programs = ["util-linux/mount", "coreutils/chown", "coreutils/ln", "coreutils/mkdir"];
        for program in programs {
            let (package, name) = program.split_once('/').unwrap();
            let real = HostNeed::new(name, [package; 2], "is under test").locate().unwrap();
            fs::create_dir_all(folder.path().join(package)).unwrap();
            symlink(real, folder.path().join(program)).unwrap();
        }
        let (own, log) = (env::var_os("PATH").unwrap(), folder.path().join("log"));
        let packages = ["util-linux", "coreutils"].map(|it| folder.path().join(it));
        let search = env::join_paths(packages.into_iter().chain(env::split_paths(&own))).unwrap();
        command::output(
            Command::new(env::current_exe().unwrap())
                .args([
                    "--exact",
                    "sandbox::tests::a_script_finds_programs_that_are_in_no_usual_folder",
                ])
                .env(LOG_VARIABLE, &log)
                .env("PATH", search),
        )
        .unwrap();
        let found = fs::read_to_string(log).unwrap();
        let found: Vec<_> = found.lines().map(Path::new).collect();
        assert_eq!(found, programs.map(|it| folder.path().join(it)));
    }

    #[test]
    fn the_remedy_names_the_setting_that_forbids() {
        let ubuntu =
            remedy(|name| Some(if name.starts_with("user.") { "9000\n" } else { "1\n" }.into()));
        assert!(ubuntu.contains("kernel.apparmor_restrict_unprivileged_userns=0`"), "{ubuntu}");
        assert!(remedy(|_| None).contains("`--privileged`"));
    }
}
