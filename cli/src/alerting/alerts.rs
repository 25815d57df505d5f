//! `alerts`: lists them, or shows one in full.

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use roofwatch_model::alert::Alert;

use super::listing;
use crate::{fleet::CollectorArgs, output::Format};

const RECENT: SignedDuration = SignedDuration::from_hours(24);

#[derive(clap::Args)]
pub struct Args {
    /// Show this alert with its evidence and each host and metric in it
    id: Option<String>,
    /// Leave out those that ended in the last day
    #[arg(long, conflicts_with_all = ["id", "all"])]
    firing: bool,
    /// Add those that ended earlier, and those that a rollout took over
    #[arg(long, conflicts_with = "id")]
    all: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    collector: CollectorArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut alerts = args.collector.connect()?.alerts(!args.firing)?;
    if let Some(id) = &args.id {
        let alert = alerts.iter().find(|alert| alert.id == *id);
        let alert = alert
            .with_context(|| format!("there is no alert {id:?}; `roofwatch alerts --all` lists them"))?;
        return args.format.print(alert, listing::details);
    }
    let lately = Timestamp::now() - RECENT;
    let current =
        |alert: &Alert| alert.merged_into.is_none() && alert.resolved.is_none_or(|time| time >= lately);
    alerts.retain(|alert| args.all || current(alert));
    args.format.print(&alerts, |alerts| match &alerts[..] {
        [] => "No alerts.".to_owned(),
        [first, ..] => {
            format!("{}\n\n`roofwatch alerts {}` shows the evidence.", listing::table(alerts), first.id)
        }
    })
}
