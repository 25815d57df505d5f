//! Schedules probes on a host and delivers the reports.

pub mod uplink;
