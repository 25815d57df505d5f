//! Safe wrappers for affinity, mappings and process control.
