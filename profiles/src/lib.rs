//! Profile, lock and cluster files, and the built-in profiles.
