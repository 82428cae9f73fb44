//! The readers of what other programs write: bbolt databases, RPM headers and apt's descriptions.

#![no_main]
#![allow(dead_code)]

#[path = "../images/src/bake/bolt.rs"]
mod bolt;
#[path = "../images/src/os/deb/apt/control.rs"]
mod control;
#[path = "../images/src/os/rpm/file.rs"]
mod rpm;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    control::parse(&String::from_utf8_lossy(bytes));
    rpm::build_time(std::io::Cursor::new([&[0; 96], bytes].concat())).ok();

    // The meta pages have checksums, so the input takes the place of the root's page.
    let mut database = bolt::write(&bolt::Bucket::default()).unwrap();
    database.truncate(3 * 4096);
    database.extend(bytes);
    if let Ok(root) = bolt::read(&database) {
        assert_eq!(bolt::read(&bolt::write(&root).unwrap()).unwrap(), root);
    }
});
