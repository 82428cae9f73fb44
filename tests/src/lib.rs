//! The built-in scenarios and their snapshots.
