//! Schedules probes on a host and delivers the reports.

pub mod load;
pub mod uplink;
