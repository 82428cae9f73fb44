//! The readers of what other programs write: RPM headers and apt's descriptions.

#![no_main]
#![allow(dead_code)]

#[path = "../images/src/os/deb/apt/control.rs"]
mod control;
#[path = "../images/src/os/rpm/file.rs"]
mod rpm;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    control::parse(&String::from_utf8_lossy(bytes));
    rpm::build_time(std::io::Cursor::new([&[0; 96], bytes].concat())).ok();
});
