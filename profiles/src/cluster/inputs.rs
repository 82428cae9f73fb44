//! The secrets, certificates and files that a cluster file points at.

use std::{collections::BTreeMap, ops::Range, path::Path, time::Duration};

use nodekiln_host::{Settings, command};
use serde::{Deserialize, Serialize};

use super::{ClusterFile, ClusterSpec, MaybeSecret, SecretSource, certificates};
use crate::{
    FileError, Spanned,
    read::{Kind, Text},
};

/// Long enough to unlock a password manager.
const COMMAND_DEADLINE: Duration = Duration::from_secs(60);

/// What could be read, by where it was read from.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inputs {
    secrets: BTreeMap<String, String>,
    certificates: BTreeMap<String, String>,
    /// The content of nodes' files, which keeps the spaces at its ends.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    contents: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Reading {
    pub inputs: Inputs,
    pub faults: Vec<FileError>,
    /// The secrets that could not be had, which only writing payloads needs.
    pub missing: Vec<FileError>,
}

/// What a secret is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Line,
    Lines,
    File,
}

impl Inputs {
    pub fn secret(&self, source: &SecretSource) -> Option<&str> {
        self.secrets.get(&source.to_string()).map(String::as_str)
    }

    pub fn text<'a>(&'a self, text: &'a MaybeSecret) -> Option<&'a str> {
        match text {
            MaybeSecret::Plain(text) => Some(text),
            MaybeSecret::Secret(source) => self.secret(source),
        }
    }

    /// PEM text, by its path as the cluster file has it.
    pub fn certificate(&self, path: &str) -> Option<&str> {
        self.certificates.get(path).map(String::as_str)
    }

    pub fn content<'a>(&'a self, file: &'a super::NodeFile) -> Option<&'a str> {
        let source = file.source.as_ref().map(|path| path.get_ref().clone());
        let key = source.or(file.secret.as_ref().map(ToString::to_string));
        file.text.as_ref().or(key.and_then(|key| self.contents.get(&key))).map(String::as_str)
    }

    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        self.secrets.values().map(String::as_str)
    }
}

impl std::fmt::Debug for Inputs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.secrets.keys().chain(self.certificates.keys())).finish()
    }
}

impl ClusterFile {
    /// Reads all that it can. A command that is not run leaves its secret unread, and is no fault.
    pub fn read_inputs(&self, settings: &Settings, runs_commands: bool) -> Reading {
        let mut reading = Reading::default();
        self.read_files(&mut reading);
        let mut fetched = BTreeMap::new();
        for (at, source, shape) in self.spec.secret_sources() {
            if !runs_commands && matches!(source, SecretSource::Command(_)) {
                continue;
            }
            let key = source.to_string();
            let value = fetched.entry(key.clone()).or_insert_with(|| self.fetch(&source, settings));
            let cause = match value.as_deref() {
                Ok(value) if value.trim().is_empty() => "is empty",
                Ok(value) if shape == Shape::Line && value.trim().contains(char::is_control) => {
                    "holds more than one line of text"
                }
                Ok(value) => {
                    let Inputs { secrets, contents, .. } = &mut reading.inputs;
                    contents
                        .extend((shape == Shape::File).then(|| (key.clone(), value.to_owned())));
                    secrets.insert(key, value.trim().to_owned());
                    continue;
                }
                Err(cause) => cause.as_str(),
            };
            let error = self.text.error_at(at, format!("{source} {cause}"));
            reading
                .missing
                .push(error.with_hint("put the secret there; none is made up in its place"));
        }
        for registry in self.spec.registries.values().map(Spanned::get_ref) {
            let Some((cert, key)) = registry.cert.as_ref().zip(registry.key.as_ref()) else {
                continue;
            };
            let pair = reading
                .inputs
                .secret(key.get_ref())
                .zip(reading.inputs.certificate(cert.get_ref()));
            if let Some(cause) = pair.and_then(|(key, cert)| certificates::key_fault(key, cert)) {
                let error = self.text.error_at(key.span(), format!("{key} {cause}"));
                reading.faults.push(error.with_hint(format!("give the key of {cert}")));
            }
        }
        reading
    }

    /// With `mark` in place of every secret, none of which is read.
    pub fn inputs_without_secrets(&self, mark: &str) -> Inputs {
        let mut reading = Reading::default();
        self.read_files(&mut reading);
        for (_, source, _) in self.spec.secret_sources() {
            reading.inputs.secrets.insert(source.to_string(), mark.to_owned());
            reading.inputs.contents.insert(source.to_string(), mark.to_owned());
        }
        reading.inputs
    }

    /// A login to another system. It is no part of [`Inputs`], which a local cluster saves.
    pub fn login(
        &self,
        source: &SecretSource,
        at: Range<usize>,
        settings: &Settings,
    ) -> Result<String, FileError> {
        let cause = match self.fetch(source, settings).map(|it| it.trim().to_owned()) {
            Ok(value) if value.is_empty() => "is empty".to_owned(),
            Ok(value) if !value.chars().all(|c| c.is_ascii_graphic()) => {
                "holds more than one word of ASCII".to_owned()
            }
            Ok(value) => return Ok(value),
            Err(cause) => cause,
        };
        Err(self
            .text
            .error_at(at, format!("{source} {cause}"))
            .with_hint("put the secret there, alone"))
    }

    /// The certificates at `path`, in PEM.
    pub fn authority(&self, path: &Spanned<String>) -> Result<String, FileError> {
        let cause = match self.load_beside(path.get_ref(), Kind::Key) {
            Ok(pem) => {
                let pem =
                    String::from_iter(pem.trim().lines().flat_map(|line| [line.trim(), "\n"]));
                let Some(cause) = certificates::fault(&pem) else { return Ok(pem) };
                format!("{path} {cause}")
            }
            Err(error) => format!("{}: {}", error.file, error.cause),
        };
        let hint = "give the path, from this file, of the whole certificate alone, in PEM";
        Err(self.text.error_at(path.span(), cause).with_hint(hint))
    }

    fn read_files(&self, Reading { inputs, faults, .. }: &mut Reading) {
        let registries = self.spec.registries.values().map(Spanned::get_ref);
        for path in self
            .spec
            .trusted_cas
            .iter()
            .chain(registries.flat_map(|it| it.ca.iter().chain(&it.cert)))
        {
            match self.authority(path) {
                Ok(pem) => drop(inputs.certificates.insert(path.get_ref().clone(), pem)),
                Err(fault) => faults.push(fault),
            }
        }
        for path in self.spec.all_files().flat_map(|(_, file)| &file.get_ref().source) {
            match self.load_beside(path.get_ref(), Kind::Written) {
                Ok(text) => drop(inputs.contents.insert(path.get_ref().clone(), text)),
                Err(error) => faults.push(
                    (self.text.error_at(path.span(), format!("{}: {}", error.file, error.cause)))
                        .with_hint(
                            "give a text file's path, from this file; others belong in the profile",
                        ),
                ),
            }
        }
    }

    /// An error's text follows the source's name.
    fn fetch(&self, source: &SecretSource, settings: &Settings) -> Result<String, String> {
        match source {
            SecretSource::Env(name) => {
                let value = settings.raw(name).and_then(|value| value.to_str());
                value.map(str::to_owned).ok_or("is not set".to_owned())
            }
            SecretSource::File(path) => {
                self.load_beside(path, Kind::Key).map_err(|error| error.cause)
            }
            SecretSource::Command(words) => {
                let (program, arguments) = words.split_first().ok_or("is empty")?;
                let folder =
                    std::path::absolute(self.folder().join(".")).map_err(|it| it.to_string())?;
                let program =
                    if program.contains('/') { folder.join(program) } else { program.into() };
                let mut command = std::process::Command::new(program);
                command::secret_output(
                    command.args(arguments).current_dir(folder),
                    COMMAND_DEADLINE,
                )
                .map_err(|error| format!("{error:#}"))
            }
        }
    }

    fn load_beside(&self, path: &str, kind: Kind) -> Result<String, FileError> {
        Ok(Text::load_as(&self.folder().join(path.trim()), kind)?.as_str().to_owned())
    }

    /// What its paths start from.
    pub fn folder(&self) -> &Path {
        self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""))
    }
}

impl ClusterSpec {
    fn secret_sources(&self) -> Vec<(Range<usize>, SecretSource, Shape)> {
        let mut sources = Vec::new();
        let mut add = |source: &Option<Spanned<SecretSource>>, shape| {
            sources.extend(source.iter().map(|it| (it.span(), it.get_ref().clone(), shape)));
        };
        add(&self.token, Shape::Line);
        add(&self.agent_token, Shape::Line);
        let registries = || self.registries.values().map(Spanned::get_ref);
        for registry in registries() {
            add(&registry.password, Shape::Line);
            add(&registry.key, Shape::Lines);
        }
        self.all_files().for_each(|(_, file)| add(&file.get_ref().secret, Shape::File));
        self.all_users().for_each(|(_, user)| add(&user.get_ref().password_hash, Shape::Line));

        let proxies =
            self.proxy.iter().map(Spanned::get_ref).flat_map(|it| it.http.iter().chain(&it.https));
        for text in proxies.chain(registries().flat_map(|it| &it.username)) {
            sources
                .extend(text.get_ref().source().map(|it| (text.span(), it.clone(), Shape::Line)));
        }
        let of_pools = self.pools.values().flat_map(|pool| &pool.get_ref().config);
        for (key, value) in self.config.iter().chain(of_pools) {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let given = items.iter().filter_map(SecretSource::of);
            sources.extend(given.map(|it| (key.span(), it, Shape::Line)));
        }
        for addon in self.addons.values().filter(|it| it.get_ref().selects(&self.labels)) {
            let given = addon.get_ref().secret_values.0.iter();
            sources.extend(given.map(|(_, it)| (addon.span(), it.clone(), Shape::Lines)));
        }
        sources
    }
}
