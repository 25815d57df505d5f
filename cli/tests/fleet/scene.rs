//! A small made-up fleet in which one host has lost a DIMM, for the tests of what operators see.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use roofwatch_model::{Measurement, Place, Report, facts, fleet::COLUMNS, metric};

use crate::{
    common::{Collector, eventually},
    rig::{Bare, list},
};

pub const MARKUP: &str = "<b/id=injected>\"'&</td><script>document.title='run'</script>";
const MINUTES: u64 = 150;
const FAULT_AT: u64 = 110;
const CPUS: u32 = 8;
/// In the order of the columns, for a clock of 3 GHz.
const VALUES: [f64; 10] = [3e9, 48.0, 127.0, 63.0, 2.1e10, 1.2e-7, 520.0, 1.7, 1.15e12, 1.4e11];

pub struct Scene {
    /// They count as connected while these live.
    _hosts: Vec<Bare>,
    pub alert: String,
}

/// A fixed number near 1 for each seed.
fn wobble(seed: (&str, usize, u64), reach: f64) -> f64 {
    let digest = roofwatch_proto::secret::short_digest(format!("{seed:?}").as_bytes());
    1.0 + reach * ((digest % 1000 + (digest >> 20) % 1000) as f64 / 1000.0 - 1.0)
}

fn report(name: &str, model: &str, label: &str, minute: u64, is_broken: bool) -> Report {
    let clock = VALUES[0]
        * wobble((model, 0, 0), 0.2)
        * wobble((name, 0, 0), 0.015)
        * wobble((name, 0, minute), 0.004);
    let mut measurements = Vec::new();
    for (index, (column, typical)) in COLUMNS.iter().zip(VALUES).enumerate() {
        let (place, threads) =
            if column.scope == "host" { (Place::Host, CPUS) } else { (Place::Core(minute as u32 % CPUS), 1) };
        let noise = if column.per_cycle { 0.002 } else { 0.012 };
        let level = typical * wobble((name, index, 0), noise) * wobble((name, index, minute), noise);
        let value = match () {
            _ if index == 0 => clock,
            _ if column.per_cycle && metric::lower_is_better(column.metric) => level / clock,
            _ if column.per_cycle => level * clock,
            _ if threads > 1 && column.metric == metric::PEAK => level * clock / VALUES[0],
            _ if threads > 1 && is_broken => level * 0.76,
            _ => level,
        };
        let per_cycle = column.per_cycle.then_some(level);
        measurements.push(Measurement {
            threads,
            per_cycle,
            ..Measurement::new(column.metric, place, value)
        });
    }
    let whole = measurements[COLUMNS.len() - 1].value / if is_broken { 0.76 } else { 1.0 };
    for (node, share) in [(0, 0.5), (1, if is_broken { 0.26 } else { 0.5 })] {
        measurements.push(Measurement {
            threads: CPUS / 2,
            ..Measurement::new(metric::DRAM_READ, Place::Node(node), whole * share)
        });
    }
    let facts = [
        (facts::CPU_MODEL, model.to_owned()),
        (facts::CORES, CPUS.to_string()),
        (facts::CPUS_ALLOWED, format!("0-{}", CPUS - 1)),
        (facts::KERNEL_CMDLINE, format!("quiet {label}")),
        (facts::MEMORY_TOTAL, (if is_broken { 224u64 } else { 256 } << 30).to_string()),
    ];
    Report {
        time: Timestamp::now() - SignedDuration::from_mins((MINUTES - minute) as i64),
        interval: Duration::from_secs(60),
        measurements,
        facts: facts.map(|(key, value)| (key.to_owned(), value)).into(),
        labels: [("rack".to_owned(), label.to_owned())].into(),
        ..Default::default()
    }
}

impl Scene {
    /// `web-1` to `web-9` and `db-1` to `db-6`, the odd ones in rack r1, and one more that breaks.
    pub fn play(collector: &Collector, broken: &str, its_rack: &str) -> Self {
        let named = |role: &'static str, model, count| {
            (1..=count).map(move |n| (format!("{role}-{n}"), model, ["r0", "r1"][n % 2]))
        };
        let hosts = named("web", "Made-up processor A", 9).chain(named("db", "Made-up processor B", 6));
        let play = |(name, model, rack): (String, &str, &str)| {
            let secret = roofwatch_proto::secret::new_secret();
            let mut host = Bare::attach(collector, &name, &secret, collector.token("join")).unwrap();
            let report =
                |minute| (minute, report(&name, model, rack, minute, name == broken && minute >= FAULT_AT));
            assert_eq!(host.send((1..=MINUTES).map(report)), "");
            host
        };
        let hosts = hosts.chain([(broken.to_owned(), "Made-up processor A", its_rack)]).map(play).collect();
        let alert = eventually("the lost DIMM has its alert", || {
            let alerts = list(collector.try_query(&["alerts"])?);
            let alert =
                alerts.iter().find(|alert| alert["drop"].is_number() && alert["announced"].is_object())?;
            Some(alert["id"].as_str()?.to_owned())
        });
        Self { _hosts: hosts, alert }
    }
}
