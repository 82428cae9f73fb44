//! Files that `age` opens, and the keys for them.

use std::{
    io::{BufRead, BufReader, Read, Write},
    path::Path,
    str::FromStr,
};

use age::{
    DecryptError, Decryptor, Encryptor, Identity, IdentityFile, Recipient,
    armor::{ArmoredReader, ArmoredWriter, Format},
    cli_common::UiCallbacks,
};
use anyhow::{Context, Result, anyhow, bail};
use nodekiln_host::{Settings, files};
use nodekiln_profiles::{
    ClusterFile, FileError,
    read::{Kind, Text},
};

const IDENTITY: &str = "NODEKILN_IDENTITY";

/// The file's recipients without their comments, in order.
pub(crate) fn recipients(file: &ClusterFile) -> Vec<String> {
    let stated = file.spec.secrets.iter().flat_map(|it| &it.get_ref().recipients);
    let mut keys = Vec::from_iter(stated.map(|key| bare(key.get_ref())));
    keys.sort();
    keys.dedup();
    keys
}

pub(crate) fn check_recipients(file: &ClusterFile) -> Vec<FileError> {
    let Some(sharing) = &file.spec.secrets else { return Vec::new() };
    let hint = "give what `age-keygen -y KEY` prints, or an `ssh-ed25519` or `ssh-rsa` public key";
    let keys = &sharing.get_ref().recipients;
    // The text is not repeated: it may be a private key.
    let unread = keys.iter().filter(|key| recipient(&bare(key.get_ref())).is_none());
    let faults = unread.map(|key| (key.span(), "this is no public key that age encrypts to"));
    let faults = faults.chain(keys.is_empty().then(|| (sharing.span(), "there is no recipient")));
    faults.map(|(at, cause)| file.text.error_at(at, cause).with_hint(hint)).collect()
}

fn bare(key: &str) -> String {
    let words = if key.trim_start().starts_with("ssh-") { 2 } else { 1 };
    Vec::from_iter(key.split_whitespace().take(words)).join(" ")
}

#[expect(deprecated, reason = "most people's keys are not post-quantum ones")]
fn recipient(key: &str) -> Option<Box<dyn Recipient>> {
    fn read<T: FromStr + Recipient + 'static>(key: &str) -> Option<Box<dyn Recipient>> {
        Some(Box::new(key.parse::<T>().ok()?))
    }

    (read::<age::pq::Recipient>(key).or_else(|| read::<age::x25519::Recipient>(key)))
        .or_else(|| read::<age::ssh::Recipient>(key))
}

/// As text, which survives git's conversion of line ends.
pub(crate) fn encrypt(bytes: &[u8], keys: &[String]) -> Result<Vec<u8>> {
    let armour = ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor)?;
    let mut writer = encryptor(keys)?.wrap_output(armour)?;
    writer.write_all(bytes)?;
    Ok(writer.finish()?.finish()?)
}

pub(crate) fn decrypt(path: &Path, settings: &Settings) -> Result<Vec<u8>> {
    let bytes = files::read_within(path, Kind::Generated.mib())
        .with_context(|| format!("cannot read {}", path.display()))?;
    let (mut plain, remedy) = (Vec::new(), "restore it from version control");
    let read = decryptor(&bytes[..], path, settings, remedy)?.read_to_end(&mut plain);
    read.map_err(|error| anyhow!("{} is damaged: {error}\nhint: {remedy}", path.display()))?;
    Ok(plain)
}

/// Writes a file that only its owner can read, encrypted if `file` has recipients. Says if it has.
pub fn seal(
    file: &ClusterFile,
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<bool> {
    let (mut draft, keys) = (
        files::draft(path, 0o600).with_context(|| format!("cannot write {}", path.display()))?,
        recipients(file),
    );
    if keys.is_empty() {
        write(&mut draft)?;
    } else {
        let mut writer = encryptor(&keys)?.wrap_output(&mut draft)?;
        write(&mut writer)?;
        writer.finish()?;
    }
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(!keys.is_empty())
}

/// Reads what [`seal`] wrote.
pub fn unseal(path: &Path, settings: &Settings) -> Result<Box<dyn Read>> {
    let mut file = BufReader::new(fs_err::File::open(path)?);
    Ok(match file.fill_buf()?.starts_with(b"age-encryption.org/") {
        true => Box::new(decryptor(file, path, settings, "use another copy")?),
        false => Box::new(file),
    })
}

fn encryptor(keys: &[String]) -> Result<Encryptor> {
    let keys: Vec<_> = keys
        .iter()
        .map(|key| recipient(key))
        .collect::<Option<_>>()
        .context("a recipient is no key")?;
    Ok(Encryptor::with_recipients(keys.iter().map(Box::as_ref))?)
}

/// `remedy` is the hint for a damaged file.
fn decryptor<R: Read>(
    input: R,
    path: &Path,
    settings: &Settings,
    remedy: &str,
) -> Result<impl Read + use<R>> {
    let shown = path.display();
    let key = settings.path(IDENTITY).with_context(|| {
        format!(
            "{shown} is encrypted\nhint: set {IDENTITY} to the file of your private key, age or SSH"
        )
    })?;
    let identities = identities(&key)?;
    let file = Decryptor::new_buffered(ArmoredReader::new(input));
    file.and_then(|it| it.decrypt(identities.iter().map(Box::as_ref))).map_err(|error| match error {
        DecryptError::NoMatchingKeys => anyhow!(
            "the key in {} does not open {shown}\n\
             hint: have a recipient add its public key to `recipients`, and run `nodekiln secrets rekey`",
            key.display()
        ),
        DecryptError::KeyDecryptionFailed => anyhow!("the passphrase of {} is wrong", key.display()),
        error => anyhow!("{shown} is damaged: {error}\nhint: {remedy}"),
    })
}

/// A key's passphrase is asked for on the terminal.
fn identities(path: &Path) -> Result<Vec<Box<dyn Identity>>> {
    let text = Text::load_as(path, Kind::Key).context(IDENTITY)?;
    let text = String::from_iter(text.as_str().trim().lines().flat_map(|line| [line.trim(), "\n"]));
    match (
        age::ssh::Identity::from_buffer(text.as_bytes(), Some(path.display().to_string())),
        IdentityFile::from_buffer(text.as_bytes()),
    ) {
        (Ok(age::ssh::Identity::Unsupported(_)), _) | (Err(_), Err(_)) => bail!(
            "{} holds no private key that age decrypts with\n\
             hint: set {IDENTITY} to a file from `age-keygen`, or an Ed25519 or RSA key of SSH",
            path.display()
        ),
        (Ok(key), _) => Ok(vec![Box::new(key.with_callbacks(UiCallbacks))]),
        (_, Ok(file)) => {
            Ok(file.into_identities()?.into_iter().map(|it| it as Box<dyn Identity>).collect())
        }
    }
}
