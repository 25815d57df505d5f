//! `roofwatch topology`.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use roofwatch_host::Tree;
use roofwatch_model::{CacheType, CpuSet, Topology, format_bytes};
use roofwatch_render::table;
use serde::Serialize;

use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// Read a copy of another machine's proc/ and sys/ in this folder
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Summary<'a> {
    online_cpus: usize,
    cores: usize,
    packages: usize,
    numa_nodes: usize,
    core_kinds: usize,
    caches: Vec<Caches>,
    allowed_cpus: &'a CpuSet,
}

#[derive(Serialize)]
struct Caches {
    level: u8,
    r#type: CacheType,
    size_bytes: Option<u64>,
    instances: usize,
}

pub fn run(args: Args) -> Result<()> {
    let topology = roofwatch_host::topology(&Tree::new(args.root))?;
    let mut alike = BTreeMap::new();
    for cache in &topology.caches {
        *alike.entry((cache.level, cache.holds, cache.size_bytes)).or_insert(0) += 1;
    }
    let caches = alike.into_iter().map(|((level, r#type, size_bytes), instances)| Caches {
        level,
        r#type,
        size_bytes,
        instances,
    });
    let summary = Summary {
        online_cpus: topology.cpus.len(),
        cores: topology.cores(),
        packages: topology.packages(),
        numa_nodes: topology.nodes.len().max(1),
        core_kinds: topology.core_kinds(),
        caches: caches.collect(),
        allowed_cpus: &topology.allowed,
    };
    args.format.print(&summary, |summary| as_text(summary, &topology))
}

fn as_text(summary: &Summary<'_>, topology: &Topology) -> String {
    let size = |bytes: Option<u64>| bytes.map_or("unknown size".into(), format_bytes);
    let list = |cpus: &CpuSet| if cpus.is_empty() { "none".into() } else { cpus.to_string() };
    let mut rows = vec![
        ["cores".into(), summary.cores.to_string()],
        ["online CPUs".into(), format!("{} ({})", summary.online_cpus, topology.online())],
        ["allowed CPUs".into(), list(&topology.allowed)],
        ["isolated CPUs".into(), list(&topology.isolated)],
    ];
    let kinds = (0..summary.core_kinds as u8).filter(|_| summary.core_kinds > 1);
    rows.extend(kinds.map(|kind| {
        [format!("core kind {kind}"), format!("CPUs {}", topology.cpus_where(|cpu| cpu.kind == kind))]
    }));
    rows.extend(summary.caches.iter().map(|caches| {
        let holds = format!("{:?}", caches.r#type).to_lowercase();
        [format!("L{} {holds}", caches.level), format!("{} x {}", caches.instances, size(caches.size_bytes))]
    }));
    rows.extend(topology.nodes.iter().map(|node| {
        [format!("node {}", node.id), format!("{}, CPUs {}", size(node.memory_bytes), list(&node.cpus))]
    }));
    table(&["packages", &summary.packages.to_string()], rows.into_iter().map(Vec::from))
}
