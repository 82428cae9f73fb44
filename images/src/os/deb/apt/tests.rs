use nodekiln_profiles::{Sha256Digest, repository::SigningKey};
use tempfile::TempDir;

use super::*;
use crate::testing::{Mirror, Reply};

/// The fixture is a suite signed by a key that was made for it and thrown away.
const KEY: &str = include_str!("../fixture/key.asc");
const INDEX: &str = include_str!("../fixture/Packages");

fn resolve(keys: &'static str, index: &str, name: &str) -> Result<Vec<Package>> {
    let mirror = Mirror::serve([
        ("dists/test/InRelease", vec![Reply::Body(include_str!("../fixture/InRelease").into())]),
        ("dists/test/main/binary-amd64/Packages", vec![Reply::Body(index.into())]),
    ]);
    let folder = tempfile::tempdir()?;
    let source = Source {
        repository: Repository::Debian,
        key: SigningKey::armoured(keys),
        selection: "test main".into(),
    };
    let mut mirrors = mirror.mirrors();
    let with_password = Url::new(&mirror.url.replace("//", "//me:secret@"));
    mirrors.chosen.insert(Repository::Debian, with_password);
    Apt::update(&[source], folder.path(), &mirrors, Timestamp::UNIX_EPOCH, &Settings::default())?
        .for_system(&["?essential", "apt"])
        .resolve(&[name.to_owned()].into(), &[])
}

fn failure(keys: &'static str, index: &str, name: &str) -> String {
    let error = format!("{:#}", resolve(keys, index, name).unwrap_err());
    assert!(!error.contains("secret"), "{error}");
    error
}

#[test]
fn dependencies_and_essentials_are_pinned_without_recommendations() {
    let mut packages = resolve(KEY, INDEX, "web").unwrap();
    packages.sort_by(|a, b| a.name.cmp(&b.name));
    let lines = packages.iter().map(|it| {
        assert_eq!((it.sha256, it.size), (Sha256Digest::of(&it.name), it.name.len() as u64));
        format!("{} {} {} bootstrap={}", it.name, it.version, it.path, it.bootstrap)
    });
    insta::assert_snapshot!(Vec::from_iter(lines).join("\n"), @r"
apt 3.0 pool/main/apt_3.0_amd64.deb bootstrap=true
base 1.0 pool/main/base_1.0_amd64.deb bootstrap=true
libbase 1.0 pool/main/libbase_1.0_amd64.deb bootstrap=true
libweb 2:1.4+dfsg-1~rc1 pool/main/libweb_1.4+dfsg-1~rc1_amd64.deb bootstrap=false
web 1.0 pool/main/web_1.0_amd64.deb bootstrap=false
");
}

#[test]
fn an_unknown_package_is_named_and_is_no_pattern() {
    let error = failure(KEY, INDEX, "w.b");
    assert!(error.contains("Unable to locate package w.b"), "{error}");
}

#[test]
fn a_foreign_signature_or_a_changed_index_is_refused() {
    let error = failure(include_str!("../keys/debian13.asc"), INDEX, "web");
    assert!(error.contains("is not signed"), "{error}");
    let error = failure(KEY, &INDEX.replace("Size: 3", "Size: 4"), "web");
    assert!(error.contains("Hash Sum mismatch"), "{error}");
}

/// Like NVIDIA's for its toolkit, its `InRelease` lists only SHA-512 and is dated 2018. Like one for
/// CUDA, its key is self-signed with SHA-1, which matters where apt verifies with sqv.
fn update_flat(release: &str) -> Result<(TempDir, Apt)> {
    let body = |text: &str| vec![Reply::Body(text.into())];
    let mirror = Mirror::serve([
        ("./InRelease", body(release)),
        ("./Packages", body(include_str!("../fixture/flat/Packages"))),
    ]);
    let (folder, repository): (_, Repository) = (tempfile::tempdir()?, "toolkit".parse()?);
    let mut mirrors = mirror.mirrors();
    mirrors.chosen.insert(repository.clone(), Url::new(&mirror.url));
    let key = SigningKey::armoured(include_str!("../fixture/flat/key.asc"));
    let source = Source { repository, key, selection: "./".into() };
    let apt = Apt::update(
        &[source],
        folder.path(),
        &mirrors,
        Timestamp::UNIX_EPOCH,
        &Settings::default(),
    )?;
    Ok((folder, apt))
}

#[test]
fn an_index_that_is_signed_by_sha512_and_an_old_key_gives_sha256_pins() {
    let (_folder, apt) = update_flat(include_str!("../fixture/flat/InRelease")).unwrap();
    let package = apt.newest("toolkit").unwrap();
    assert_eq!(
        (package.path.as_str(), package.sha256),
        ("toolkit_1.20.0-1_amd64.deb", Sha256Digest::of("1.20.0-1"))
    );
}

#[test]
fn a_skipped_index_is_an_error_and_an_empty_one_is_not() {
    update_flat(include_str!("../fixture/flat/InRelease.empty")).unwrap();
    let error = update_flat(include_str!("../fixture/flat/InRelease.unlisted")).err().unwrap();
    insta::assert_snapshot!(error, @r"
    the repository `toolkit` has no index of amd64 packages for `./`
    hint: check its address, and its `suite` and `components` in the profile
    ");
}

#[test]
fn sha1_does_not_do_for_the_signature_of_an_index() {
    let error = update_flat(include_str!("../fixture/flat/InRelease.sha1")).err().unwrap();
    assert!(format!("{error:#}").contains("is not signed"), "{error:#}");
}
