//! Detectors and the naming of causes, with no I/O and no clock.
