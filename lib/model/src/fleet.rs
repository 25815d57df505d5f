//! The few figures by which a whole fleet is shown.

use serde::{Deserialize, Serialize};

use crate::{Unit, metric};

/// One figure that every host has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Column {
    pub title: &'static str,
    pub metric: &'static str,
    /// `core` or `host`.
    pub scope: &'static str,
    /// Taken per cycle, so that a lower clock shows in one column only.
    pub per_cycle: bool,
}

const fn column(title: &'static str, metric: &'static str, scope: &'static str, per_cycle: bool) -> Column {
    Column { title, metric, scope, per_cycle }
}

/// Stored levels are in this order, so columns are only ever added at the end.
pub const COLUMNS: [Column; 10] = [
    column("Clock", metric::CLOCK, "core", false),
    column("f64 peak", metric::PEAK, "core", true),
    column("L1 read", "bandwidth.l1.read", "core", true),
    column("L2 read", "bandwidth.l2.read", "core", true),
    column("DRAM read", metric::DRAM_READ, "core", false),
    column("DRAM latency", "latency.dram.read", "core", false),
    column("System call", "latency.syscall", "core", true),
    column("Store forward", "latency.store_forward", "core", true),
    column("All-core peak", metric::PEAK, "host", false),
    column("All-core DRAM", metric::DRAM_READ, "host", false),
];

impl Column {
    pub fn position(metric: &str, scope: &str) -> Option<usize> {
        COLUMNS.iter().position(|column| column.metric == metric && column.scope == scope)
    }

    pub fn format(&self, value: f64) -> String {
        match (self.per_cycle, metric::unit(self.metric)) {
            (false, unit) => unit.format(value),
            (true, Unit::Seconds) => Unit::Ratio.format(value) + " cycles",
            (true, _) => Unit::Ratio.format(value) + " /cycle",
        }
    }
}

/// The median of a series' last few values, and what the detectors hold them against.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Level {
    pub now: f32,
    pub baseline: f32,
}

pub type Levels = [Option<Level>; COLUMNS.len()];

/// One hardware class, as `roofwatch fleet` shows it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClassSummary {
    pub class: String,
    pub hosts: usize,
    /// Hosts with a warning or a critical alert.
    pub alerting: usize,
    pub figures: Vec<Distribution>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Distribution {
    pub metric: String,
    pub scope: String,
    pub per_cycle: bool,
    pub median: f64,
    pub slowest: f64,
    pub slowest_host: String,
}
