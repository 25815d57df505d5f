//! `roofwatch measure`.

use std::{collections::BTreeSet, fs, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, bail};
use roofwatch_inspect::{Depth, Derived, Inspection};
use roofwatch_model::{Measurement, Place, Snapshot, Unit, facts};
use roofwatch_render::{plot, printable, roofline_charts, roofline_plot, svg, table};

use super::progress::with_progress;
use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// Only f64 peak and the read bandwidth of each level, on one core
    #[arg(long, conflicts_with = "full")]
    quick: bool,
    /// Add curves over size, load, threads and time, and the node and core matrices (about 20 s at full load)
    #[arg(long)]
    full: bool,
    /// Only metrics that match, such as 'flops.*'; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,
    /// Also draw the roofline, and the curves of --full, into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let depth = match (args.quick, args.full) {
        (true, _) => Depth::Quick,
        (_, true) => Depth::Full,
        _ => Depth::Default,
    };
    let inspection = with_progress(|progress| roofwatch_inspect::measure(depth, &args.only, progress))?;
    // The figures are printed even if the picture cannot be saved, and the other way round.
    let saved = args.svg.map_or(Ok(()), |path| {
        let curves = inspection.curves.iter().flat_map(|curves| curves.figures());
        let figures: Vec<_> = inspection.roofline.iter().flat_map(roofline_charts).chain(curves).collect();
        if figures.is_empty() {
            bail!("a roofline needs flops.f64.peak and bandwidth.dram.read; add them with --only");
        }
        fs::write(&path, svg(&figures)).with_context(|| format!("cannot write {}", path.display()))
    });
    args.format.print(&inspection, as_text).and(saved)?;
    Ok(ExitCode::from(u8::from(!inspection.snapshot.findings.is_empty())))
}

fn as_text(inspection: &Inspection) -> String {
    let Inspection { snapshot, roofline, derived, curves } = inspection;
    let missing = snapshot.missing.iter().chain(&derived.missing);
    let missing: Vec<_> =
        missing.map(|missing| vec![missing.metric.to_string(), missing.reason.clone()]).collect();
    let mut parts = vec![heading(snapshot), values(&snapshot.measurements), derived_figures(derived)];
    parts.extend((!missing.is_empty()).then(|| table(&["NOT MEASURED", "REASON"], missing)));
    parts.extend(curves.iter().flat_map(|curves| curves.figures()).map(|figure| plot(&figure)));
    parts.extend(curves.iter().map(|curves| curves.summary()));
    parts.extend(roofline.iter().map(roofline_plot));
    parts.extend(
        snapshot.findings.iter().map(|f| format!("FAULT in {} at {}: {}", f.metric, f.place, f.detail)),
    );
    parts.iter().map(|part| part.trim_end()).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

pub fn heading(snapshot: &Snapshot) -> String {
    let fact = |key| snapshot.facts.get(key).map_or("unknown", String::as_str);
    let kernels = roofwatch_probes::Isa::best().name();
    printable(&format!(
        "{}: {}, CPUs {}, {kernels} kernels",
        snapshot.host,
        fact(facts::CPU_MODEL),
        fact(facts::CPUS_ALLOWED)
    ))
}

/// A row for each metric and a column for each place. Nodes have one metric only, so they get rows.
fn values(measurements: &[Measurement]) -> String {
    let (on_nodes, others): (Vec<_>, Vec<_>) =
        measurements.iter().partition(|m| matches!(m.place, Place::Node(_)));
    let places: BTreeSet<Place> = others.iter().map(|m| m.place).collect();
    let titles = places.iter().flat_map(|place| match place {
        Place::Core(_) => vec![format!(">{}", place.to_string().to_uppercase()), ">IN CYCLES".into()],
        _ => vec![">ALL CORES".into()],
    });
    let titles: Vec<String> = ["METRIC".into()].into_iter().chain(titles).collect();
    let row = |name: String, found: &dyn Fn(Place) -> Option<Measurement>| {
        let cells = places.iter().flat_map(|&place| {
            let cells = found(place).map_or_else(Default::default, |m| [amount(&m), in_cycles(&m)]);
            cells.into_iter().take(if place == Place::Host { 1 } else { 2 })
        });
        [name].into_iter().chain(cells).collect()
    };
    let rows = others.chunk_by(|a, b| a.metric == b.metric).map(|same| {
        row(same[0].metric.to_string(), &|place| same.iter().find(|m| m.place == place).map(|&m| m.clone()))
    });
    let node_rows = on_nodes.iter().map(|&m| {
        row(format!("{} on {}", m.metric, m.place), &|place| (place == Place::Host).then(|| m.clone()))
    });
    if others.is_empty() {
        String::new()
    } else {
        table(&titles.iter().map(String::as_str).collect::<Vec<_>>(), rows.chain(node_rows))
    }
}

fn amount(m: &Measurement) -> String {
    if m.unit == Unit::Ratio { format!("{:.1}%", m.value * 100.0) } else { m.unit.format(m.value) }
}

fn in_cycles(m: &Measurement) -> String {
    let unit = if m.unit == Unit::Seconds { " cycles" } else { " /cycle" };
    m.per_cycle.map(|value| Unit::Ratio.format(value) + unit).unwrap_or_default()
}

fn derived_figures(derived: &Derived) -> String {
    let rate = |bytes: f64| Unit::BytesPerSecond.format(bytes);
    let mut rows: Vec<Vec<String>> = Vec::new();
    for e in &derived.against_theory {
        let share = format!(
            "{:.0}% of the theoretical {}",
            100.0 * e.measured / e.theoretical,
            e.unit.format(e.theoretical)
        );
        rows.push(vec![format!("{} at {}", e.metric, e.place), share]);
    }
    rows.extend(derived.memory_bus.iter().map(|bus| {
        let (bound, speed) =
            (if bus.channels_known { "" } else { "at most " }, bus.transfers_per_second / 1e6);
        vec![
            "memory bus".into(),
            format!(
                "{bound}{} x {} bits x {speed} MT/s = {}",
                bus.channels,
                bus.data_bits,
                rate(bus.throughput)
            ),
        ]
    }));
    rows.extend(derived.pcie.iter().map(|link| {
        let most = link
            .most_throughput
            .filter(|&most| most > link.throughput)
            .map(|most| format!(", capable of {}", rate(most)));
        let now = format!(
            "{} lanes x {} GT/s = {}",
            link.lanes,
            link.transfers_per_second / 1e9,
            rate(link.throughput)
        );
        vec![format!("PCIe {} ({})", link.device, link.class), now + &most.unwrap_or_default()]
    }));
    for (name, time) in
        [("reading all memory", derived.read_sweep_time), ("writing all memory", derived.write_sweep_time)]
    {
        rows.extend(time.map(|time| vec![name.into(), Unit::Seconds.format(time)]));
    }
    if rows.is_empty() { String::new() } else { table(&["DERIVED", "VALUE"], rows) }
}
