//! The wire protocol between daemon, collector and command line.
