//! Alerts in the form of Alertmanager's API v2.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use roofwatch_model::alert::Alert;
use serde_json::{Value, json};

pub const PATH: &str = "/api/v2/alerts";
/// An alert outlives three lost repeats.
const INTERVALS_AHEAD: u32 = 4;
const MOST_HOSTS_NAMED: usize = 100;

pub fn body<'a>(alerts: impl IntoIterator<Item = &'a Alert>, now: Timestamp, repeat: Duration) -> Value {
    alerts.into_iter().map(|alert| posting(alert, now, repeat)).collect()
}

fn posting(alert: &Alert, now: Timestamp, repeat: Duration) -> Value {
    // A host's clock may be ahead, and Alertmanager refuses an alert that ends before it starts.
    let start = alert.announced.as_ref().map_or(alert.fired, |first| first.time.min(alert.fired));
    let end = alert.resolved.map_or(now + repeat * INTERVALS_AHEAD, |resolved| resolved.min(now)).max(start);
    let annotations = json!({
        "summary": alert.summary,
        "description": alert.cause.evidence.join("\n"),
        "cause": alert.cause.name,
        "next_step": alert.cause.next_step,
        "severity": alert.severity,
        "hosts": alert.hosts[..alert.hosts.len().min(MOST_HOSTS_NAMED)].join(", "),
        "metrics": alert.metrics.join(", "),
        "onset": alert.onset,
    });
    json!({"labels": labels(alert), "annotations": annotations, "startsAt": start, "endsAt": end})
}

/// Alertmanager knows an alert by its labels, so they come from the first notification only.
fn labels(alert: &Alert) -> BTreeMap<String, String> {
    let first = alert.announced.as_ref();
    let of_host = first.iter().flat_map(|first| &first.labels).filter(|(_, value)| !value.is_empty());
    let own = [
        ("alertname", "Roofwatch"),
        ("id", &alert.id),
        ("kind", alert.kind.name()),
        ("severity", first.map_or(alert.severity, |first| first.severity).name()),
    ];
    let of_host = of_host.map(|(name, value)| (label_name(name), value.clone()));
    of_host.chain(own.map(|(name, value)| (name.to_owned(), value.to_owned()))).collect()
}

/// One name outside `[a-zA-Z_][a-zA-Z0-9_]*` would have the whole alert refused.
fn label_name(name: &str) -> String {
    let lead = if name.starts_with(|c: char| c.is_ascii_alphabetic()) { "" } else { "label_" };
    lead.to_owned() + &name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}
