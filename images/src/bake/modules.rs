//! The GPU driver's kernel modules, compiled and signed in a root that never reaches the image.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_profiles::{
    gpu::{Gpu, Signing},
    lock::PackageSet,
};
use nodekiln_store::{Entry, Inputs, Work};

use super::{Kiln, custom, tools, unpacked_size};
use crate::sandbox::{ENTER, Sandbox};

const LAYER: &str = "modules.tar";
const COMPILE: &str = include_str!("modules/compile.sh");
const SIGN: &str = include_str!("modules/sign.sh");

/// `None` unless the image has modules that are compiled here.
pub(super) fn entry(kiln: &Kiln) -> Result<Option<Entry>> {
    Modules::of(kiln)
        .map(|it| {
            it.gpu.signing.as_ref().map_or_else(|| it.compiled_entry(), |_| it.signed_entry())
        })
        .transpose()
}

/// The layer that holds the modules.
pub(super) fn bake(kiln: &Kiln) -> Result<Option<PathBuf>> {
    let Some(modules) = Modules::of(kiln) else { return Ok(None) };
    let folder = match &modules.gpu.signing {
        Some(signing) => modules.sign(signing)?,
        None => modules.compile()?,
    };
    Ok(Some(folder.join(LAYER)))
}

struct Modules<'a> {
    kiln: &'a Kiln<'a>,
    gpu: &'a Gpu,
    set: &'a PackageSet,
}

impl<'a> Modules<'a> {
    fn of(kiln: &'a Kiln) -> Option<Self> {
        Some(Self {
            kiln,
            gpu: kiln.locked.profile().gpu.as_ref()?,
            set: kiln.locked.pins().modules.as_ref()?,
        })
    }

    /// The tools only unpack and pack here, so every image with this kernel and driver shares it.
    fn compiled_entry(&self) -> Result<Entry> {
        let mut inputs = Inputs::default()
            .with(
                "the driver's patches",
                Vec::from_iter(self.gpu.patches.iter().map(|it| &it.text)),
            )?
            .with("nodekiln's script", (self.script(COMPILE), ENTER))?;
        for package in &self.set.packages {
            inputs = inputs.with(format!("the package {}", package.name), package.sha256)?;
        }
        super::entry_of("modules", inputs)
    }

    /// The certificate stands for the key, of which the store keeps no trace.
    fn signed_entry(&self) -> Result<Entry> {
        let inputs = Inputs::default()
            .with("the modules", self.compiled_entry()?)?
            .with("the certificate", self.kiln.certificate)?
            .with("nodekiln's script", self.script(SIGN))?;
        super::entry_of("signed", inputs)
    }

    fn compile(&self) -> Result<PathBuf> {
        let (entry, store) = (self.compiled_entry()?, self.kiln.store);
        self.stage(&entry, "the GPU modules", |sandbox| {
            for (index, patch) in self.gpu.patches.iter().enumerate() {
                fs::write(
                    sandbox.input(&format!("patches/{index:04}-{}", patch.name))?,
                    &patch.text,
                )?;
            }
            sandbox.run(&self.script(COMPILE), &store.log(&entry))
        })
    }

    fn sign(&self, signing: &Signing) -> Result<PathBuf> {
        let (entry, store) = (self.signed_entry()?, self.kiln.store);
        if let Some(folder) = store.find(&entry) {
            return Ok(folder);
        }
        let key = fs::read(&signing.key).map_err(|error| {
            self.gpu.error("signing", error.to_string(), "put the modules' private key there")
        })?;
        let compiled = self.compile()?;
        self.stage(&entry, "the GPU modules' signatures", |mut sandbox| {
            sandbox.link(LAYER, &compiled.join(LAYER))?;
            let copy = sandbox.input("certificate")?;
            custom::copy_unchanged(&signing.certificate, &copy, |found| {
                Ok(Some(found) == self.kiln.certificate)
            })?;
            sandbox.give_secret(key);
            sandbox.run(&self.script(SIGN), &store.log(&entry))
        })
    }

    fn stage(
        &self,
        entry: &Entry,
        what: &str,
        run: impl FnOnce(Sandbox) -> Result<()>,
    ) -> Result<PathBuf> {
        let kiln = self.kiln;
        if let Some(folder) = kiln.store.find(entry) {
            return Ok(folder);
        }
        kiln.fetch(&[self.set])?;
        let tools = tools::bake(kiln)?;
        kiln.stage(entry, what, |work| run(self.sandbox(&tools, work)?))
    }

    fn sandbox(&self, tools: &Path, work: &Work) -> Result<Sandbox> {
        let kiln = self.kiln;
        kiln.store.require_space(unpacked_size(self.set) / 4, "them")?;
        let mut sandbox = Sandbox::new(tools, work)?;
        let epoch = super::os::link_packages(kiln, self.set, &sandbox, |_| "packages")?;
        sandbox.set("SOURCE_DATE_EPOCH", epoch);
        kiln.prepare(&sandbox).context("cannot lay out the repositories' keys")?;
        Ok(sandbox)
    }

    fn script(&self, task: &str) -> String {
        let unpack = self.kiln.family().unpack_script();
        self.kiln.script(&[unpack, include_str!("modules/enter.sh"), task])
    }
}
