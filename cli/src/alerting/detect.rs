//! `detect`: backtests the detectors on a file of series.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::Context;
use roofwatch_model::alert::Alert;

use super::{SettingsFile, listing, read_text, series_file};
use crate::{
    output::inert,
    output::{self, Format},
};

#[derive(clap::Args)]
pub struct Args {
    /// A table with the columns time, host, class, metric and value, in any row order; - reads stdin
    #[arg(value_name = "FILE.csv")]
    file: PathBuf,
    /// Print one row for each host and metric in each alert
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    settings: SettingsFile,
    #[command(flatten)]
    spelling: series_file::Spelling,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let settings = args.settings.load()?;
    let file = series_file::read(&read_text(&args.file)?, args.spelling);
    let file = file.with_context(|| args.file.display().to_string())?;
    if let Some((rows, line)) = file.skipped {
        eprintln!(
            "roofwatch: rows left out for having no value above zero: {rows}, the first on line {line}"
        );
    }
    let (values, hosts) = (file.table.values(), file.table.hosts());
    let alerts = file.table.replay(settings);
    if args.csv {
        return output::print(&rows(&alerts)?);
    }
    args.format.print(&alerts, |alerts| {
        let table = if alerts.is_empty() { String::new() } else { listing::table(alerts) + "\n\n" };
        format!("{table}Values: {values}. Hosts: {hosts}. Alerts: {}.", alerts.len())
    })
}

fn rows(alerts: &[Alert]) -> anyhow::Result<String> {
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(["host", "metric", "onset_time", "fired_time", "alert", "kind", "severity", "drop"])?;
    for alert in alerts {
        let mut seen = BTreeSet::new();
        let mut members: Vec<_> = alert.members.iter().collect();
        members.sort_by_key(|member| (member.joined, &member.host, &member.metric));
        for member in members.into_iter().filter(|member| seen.insert((&member.host, &member.metric))) {
            out.write_record([
                inert(&member.host).into_owned(),
                inert(member.metric.as_deref().unwrap_or_default()).into_owned(),
                member.onset.to_string(),
                member.joined.to_string(),
                alert.id.clone(),
                alert.kind.to_string(),
                alert.severity.to_string(),
                member.drop.map(|drop| format!("{drop:.4}")).unwrap_or_default(),
            ])?;
        }
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}
