//! Latency against lmbench, and the memory test against stressapptest.

use std::process::Command;

use serde_json::Value;

use crate::{
    allowed_cpus,
    common::{roofwatch, succeeds},
    measure, median, number_after, on_cpu, rounds,
};

/// Nanoseconds by MiB, from random chains with one link in each line.
fn lmbench() -> Vec<(f64, f64)> {
    let program = "/usr/lib/lmbench/bin/x86_64-linux-gnu/lat_mem_rd";
    let mut command = on_cpu(allowed_cpus()[0], program);
    // With huge pages, as roofwatch has them, no TLB miss is counted as the cache's latency.
    command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1").env("ENOUGH", "20000");
    let output = command.args(["-N", "3", "-t", "8", "64"]).output().expect("Debian's lmbench");
    let point = |line: &str| {
        let (size, nanos) = line.split_once(' ')?;
        Some((size.parse().ok()?, nanos.parse().ok()?))
    };
    String::from_utf8_lossy(&output.stderr).lines().filter_map(point).collect()
}

pub fn latency() {
    let metrics = ["latency.l1.read", "latency.l2.read", "latency.l3.read"];
    let round = |_| (metrics.map(|metric| measure(metric, false).unwrap()), lmbench());
    let runs: Vec<_> = (0..rounds()).map(round).collect();
    println!("| Metric | Set | roofwatch | lmbench | Ratio |");
    for (level, metric) in metrics.iter().enumerate() {
        // The variant ends with the working set, as in `avx512.v1.512k`.
        let set = runs[0].0[level].variant.rsplit('.').next().unwrap().to_owned();
        let mebibytes = number_after(&set, "") / 1024.0;
        let distance = |point: &&(f64, f64)| (point.0 / mebibytes).ln().abs();
        let nearest =
            |curve: &[(f64, f64)]| curve.iter().min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap().1;
        let ours = median(runs.iter().map(|(ours, _)| ours[level].value * 1e9));
        let theirs = median(runs.iter().map(|(_, curve)| nearest(curve)));
        println!("| {metric} | {set} | {ours:.2} ns | {theirs:.2} ns | {:.2} |", ours / theirs);
    }
}

pub fn memtest() {
    println!("| Threads, 1 GiB | roofwatch | stressapptest | Ratio |");
    for threads in [1, allowed_cpus().len()].map(|threads| threads.to_string()) {
        let round = |_| {
            let ours =
                succeeds(&mut roofwatch(&["memtest", "--size", "1GiB", "--json", "--threads", &threads]));
            let ours: Value = serde_json::from_str(&ours).unwrap();
            let theirs =
                succeeds(Command::new("stressapptest").args(["-M", "1024", "-s", "2", "-m", &threads]));
            // It counts each byte once as read and once as written.
            let theirs = number_after(theirs.split_once("Stats: Memory Copy:").unwrap().1, " at ") / 2.0;
            let ours = ours["bytes_verified"].as_f64().unwrap() / ours["seconds"].as_f64().unwrap();
            (ours / 1e9, theirs * f64::from(1 << 20) / 1e9)
        };
        let (ours, theirs): (Vec<f64>, Vec<f64>) = (0..rounds()).map(round).unzip();
        let (ours, theirs) = (median(ours), median(theirs));
        println!("| {threads} | {ours:.1} GB/s | {theirs:.1} GB/s | {:.2} |", ours / theirs);
    }
}
