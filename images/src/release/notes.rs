//! What changed between two locks, as release notes.

use std::{collections::BTreeMap, fmt};

use anyhow::Result;
use nodekiln_host::MIB;
use nodekiln_profiles::{Profile, Sha256Digest, custom::FileContent};
use serde::Serialize;
use serde_json::json;

use crate::{
    Locked, Manifest,
    audit::Progression,
    bake::digest_of,
    lock::moves::{self, Change, Listing, differences, versions},
    os,
};

/// Displays as Markdown.
#[derive(Debug, Serialize)]
pub struct Notes {
    os: Change<String>,
    kubernetes: Change<String>,
    kernel: Change<String>,
    /// In bytes: `packages` as they are downloaded, and each format that both releases have.
    sizes: BTreeMap<String, Change<u64>>,
    /// Only those that differ, here and below. One that is absent has no version.
    packages: BTreeMap<String, Change<Option<String>>>,
    images: BTreeMap<String, Change<Option<String>>>,
    tools: BTreeMap<String, Change<Option<String>>>,
    /// Whether the profiles' own files, units, settings or scripts differ.
    additions_differ: bool,
    additions: BTreeMap<String, Change<Option<String>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vulnerabilities: Option<Progression>,
}

/// Each side is a locked profile, with its release if it comes from one.
pub fn notes(
    sides: [(&Locked, Option<&Manifest>); 2],
    database: Option<&std::path::Path>,
) -> Result<Notes> {
    let locks = sides.map(|(locked, _)| locked);
    let kubernetes = |locked: &Locked| {
        let version = nodekiln_bootstrap::recipe(locked.profile(), &locked.versions()?)?.kubernetes;
        anyhow::Ok(format!("{} {version}", locked.profile().kubernetes.distribution))
    };
    let kernel = |locked: &Locked| {
        let mut packages = locked.pins().os.packages.iter();
        let kernel = packages.rfind(|it| os::family(locked.profile().os).is_kernel(&it.name));
        kernel.map(|it| it.version.to_string()).unwrap_or_default()
    };
    let download = |locked: &Locked| {
        [&locked.pins().os, &locked.pins().conda]
            .iter()
            .flat_map(|set| &set.packages)
            .map(|it| it.size)
            .sum()
    };
    let mut sizes = BTreeMap::from([("packages".to_owned(), locks.map(download).into())]);
    if let [Some(from), Some(to)] = sides.map(|(_, manifest)| manifest) {
        for (from, to) in
            from.files.iter().flat_map(|from| to.files.iter().map(move |to| (from, to)))
        {
            if from.format == to.format {
                sizes.insert(from.format.to_string(), [from.size, to.size].into());
            }
        }
    }
    let [from, to] = locks.map(|locked| crate::bake::additions(locked.profile()));
    Ok(Notes {
        os: locks.map(|locked| locked.profile().os.to_string()).into(),
        kubernetes: [kubernetes(locks[0])?, kubernetes(locks[1])?].into(),
        kernel: locks.map(kernel).into(),
        sizes,
        packages: differences(locks.map(|it| versions([&it.pins().os, &it.pins().conda]))),
        images: differences(locks.map(|it| moves::images(it.pins()))),
        tools: differences(locks.map(|it| versions([&it.pins().tools]))),
        additions_differ: from? != to?,
        additions: differences([additions(locks[0].profile())?, additions(locks[1].profile())?]),
        vulnerabilities: database.map(|it| Progression::between(locks, it)).transpose()?,
    })
}

/// All of the profile that no lock shows, each thing by its kind and name.
fn additions(profile: &Profile) -> Result<Listing> {
    let (custom, mut all) = (&profile.custom, Listing::new());
    let mut add = |kind: &str, name: &dyn fmt::Display, value: String| {
        all.insert(format!("{kind} `{name}`"), value)
    };
    for (path, file) in &custom.files {
        let (kind, what) = match &file.content {
            FileContent::Link(target) => ("link", format!("to {target}")),
            FileContent::Folder => ("folder", file.mode.to_string()),
            content => {
                ("file", format!("{} sha256:{:.12}", file.mode, digest_of(content)?.to_string()))
            }
        };
        add(
            kind,
            path,
            file.owner.as_ref().map_or(what.clone(), |owner| format!("{what} of {owner}")),
        );
    }
    let keys = |mut table: serde_json::Value| {
        table.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
        table.to_string()
    };
    custom.users.iter().for_each(|(name, it)| drop(add("user", name, keys(json!(it)))));
    custom.groups.iter().for_each(|(name, it)| drop(add("group", name, keys(json!(it)))));
    custom.units.iter().for_each(|(name, it)| drop(add("unit", name, it.to_string())));
    custom.sysctls.iter().for_each(|(name, it)| drop(add("sysctl", name, it.clone())));
    custom.kernel_arguments.iter().for_each(|it| drop(add("kernel argument", it, String::new())));
    let patches = profile.gpu.iter().flat_map(|gpu| &gpu.patches);
    for (kind, scripts) in
        [("script", Vec::from_iter(&custom.scripts)), ("patch", patches.collect())]
    {
        for script in &scripts {
            let namesakes = (1..).zip(&scripts).filter(|(_, it)| it.name == script.name);
            let runs = namesakes.map(|(place, it)| {
                format!("no. {place}, sha256:{:.12}", Sha256Digest::of(&it.text).to_string())
            });
            add(kind, &script.name, Vec::from_iter(runs).join("; "));
        }
    }
    for (name, value) in [
        ("platform", profile.platform.to_string()),
        ("selinux", profile.selinux.to_string()),
        ("initramfs", profile.initramfs.to_string()),
    ] {
        add("key", &name, value);
    }
    Ok(all)
}

impl fmt::Display for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| | From | To |\n|---|---|---|")?;
        for (name, Change { from, to }) in
            [("OS", &self.os), ("Kubernetes", &self.kubernetes), ("Kernel", &self.kernel)]
        {
            writeln!(f, "| {name} | {from} | {} |", if from == to { "unchanged" } else { to })?;
        }
        for (name, Change { from, to }) in &self.sizes {
            let [from, to] = [from, to].map(|bytes| *bytes as f64 / MIB as f64);
            writeln!(f, "| Size of {name} | {from:.1} MiB | {to:.1} MiB |")?;
        }
        if self.additions_differ && self.additions.is_empty() {
            writeln!(
                f,
                "\nThe profile's GPU settings, or the order of its kernel arguments, differ."
            )?;
        }
        self.vulnerabilities.iter().try_for_each(|it| write!(f, "\n{it}"))?;
        for (title, changes) in [
            ("Profile", &self.additions),
            ("Packages", &self.packages),
            ("OCI images", &self.images),
            ("Tools", &self.tools),
        ] {
            if !changes.is_empty() {
                writeln!(f, "\n## {title}\n")?;
            }
            for (name, change) in changes {
                writeln!(f, "- {name}: {change}")?;
            }
        }
        Ok(())
    }
}
