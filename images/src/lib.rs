//! Locks profiles and bakes them into node images.
