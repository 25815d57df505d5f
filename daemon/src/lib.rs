//! Schedules probes on a host and delivers the reports.
