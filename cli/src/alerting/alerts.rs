//! `alerts`: lists them, or shows one in full.

use std::{cmp::Reverse, collections::HashSet};

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use roofwatch_model::alert::Alert;

use super::listing;
use crate::{
    fleet::{CollectorArgs, Filter, span::parse_time},
    output::Listing,
};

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
    /// Only those on hosts that match a name, a glob, or a term such as rack=r12; may be repeated
    #[arg(long, value_name = "HOST|KEY=VALUE", conflicts_with = "id")]
    host: Vec<String>,
    /// Add those that ended since this time, or since so long ago [default: 1d]
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with_all = ["id", "all", "firing"])]
    since: Option<Timestamp>,
    /// The newest or the worst come first, after those that fire
    #[arg(long, value_enum, default_value = "time")]
    sort: Order,
    #[command(flatten)]
    listing: Listing,
    #[command(flatten)]
    collector: CollectorArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Order {
    Time,
    Severity,
    Drop,
}

const TITLES: [&str; 12] = [
    "id", "state", "severity", "kind", "cause", "drop", "onset", "fired", "resolved", "hosts", "metrics",
    "summary",
];

fn record(a: &Alert) -> serde_json::Value {
    let (hosts, metrics) = (a.hosts.join(" "), a.metrics.join(" "));
    serde_json::json!([
        a.id,
        a.state,
        a.severity,
        a.kind,
        a.cause.name,
        a.drop,
        a.onset,
        a.fired,
        a.resolved,
        hosts,
        metrics,
        a.summary
    ])
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let client = args.collector.connect()?;
    let mut alerts = client.alerts(!args.firing)?;
    if let Some(id) = &args.id {
        let alert = alerts.iter().find(|alert| alert.id == *id);
        let alert = alert
            .with_context(|| format!("there is no alert {id:?}; `roofwatch alerts --all` lists them"))?;
        return args.listing.print(alert, (&TITLES, [record(alert)].into_iter()), listing::details);
    }
    let lately = args.since.unwrap_or(Timestamp::now() - RECENT);
    let current =
        |alert: &Alert| alert.merged_into.is_none() && alert.resolved.is_none_or(|time| time >= lately);
    alerts.retain(|alert| args.all || current(alert));
    if !args.host.is_empty() {
        let hosts = Filter { terms: args.host }.hosts(&client, false, true)?;
        let names: HashSet<String> = hosts.into_iter().map(|host| host.name).collect();
        alerts.retain(|alert| alert.hosts.iter().any(|host| names.contains(host)));
    }
    match args.sort {
        Order::Time => {}
        Order::Severity => alerts.sort_by_key(|alert| (alert.state, Reverse(alert.severity))),
        Order::Drop => {
            alerts.sort_by_key(|alert| (alert.state, Reverse(alert.drop.map(|drop| (1e6 * drop) as i64))))
        }
    }
    args.listing.print(&alerts, (&TITLES, alerts.iter().map(record)), |alerts| match &alerts[..] {
        [] => "No alerts.".to_owned(),
        [first, ..] => {
            format!("{}\n\n`roofwatch alerts {}` shows the evidence.", listing::table(alerts), first.id)
        }
    })
}
