//! Joins the layers and the recipe's files into a root file system, and writes that as a raw disk
//! with boot loaders, or as a tar archive.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err as fs;
use nodekiln_host::parallel;
use nodekiln_profiles::Sha256Digest;
use nodekiln_store::{Entry, archive::Data};

use super::{
    Kiln, containerd, content, custom, layer::Fixes, modules, os, root_tar, tools, unpacked,
};
use crate::{gpu::proof, os::repositories, sandbox::Sandbox};

/// Defines the shell function `check_hygiene`, which a benchmark runs by itself too.
pub const HYGIENE: &str = include_str!("hygiene.sh");
const PROOF: &str = "gpu.json";

/// The serial port comes last, and so takes what programs write to the console.
const KERNEL_ARGUMENTS: &str = "rw console=tty0 console=ttyS0,115200n8";

/// What the root file system is written as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Output {
    RawDisk,
    Tar,
}

pub(super) fn entry(kiln: &Kiln) -> Result<Entry> {
    entry_for(kiln, Output::RawDisk)
}

pub(super) fn entry_for(kiln: &Kiln, output: Output) -> Result<Entry> {
    let recipe = &kiln.recipe;
    let inputs = kiln
        .additions
        .clone()
        .with("the operating system", os::entry(kiln)?)?
        .with("the OCI images", (unpacked::entries(kiln)?, &recipe.image_prefix, &recipe.unpacked))?
        .with("Kubernetes' files", (&recipe.files, content::entries(kiln, &recipe.files)?))?
        .with("Kubernetes' units and users", (&recipe.enabled_units, &recipe.users))?
        .with("the GPU modules", modules::entry(kiln)?)?
        .with("nodekiln's script", script(kiln, output))?;
    super::entry_of(if output == Output::Tar { "root" } else { "disk" }, inputs)
}

pub(super) fn bake(kiln: &Kiln, output: Output) -> Result<PathBuf> {
    // Both outputs take the disk's ids, so that they hold the same files.
    let id_seed = entry(kiln)?.key();
    let entry = entry_for(kiln, output)?;
    let profile = kiln.locked.profile();
    if let Some(folder) = kiln.store.find(&entry) {
        return Ok(folder);
    }
    kiln.fetch_for_disk()?;
    // A driver that does not compile is the likeliest failure.
    let modules = modules::bake(kiln)?;
    let images = || content::unpack_conda_packages(kiln).and_then(|()| unpacked::bake_all(kiln));
    let (system, images) = parallel::join(|| os::bake(kiln), images)?;
    let tools = tools::bake(kiln)?;
    let unpacked = kiln.recipe.unpacked.as_ref();
    let mut files = content::node_files(kiln, "")?;
    if let Some(path) = unpacked.and_then(|unpacked| unpacked.import_cache.as_ref()) {
        files.add_file(path, Data::Bytes(unpacked::import_cache(&images, system.epoch()?)?))?;
    }
    for file in unpacked.iter().flat_map(|it| &it.files) {
        files.add(&file.path, content::member(kiln, file)?)?;
    }
    let what = if output == Output::Tar { "the root file system" } else { "the disk" };
    kiln.stage(&entry, what, |work| {
        let mut sandbox = system.sandbox(&tools, work)?;
        let mut fixes = Fixes::new();
        if let Some(unpacked) = unpacked {
            fixes = containerd::lay_out(unpacked, &images, system.epoch()?, &sandbox)?;
            fs::write(sandbox.input("after-images")?, &unpacked.script)?;
        }
        fs::write(sandbox.input("image-fixes")?, debugfs_commands(&fixes)?)?;
        modules.iter().try_for_each(|layer| sandbox.link("modules.tar", layer))?;
        if let Some(gpu) = &profile.gpu {
            sandbox.set(
                "GPU_RUNTIME",
                gpu.setup().runtime.map(|it| it.to_string()).unwrap_or_default(),
            );
        }
        let archive = sandbox.input("files.tar")?;
        parallel::join(|| files.write(&archive), || describe_host(kiln, &sandbox))?;
        let large = work.out().join("large");
        custom::lay_out(kiln, &sandbox, &large)?;
        kiln.store.require_space(sandbox.input_size()?, "it")?;

        for name in ["DISK_ID", "BIOS_ID", "ESP_ID", "ROOT_ID", "ROOT_UUID", "HASH_SEED"] {
            sandbox.set(name, uuid(id_seed, name));
        }
        let arguments = profile.custom.kernel_arguments.iter().map(|word| format!(" {word}"));
        sandbox
            .set("KERNEL_ARGUMENTS", format!("{KERNEL_ARGUMENTS}{}", String::from_iter(arguments)));
        sandbox.set("INITRAMFS", profile.initramfs);
        sandbox.set("SELINUX", profile.selinux);
        sandbox.set("USERS", kiln.recipe.users.join(" "));
        sandbox.run(&script(kiln, output), &kiln.store.log(&entry))?;
        if output == Output::Tar {
            root_tar::finish(&work.out(), fixes)?;
        }
        fs::remove_dir_all(large)?;
        Ok(fs::write(work.out().join(PROOF), serde_json::to_vec(&prove_gpu(kiln, &work.out())?)?)?)
    })
}

/// What was proved of the disk in the stage's `folder`, if it has a GPU driver.
pub(super) fn gpu_proof(folder: &Path) -> Result<Option<proof::GpuProof>> {
    Ok(serde_json::from_slice(&fs::read(folder.join(PROOF))?)?)
}

/// Judges the script's survey of a GPU image, and takes it out of the stage.
fn prove_gpu(kiln: &Kiln, out: &Path) -> Result<Option<proof::GpuProof>> {
    let (profile, survey) = (kiln.locked.profile(), out.join("survey"));
    let Some((gpu, driver)) = profile.gpu.as_ref().zip(crate::os::driver(profile)?) else {
        return Ok(None);
    };
    let proof = proof::prove(&survey, gpu, &driver)?;
    fs::remove_dir_all(survey)?;
    kiln.progress.note(&format!("proved that {proof}"));
    Ok(Some(proof))
}

fn debugfs_commands(fixes: &Fixes) -> Result<String> {
    fixes.iter().flat_map(|(path, fixes)| fixes.iter().map(|fix| fix.commands(path))).collect()
}

fn script(kiln: &Kiln, output: Output) -> String {
    kiln.script(&[
        include_str!("boot.sh"),
        include_str!("xattrs.sh"),
        HYGIENE,
        proof::SURVEY,
        include_str!("root.sh"),
        match output {
            Output::RawDisk => include_str!("disk.sh"),
            Output::Tar => root_tar::SCRIPT,
        },
    ])
}

/// What the hygiene check looks for. It reaches no byte of the image.
fn describe_host(kiln: &Kiln, sandbox: &Sandbox) -> Result<()> {
    let lines = |path: &Path, lines: &[String]| {
        fs::write(path, String::from_iter(lines.iter().map(|it| format!("{it}\n"))))
    };
    let profile = kiln.locked.profile();
    lines(
        &sandbox.input("mirrors")?,
        &repositories::mirrors(profile, kiln.store.settings())?.private_addresses(profile),
    )?;
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let is_own = !name.is_empty() && !name.starts_with("localhost");
    Ok(lines(&sandbox.input("host-name")?, is_own.then_some(name).as_slice())?)
}

/// A version 4 UUID that follows from `seed`, and differs for each `purpose`.
pub(crate) fn uuid(seed: Sha256Digest, purpose: &str) -> String {
    let hex = Sha256Digest::of(format!("{seed} {purpose}")).to_string();
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..32])
}
