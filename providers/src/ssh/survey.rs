//! What one script finds out about a host.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::Path,
    str::FromStr,
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use nodekiln_bootstrap::{Node, Plan, hosts, text::quote};
use nodekiln_host::files;
use nodekiln_images::Prerequisites;
use nodekiln_profiles::{Distribution, KubernetesVersion, Sha256Digest};
use serde::Deserialize;

use super::{
    ledger::{self, Ledger},
    lock::RUN,
};

#[derive(Debug, Clone, Default)]
pub(crate) struct Facts {
    /// In seconds ahead of this machine's.
    pub(crate) clock: i64,
    pub(crate) machine_id: String,
    pub(crate) hostname: String,
    /// Whose node `apply` has made it.
    pub(crate) mark: Option<String>,
    /// Whose node cloud-init has made it, if it runs one.
    pub(crate) instance: Option<String>,
    pub(crate) addresses: BTreeMap<IpAddr, String>,
    /// Files that only a node of some cluster has.
    pub(crate) traces: Vec<String>,
    pub(crate) ledger: Option<Ledger>,
    pub(crate) ledger_digest: Option<Sha256Digest>,
    /// The run that has the cluster's lock.
    pub(crate) holder: Option<String>,
    /// Whether an install was begun on it, and has ended without joining.
    pub(crate) has_failed: bool,
    /// Files of its settings that are not as they were written.
    pub(crate) edited: Vec<String>,
    pub(crate) disk: Disk,
    /// `None` for a host that is installed, unless the survey was thorough.
    pub(crate) system: Option<System>,
}

/// The file system that holds the node's images.
#[derive(Debug, Clone, Default)]
pub(crate) struct Disk {
    /// A folder on it.
    pub(crate) folder: String,
    pub(crate) free_mib: u64,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct System {
    pub(crate) os: (String, String),
    pub(crate) architecture: String,
    pub(crate) has_systemd: bool,
    pub(crate) cpus: u16,
    /// These two are in KiB.
    pub(crate) memory: u64,
    pub(crate) swap: u64,
    /// The mount points, among those that programs are installed under, with each of these options.
    pub(crate) noexec: BTreeSet<String>,
    pub(crate) read_only: BTreeSet<String>,
    /// Whether `/usr/local` is mounted only after systemd has read its units.
    pub(crate) mounts_usr_local_late: bool,
    /// The controllers of cgroup v2.
    pub(crate) controllers: BTreeSet<String>,
    pub(crate) has_cgroups1: bool,
    pub(crate) missing_modules: Vec<String>,
    pub(crate) ports: BTreeSet<u16>,
    pub(crate) has_route: bool,
    pub(crate) firewalls: Vec<String>,
    /// Whether NetworkManager would take the CNI's links over.
    pub(crate) manages_all_links: bool,
    pub(crate) has_mount: bool,
    /// By their places in [`Prerequisites::all`].
    pub(crate) lacking: Vec<usize>,
    /// Those of them that the host's repositories do not have.
    pub(crate) unavailable: Vec<usize>,
    pub(crate) version: Option<KubernetesVersion>,
}

pub(super) fn script(
    plan: &Plan,
    node: &Node,
    needs: &Prerequisites,
    thorough: bool,
) -> Result<String> {
    let distribution = plan.distribution;
    let traces = Distribution::ALL.iter().flat_map(|it| hosts::traces(*it).files);
    let probes = needs.all.iter().enumerate().map(|(at, need)| {
        let (probe, availability) = (&need.probe, need.availability.as_deref().unwrap_or("true"));
        format!(
            "{{ {probe}; }} >/dev/null 2>&1 || {{ echo 'lacks {at}'; \
             {{ {availability}; }} >/dev/null 2>&1 || echo 'unavailable {at}'; }}\n"
        )
    });
    let data_dir = plan.spec().data_dir_of(&node.pool).map(|folder| folder.get_ref().to_string());
    Ok(format!(
        "home={} run={RUN} unit={} traces={} mount={} data={} thorough={thorough}\n\
         prerequisites() {{\n{}}}\nversion() {{ {}; }}\n{}",
        hosts::HOME,
        hosts::UNIT,
        quote(Vec::from_iter(traces).join(" "))?,
        quote(node.data_disk.as_ref().map_or("", |it| &it.mount))?,
        quote(data_dir.unwrap_or_else(|| hosts::traces(distribution).images))?,
        String::from_iter(probes),
        hosts::traces(distribution).version,
        include_str!("survey.sh"),
    ))
}

impl Facts {
    /// `output` has come just now.
    pub(crate) fn read(output: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct File {
            ledger: Ledger,
        }

        let lines = Lines::of(output);
        anyhow::ensure!(lines.has("end"), "it cannot be surveyed: {}", files::tail(output, 1));
        let text = |key| lines.all(key).next().map(str::to_owned);
        let address = |line: &str| {
            line.split_once(' ')
                .and_then(|(address, nic)| Some((address.parse().ok()?, nic.to_owned())))
        };
        let file = lines.all("ledger").next();
        let ledger = file.map(|it| {
            files::from_json::<File>(it.as_bytes(), Path::new(&ledger::path()), ledger::FORMAT)
        });
        Ok(Self {
            clock: lines.number::<i64>("time")? - Timestamp::now().as_second(),
            machine_id: text("machine").unwrap_or_default(),
            hostname: text("hostname").unwrap_or_default(),
            mark: text("mark"),
            instance: text("instance").filter(|_| lines.has("trace")),
            addresses: lines.all("address").filter_map(address).collect(),
            traces: lines.texts("trace"),
            ledger: ledger.transpose()?.map(|it| it.ledger),
            ledger_digest: file.map(|it| Sha256Digest::of(format!("{it}\n"))),
            holder: text("holder"),
            has_failed: lines.all("installer").any(|it| !matches!(it, "active" | "activating")),
            edited: lines.texts("edited"),
            disk: Disk {
                folder: lines
                    .all("disk")
                    .filter_map(|line| Some(line.split_once(' ')?.1))
                    .collect(),
                free_mib: lines.number::<u64>("disk")? / 1024,
            },
            system: lines.has("os").then(|| System::read(&lines)).transpose()?,
        })
    }

    /// Whether it is the node that has this mark, however it was made so.
    pub(crate) fn is(&self, mark: &str) -> bool {
        self.mark.as_ref().or(self.instance.as_ref()).is_some_and(|it| it == mark)
    }
}

impl System {
    fn read(lines: &Lines) -> Result<Self> {
        let words = |key| lines.all(key).flat_map(str::split_whitespace);
        let (id, version) =
            lines.all("os").next().and_then(|it| it.split_once(' ')).unwrap_or_default();
        Ok(Self {
            os: (id.to_owned(), version.to_owned()),
            architecture: words("architecture").collect(),
            has_systemd: !lines.has("lacks-systemd"),
            cpus: lines.number("cpus")?,
            memory: lines.number("memory")?,
            swap: lines.number("swap")?,
            noexec: lines.all("noexec").map(str::to_owned).collect(),
            read_only: lines.all("read-only").map(str::to_owned).collect(),
            mounts_usr_local_late: lines.has("late-usr-local"),
            controllers: words("cgroups2").map(str::to_owned).collect(),
            has_cgroups1: lines.has("cgroups1"),
            missing_modules: lines.texts("lacks-module"),
            ports: words("port").flat_map(str::parse).collect(),
            has_route: !lines.has("lacks-route"),
            firewalls: lines.texts("firewall"),
            manages_all_links: lines.has("network-manager"),
            has_mount: !lines.has("lacks-mount"),
            lacking: words("lacks").flat_map(str::parse).collect(),
            unavailable: words("unavailable").flat_map(str::parse).collect(),
            version: words("version").find_map(|it| it.parse().ok()),
        })
    }
}

struct Lines<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Lines<'a> {
    fn of(output: &'a str) -> Self {
        Self(output.lines().map(|line| line.split_once(' ').unwrap_or((line, ""))).collect())
    }

    fn all(&self, key: &'static str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |it| it.0 == key).map(|it| it.1)
    }

    fn has(&self, key: &'static str) -> bool {
        self.all(key).next().is_some()
    }

    fn texts(&self, key: &'static str) -> Vec<String> {
        self.all(key).map(str::to_owned).collect()
    }

    fn number<T: FromStr>(&self, key: &'static str) -> Result<T> {
        let word = self.all(key).flat_map(str::split_whitespace).next();
        word.and_then(|it| it.parse().ok()).with_context(|| format!("its {key} cannot be read"))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn the_script_reads_this_machine_and_an_edited_file() {
        let home = tempfile::tempdir().unwrap();
        let script = format!(
            "home=$PWD run=$PWD unit=none traces=\"$PWD/node /none\" mount=/ data=$PWD/not/yet thorough=true\n\
             prerequisites() {{ echo lacks 2; }}; version() {{ echo k3s version v1.36.5+k3s1; echo go version go1; }}\n\
             echo edge-1 >node; touch 'a file' kept; sha256sum \"$PWD/a file\" kept >settings; echo x >'a file'\n{}",
            include_str!("survey.sh")
        );
        let output = Command::new("bash")
            .args(["-euo", "pipefail", "-c", &script])
            .current_dir(&home)
            .output()
            .unwrap();
        let output = String::from_utf8(output.stdout).unwrap();
        let (facts, home) = (Facts::read(&output).unwrap(), home.path().canonicalize().unwrap());
        assert!(facts.is("edge-1") && !facts.has_failed && facts.ledger.is_none(), "{facts:?}");
        assert_eq!(
            [facts.edited, facts.traces],
            ["a file", "node"].map(|it| [home.join(it).display().to_string()])
        );
        assert!(
            facts.disk.free_mib > 0 && Path::new(&facts.disk.folder) == home,
            "{:?}",
            facts.disk
        );
        let system = facts.system.unwrap();
        assert_eq!(
            (system.lacking, system.version, system.has_mount),
            (vec![2], "v1.36.5+k3s1".parse().ok(), true)
        );
        assert!(
            system.cpus > 0 && system.memory > 0 && system.architecture == std::env::consts::ARCH
        );

        let cut_short = Facts::read(output.trim_end().strip_suffix("end").unwrap()).unwrap_err();
        assert!(cut_short.to_string().starts_with("it cannot be surveyed"), "{cut_short}");
    }
}
