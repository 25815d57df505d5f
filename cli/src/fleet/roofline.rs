//! `roofwatch roofline`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use roofwatch_render::{roofline_svg, roofline_text};

use super::CollectorArgs;
use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// As `roofwatch hosts` lists it
    host: String,
    /// Also draw it into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    collector: CollectorArgs,
}

pub fn run(args: Args) -> Result<()> {
    let roofline = args.collector.connect()?.roofline(&args.host)?;
    if let Some(path) = args.svg {
        fs::write(&path, roofline_svg(&roofline))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    args.format.print(&roofline, roofline_text)
}
