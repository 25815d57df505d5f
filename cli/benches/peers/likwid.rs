//! Rates and run time against `likwid-bench`.

use std::process::Command;

use roofwatch_host::Tree;
use roofwatch_model::Unit;

use crate::{
    allowed_cpus,
    common::{roofwatch, succeeds},
    cores_word, measure, median, number_after, rounds, seconds_of,
};

/// The length of one of the peer's runs. Its own default, a second and more, gives the same rates.
const RUN_SECONDS: f64 = 0.25;

/// Each level's bytes for one thread, and whether the threads share them.
fn levels() -> [(&'static str, u64, bool); 4] {
    let topology = roofwatch_host::topology(&Tree::live()).unwrap();
    let l2 = topology.data_cache(allowed_cpus()[0], 2).and_then(|cache| cache.size_bytes).expect("an L2");
    [("l1", 24_000, false), ("l2", l2 / 2, false), ("l3", 8_000_000, true), ("dram", 1_000_000_000, true)]
}

/// Fills `{}` with each vector width that this CPU has.
fn kernels(patterns: &[&str]) -> Vec<String> {
    let has_avx512 = roofwatch_probes::Isa::best().name() == "avx512";
    let widths = &["avx", "avx512"][..1 + usize::from(has_avx512)];
    patterns.iter().flat_map(|pattern| widths.iter().map(|width| pattern.replace("{}", width))).collect()
}

fn likwid(kernel: &str, bytes: u64, threads: usize) -> Command {
    let mut command = Command::new("likwid-bench");
    command.args(["-t", kernel, "-W", &format!("N:{}kB:{threads}", bytes / 1000)]);
    command
}

fn race(metric: &str, all_cores: bool, patterns: &[&str], bytes: u64, is_shared: bool) {
    let threads = if all_cores { allowed_cpus().len() } else { 1 };
    let bytes = if is_shared { bytes } else { bytes * threads as u64 };
    let Some(first) = measure(metric, all_cores) else { return };
    let (label, per_byte) = match first.unit {
        Unit::BytesPerSecond => ("MByte/s:", 1.0),
        _ => ("MFlops/s:", 4.0),
    };
    let iterations = (RUN_SECONDS * first.value / per_byte / bytes as f64).max(10.0) as u64;
    let peer = |kernel: &str| {
        let output = succeeds(likwid(kernel, bytes, threads).args(["-i", &iterations.to_string()]));
        number_after(&output, label) * 1e6
    };
    let heats = kernels(patterns).into_iter().map(|kernel| (peer(&kernel), kernel));
    let (_, best) = heats.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    let round = |_| (measure(metric, all_cores).unwrap().value, peer(&best));
    let (ours, theirs): (Vec<f64>, Vec<f64>) = (0..rounds()).map(round).unzip();
    let (ours, theirs) = (median(ours), median(theirs));
    let [ours_text, theirs_text] = [ours, theirs].map(|value| first.unit.format(value));
    println!(
        "| {metric} | {} | {ours_text} | {theirs_text} {best} | {:.2} |",
        cores_word(all_cores),
        ours / theirs
    );
}

const HEADING: &str = "| Metric | Cores | roofwatch | likwid | Ratio |";

pub fn roofs() {
    println!("{HEADING}");
    for all_cores in [false, true] {
        race("flops.f64.peak", all_cores, &["peakflops_{}_fma"], 24_000, false);
        race("flops.f64.fma", all_cores, &["peakflops_{}_fma"], 24_000, false);
        race("flops.f32.fma", all_cores, &["peakflops_sp_{}_fma"], 24_000, false);
        for (level, bytes, is_shared) in levels() {
            race(&format!("bandwidth.{level}.read"), all_cores, &["load_{}"], bytes, is_shared);
        }
    }
}

pub fn stores() {
    println!("{HEADING}");
    // likwid calls the STREAM triad `stream`. Its `_mem` kernels store around the cache.
    let accesses = [
        ("write", ["store_{}", "store_mem_{}"]),
        ("copy", ["copy_{}", "copy_mem_{}"]),
        ("triad", ["stream_{}_fma", "stream_mem_{}"]),
    ];
    for (access, patterns) in accesses {
        for (level, bytes, is_shared) in levels() {
            let (metric, in_dram) = (format!("bandwidth.{level}.{access}"), level == "dram");
            for all_cores in [false, true].into_iter().take(1 + usize::from(in_dram)) {
                race(&metric, all_cores, &patterns[..1 + usize::from(in_dram)], bytes, is_shared);
            }
        }
    }
}

/// Whole cold processes: `measure --quick` against the peer's default runs for the same five figures.
pub fn time() {
    let widest = |pattern| kernels(&[pattern]).pop().unwrap();
    let loads = levels().map(|(_, bytes, _)| (widest("load_{}"), bytes));
    let (mut quick, mut whole, mut theirs) = (Vec::new(), Vec::new(), 0.0);
    for (kernel, bytes) in [(widest("peakflops_{}_fma"), 24_000)].into_iter().chain(loads) {
        quick.push(seconds_of(&mut roofwatch(&["measure", "--quick"])));
        whole.push(seconds_of(&mut roofwatch(&["measure"])));
        theirs += seconds_of(&mut likwid(&kernel, bytes, 1));
    }
    let quick = median(quick);
    println!("measure --quick {quick:.3} s, likwid {theirs:.1} s: {:.0} times faster", theirs / quick);
    println!("measure {:.2} s", median(whole));
}
