//! `roofwatch roofline`.

use anyhow::Result;
use roofwatch_model::{Roof, metric};

use super::CollectorArgs;
use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    host: String,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    collector: CollectorArgs,
}

pub fn run(args: Args) -> Result<()> {
    let roofline = args.collector.connect()?.roofline(&args.host)?;
    let row = |roof: &Roof| vec![roof.metric.to_string(), metric::unit(&roof.metric).format(roof.value)];
    args.format.print(&roofline, |line| {
        roofwatch_render::table(&["ROOF", ">VALUE"], line.all_cores.roofs.iter().map(row))
    })
}
