//! Event counts of the watched CPUs, through perf-event.

use std::{io, time::Instant};

use perf_event::{
    Builder, CountAndTime, Counter,
    events::{Event, Hardware, Software},
};
use roofwatch_model::{CpuSet, Measurement, Missing, Place};

use crate::tree::{Tree, number};

pub type Reading = Result<Measurement, Missing>;

/// A file, and the label of a line in it.
type Total = (&'static str, &'static str);

/// Each with the total in `/proc` that stands in for it, for the whole host, where perf-event is denied.
const SOFTWARE: [(&str, Software, Option<Total>); 3] = [
    ("counters.context_switches", Software::CONTEXT_SWITCHES, Some(("proc/stat", "ctxt"))),
    ("counters.migrations", Software::CPU_MIGRATIONS, None),
    ("counters.page_faults", Software::PAGE_FAULTS, Some(("proc/vmstat", "pgfault"))),
];
const HARDWARE: [&str; 3] = ["counters.cycles", "counters.instructions", "counters.ipc"];
/// Of the loop against which the hardware counters are checked.
const ROUNDS: u64 = 20_000;

/// Software events take no hardware counter, so they stay open.
pub struct Counters {
    root: Tree,
    events: [Result<Vec<Counter>, String>; 3],
    totals: [Option<u64>; 3],
    since: Instant,
}

fn on_cpu(event: impl Into<Event>, cpu: u32) -> Builder<'static> {
    let mut builder = Builder::new().kind(event).any_pid().one_cpu(cpu as usize);
    builder.include_kernel().include_hv();
    builder
}

fn enabled(builder: Builder<'_>) -> io::Result<Counter> {
    let mut counter = builder.build()?;
    counter.enable().map(|()| counter)
}

fn explain(root: &Tree, error: &io::Error) -> String {
    let paranoid = root.parse::<i8>("proc/sys/kernel/perf_event_paranoid");
    match (error.kind(), paranoid) {
        (io::ErrorKind::NotFound | io::ErrorKind::Unsupported, _) => {
            "no PMU: this machine has no hardware counters".into()
        }
        // Levels 3 and 4 are Debian's and Ubuntu's own, and their check knows only CAP_SYS_ADMIN.
        (io::ErrorKind::PermissionDenied, Some(3..)) => {
            "perf_event_paranoid is above 2; set it to 2 and give roofwatch CAP_PERFMON".into()
        }
        (io::ErrorKind::PermissionDenied, _) => "counting other programs' events needs CAP_PERFMON".into(),
        _ => format!("perf_event_open failed: {error}"),
    }
}

fn rate(metric: &str, value: f64) -> Reading {
    Ok(Measurement::new(metric, Place::Host, value))
}

impl Counters {
    pub fn open(root: &Tree, cpus: &CpuSet) -> Self {
        // If the limit stays too low, the opening fails and says so.
        let _ = roofwatch_sys::process::allow_open_files(1024 + 5 * cpus.len() as u64);
        let events = SOFTWARE.map(|(_, event, _)| {
            let counters: io::Result<_> = cpus.iter().map(|cpu| enabled(on_cpu(event, cpu))).collect();
            counters.map_err(|error| explain(root, &error))
        });
        let mut counters = Self { root: root.clone(), events, totals: [None; 3], since: Instant::now() };
        let _first_totals = counters.rates();
        counters
    }

    /// Events per second since the last call.
    pub fn rates(&mut self) -> [Reading; 3] {
        let seconds = std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        std::array::from_fn(|index| {
            let (metric, _, stand_in) = SOFTWARE[index];
            let total = match &mut self.events[index] {
                Ok(counters) => counters.iter_mut().map(|counter| counter.read().ok()).sum(),
                Err(_) => stand_in.and_then(|(file, key)| number(&self.root.text(file)?, key)),
            };
            let before = std::mem::replace(&mut self.totals[index], total);
            match (total.zip(before).and_then(|(now, before)| now.checked_sub(before)), &self.events[index]) {
                (Some(count), _) => rate(metric, count as f64 / seconds),
                (None, Err(reason)) => Err(Missing::unavailable(metric, reason)),
                (None, Ok(_)) => Err(Missing::skipped(metric, "the counter was reset")),
            }
        })
    }
}

/// Cycles and instructions for a short while. The counters are never pinned, and are released at the end.
pub struct HardwareWindow {
    pairs: Result<Vec<[Counter; 2]>, String>,
}

impl HardwareWindow {
    pub fn open(root: &Tree, cpus: &CpuSet) -> Self {
        let pair = |cpu| {
            Ok([enabled(on_cpu(Hardware::CPU_CYCLES, cpu))?, enabled(on_cpu(Hardware::INSTRUCTIONS, cpu))?])
        };
        let pairs = counts_a_known_loop().and_then(|()| cpus.iter().map(pair).collect::<io::Result<_>>());
        Self { pairs: pairs.map_err(|error| explain(root, &error)) }
    }

    pub fn close(self) -> [Reading; 3] {
        // Each counter has its own span: opening them all takes a large host a while.
        let total = |pairs: &mut [[Counter; 2]], event: usize| -> Option<f64> {
            let scaled = |pair: &mut [Counter; 2]| {
                let read = pair[event].read_count_and_time().ok().filter(|read| read.time_running > 0)?;
                Some(read.count as f64 * 1e9 / read.time_running as f64)
            };
            pairs.iter_mut().map(scaled).sum::<Option<f64>>().filter(|&count| count > 0.0)
        };
        match self.pairs.map(|mut pairs| total(&mut pairs, 0).zip(total(&mut pairs, 1))) {
            Ok(Some((cycles, instructions))) => {
                let values = [cycles, instructions, instructions / cycles];
                std::array::from_fn(|index| rate(HARDWARE[index], values[index]))
            }
            Ok(None) => {
                HARDWARE.map(|metric| Err(Missing::skipped(metric, "other programs hold every counter")))
            }
            Err(reason) => HARDWARE.map(|metric| Err(Missing::unavailable(metric, &reason))),
        }
    }
}

/// Some virtual PMUs open and run, but count nonsense.
fn counts_a_known_loop() -> io::Result<()> {
    for event in [Hardware::INSTRUCTIONS, Hardware::CPU_CYCLES] {
        let mut counter = enabled(Builder::new().kind(event))?;
        (0..ROUNDS).for_each(|round| _ = std::hint::black_box(round));
        if !is_plausible(counter.read_count_and_time()?) {
            return Err(io::Error::other("the PMU miscounts a loop of known length"));
        }
    }
    Ok(())
}

/// A round takes at least a fraction of a cycle. A counter that did not run throughout, because it was
/// shared or on the other kind of core, may have counted less.
fn is_plausible(read: CountAndTime) -> bool {
    read.count < 1000 * ROUNDS && (read.count >= ROUNDS / 8 || read.time_running < read.time_enabled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_and_switches_are_counted_with_or_without_privilege() {
        let root = Tree::live();
        let mut counters = Counters::open(&root, &crate::allowed_cpus(&root).unwrap().1);
        let start = Instant::now();
        let mut memory =
            roofwatch_sys::Mapping::new(1000 * roofwatch_sys::page_size(), roofwatch_sys::Pages::Small)
                .unwrap();
        memory.words().fill(1);
        (0..20).for_each(|_| std::thread::sleep(std::time::Duration::from_millis(1)));
        let [switches, _, faults] =
            counters.rates().map(|reading| reading.map(|m| m.value * start.elapsed().as_secs_f64()));
        assert!(switches.unwrap() >= 10.0 && faults.unwrap() >= 500.0);
    }

    #[test]
    fn a_pmu_that_counts_nonsense_is_not_trusted() {
        let trusted =
            |count, time_running| is_plausible(CountAndTime { count, time_enabled: 10, time_running });
        assert!(trusted(4 * ROUNDS, 10) && trusted(0, 0));
        assert!(!trusted(0, 10) && !trusted(1 << 47, 10) && !trusted(1 << 47, 5));
    }
}
