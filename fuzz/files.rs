//! The readers of cluster files, locks, add-ons' variables and single values.

#![no_main]

use nodekiln_profiles::{
    ByteSize, ClusterFile, KubernetesVersion, OciReference, VersionRequest, addon::template,
    cluster::SshAddress, lock::Lock, read::Text, url,
};

/// What is read must read the same once it is written.
macro_rules! round_trip {
    ($text:expr, $($type:ty),+) => {$(
        if let Ok(value) = $text.parse::<$type>() {
            assert_eq!(value.to_string().parse::<$type>().unwrap(), value);
        }
    )+};
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let line = text.lines().next().unwrap_or_default();
    round_trip!(line, ByteSize, KubernetesVersion, OciReference, SshAddress, VersionRequest);
    url::without_credentials(line);
    template::pieces(text).ok();
    let text = Text::new("a.toml", text);
    Lock::parse(&text).ok();
    ClusterFile::parse(text, None).iter().flat_map(ClusterFile::variants).for_each(drop);
});
