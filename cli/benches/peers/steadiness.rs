//! How far the figures move from run to run, and with a rival on the same core.

use roofwatch_model::Measurement;

use crate::{
    Figures, allowed_cpus,
    common::{BINARY, Process, roofwatch},
    cores_word, figures, median, on_cpu, rounds,
};

const MAIN_METRICS: [&str; 5] =
    ["clock.core", "flops.f*.peak", "flops.f*.fma", "bandwidth.*.read", "latency.*.read"];

fn only_main_metrics() -> impl Iterator<Item = &'static str> {
    ["measure"].into_iter().chain(MAIN_METRICS.into_iter().flat_map(|glob| ["--only", glob]))
}

fn column(runs: &[Figures], key: &(String, bool), of: fn(&Measurement) -> Option<f64>) -> Vec<f64> {
    runs.iter().filter_map(|run| of(run.get(key)?)).collect()
}

pub fn beside_a_busy_loop() {
    let cpu = allowed_cpus()[0];
    let run = || figures(on_cpu(cpu, BINARY).args(only_main_metrics()));
    let round = |_| {
        let idle = run();
        let _rival = Process::spawn(on_cpu(cpu, "sh").args(["-c", "while :; do :; done"]));
        (idle, run())
    };
    let (idle, busy): (Vec<_>, Vec<_>) = (0..3 * rounds()).map(round).unzip();
    println!("| Metric | Change beside a busy loop |");
    for key in idle[0].keys().filter(|(_, all_cores)| !all_cores) {
        let [idle, busy] = [&idle, &busy].map(|runs| median(column(runs, key, |m| Some(m.value))));
        println!("| {} | {:+.1}% |", key.0, 100.0 * (busy / idle - 1.0));
    }
}

/// The standard deviation over the mean.
fn variation(values: &[f64]) -> String {
    if values.len() < 2 {
        return String::new();
    }
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    format!("{:.2}%", 100.0 * (squares / (values.len() - 1) as f64).sqrt() / mean)
}

pub fn spread() {
    let runs: Vec<Figures> = (0..20).map(|_| figures(roofwatch(&[]).args(only_main_metrics()))).collect();
    println!("| Metric | Cores | Spread | Per cycle |");
    for key in runs[0].keys() {
        let (raw, per_cycle) = (column(&runs, key, |m| Some(m.value)), column(&runs, key, |m| m.per_cycle));
        println!("| {} | {} | {} | {} |", key.0, cores_word(key.1), variation(&raw), variation(&per_cycle));
    }
}
