//! The bake's search for secrets, beside one pass of grep.

use std::{io::Write, process::Command};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD as STANDARD};
use nodekiln_host::files;
use ring::digest::SHA512;

use super::{Comparison, Scratch};

const SIZE: usize = 5 << 30;

pub(super) fn compare(scratch: &Scratch) -> Result<Comparison> {
    // Text, since the search leaves a binary file at its first NUL.
    let line =
        |number: u32| STANDARD.encode(ring::digest::digest(&SHA512, &number.to_be_bytes())) + "\n";
    let block = String::from_iter((0..100_000).map(line));
    files::write(&scratch.path("root/var/large"), "no PRIVATE KEY is here\n")?;
    let mut large = fs_err::File::options().append(true).open(scratch.path("root/var/large"))?;
    (0..SIZE.div_ceil(block.len())).try_for_each(|_| large.write_all(block.as_bytes()))?;
    // Otherwise the kernel writes it back during the first side's turn.
    large.sync_all()?;
    files::write(&scratch.path("mirrors"), "mirror.example.com/debian\n")?;
    files::write(&scratch.path("none"), "")?;

    let script = format!(
        "root=$PWD/root\n{}check_hygiene $PWD/none $PWD/mirrors $PWD/none",
        nodekiln_images::HYGIENE
    );
    let time = |program, arguments: &[&str]| {
        scratch.time(Command::new(program).args(arguments).env("LC_ALL", "C.UTF-8"))
    };
    // With its output thrown away, grep would stop at the first match.
    let grep = || time("sh", &["-c", "grep -c 'PRIVATE KEY' root/var/large >count"]);
    grep()?;
    Ok(Comparison {
        work: "searching 5 GiB for secrets",
        beside: "grep -c",
        unit: "s",
        figures: [time("sh", &["-euc", &script])?, grep()?],
        target: 3.0,
    })
}
