//! Reads a machine: topology, facts, limits and counters.
