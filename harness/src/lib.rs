//! Boots clusters in QEMU and runs scenarios on them.
