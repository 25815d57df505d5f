//! `/metrics`: the fleet and the collector's own health, in a number of series that does not grow with the fleet.

use roofwatch_model::{
    alert::{Alert, AlertKind, Severity},
    fleet::COLUMNS,
};
use roofwatch_render::Exposition;

use crate::{
    now_ms,
    query::{self, Against, Class, Filter},
    store::{Error, Sql, params},
};

const MOST_CLASSES: usize = 50;
const MOST_HOSTS: usize = 50;
const MOST_ALERTS: usize = 100;

pub fn page(sql: &mut dyn Sql) -> Result<String, Error> {
    let mut page = Exposition::default();
    fleet(&mut page, &query::classes(sql, &Filter::default())?);
    alerts(&mut page, query::alerts(sql, i64::MAX)?);
    health(&mut page, sql)?;
    Ok(page.finish())
}

fn fleet(page: &mut Exposition, classes: &[Class]) {
    let members = || classes.iter().flat_map(|class| class.members.iter().map(move |member| (class, member)));
    let states = ["connected", "away", "stopped"].map(|state| ([state], 0.0));
    let states = states.into_iter().chain(members().map(|(_, member)| ([member.host.state.as_str()], 1.0)));
    page.gauges("hosts", "Hosts that are not retired.", ["state"], states);

    let largest = &classes[..classes.len().min(MOST_CLASSES)];
    let sizes = largest.iter().map(|class| ([&class.name], class.size as f64));
    page.gauges("class_hosts", "Hosts in each of the largest classes.", ["class"], sizes);
    let medians = largest.iter().flat_map(|class| {
        let medians = COLUMNS.iter().zip(class.medians);
        medians.filter_map(|(column, median)| {
            Some(([class.name.as_str(), column.metric, column.scope], median?))
        })
    });
    let help = "The median host's level: per cycle where the clock governs it, else in base units.";
    page.gauges("class_median", help, ["class", "metric", "scope"], medians);

    for (name, against) in [("class", Against::Class), ("baseline", Against::Baseline)] {
        let mut slowest: Vec<_> =
            members().map(|(class, member)| (class.worst_gain(member, against), class, member)).collect();
        slowest.sort_by(|a, b| a.0.total_cmp(&b.0));
        let rows = slowest.iter().take(MOST_HOSTS).flat_map(|&(_, class, member)| {
            COLUMNS.iter().enumerate().filter_map(move |(index, column)| {
                let labels = [member.host.name.as_str(), column.metric, column.scope];
                Some((labels, 1.0 + class.gain(member, index, against)?))
            })
        });
        let help = format!("Speed over that of the {name}, for the {MOST_HOSTS} hosts that trail it most.");
        page.gauges(&format!("host_to_{name}_ratio"), &help, ["host", "metric", "scope"], rows);
    }
}

fn alerts(page: &mut Exposition, mut firing: Vec<Alert>) {
    let silenced = firing.extract_if(.., |alert| alert.silenced).count();
    page.gauge("alerts_silenced", "Firing alerts that are silenced.", silenced as f64);
    let pairs = AlertKind::NAMES
        .iter()
        .flat_map(|kind| Severity::NAMES.iter().map(|severity| ([*kind, *severity], 0.0)));
    let counts = pairs.chain(firing.iter().map(|alert| ([alert.kind.name(), alert.severity.name()], 1.0)));
    page.gauges("alerts_firing", "Firing alerts that are not silenced.", ["kind", "severity"], counts);
    firing.sort_by_key(|alert| std::cmp::Reverse(alert.severity));
    let announced = firing.iter().filter_map(|alert| {
        let host = alert.announced.as_ref()?.labels.get("host").map_or("", String::as_str);
        let labels = [&alert.id, alert.kind.name(), alert.severity.name(), alert.cause.name.name(), host];
        Some((labels, alert.hosts.len() as f64))
    });
    let help = format!("The hosts in each of the {MOST_ALERTS} worst alerts that have notified.");
    page.gauges(
        "alert_hosts",
        &help,
        ["id", "kind", "severity", "cause", "host"],
        announced.take(MOST_ALERTS),
    );
}

fn health(page: &mut Exposition, sql: &mut dyn Sql) -> Result<(), Error> {
    let mut number = |select: &str| sql.number(select, params![]).map(|number| number as f64);
    let age = |time: f64| if time > 0.0 { (now_ms() as f64 - time).max(0.0) / 1000.0 } else { 0.0 };
    page.counter(
        "reports_total",
        "Reports stored, by all collectors.",
        number("SELECT CAST(SUM(reports) AS BIGINT) FROM hosts")?,
    );
    page.counter(
        "lost_reports_total",
        "Reports counted as lost.",
        number("SELECT CAST(SUM(lost) AS BIGINT) FROM hosts")?,
    );
    page.gauge(
        "outbox_notifications",
        "Notifications that wait for a receiver.",
        number("SELECT COUNT(*) FROM outbox")?,
    );
    page.gauge(
        "outbox_age_seconds",
        "The age of the oldest of them.",
        age(number("SELECT MIN(made) FROM outbox")?),
    );
    let is_held = number("SELECT held_until FROM lease")? > now_ms() as f64;
    page.gauge(
        "detection_running",
        "1 while some collector holds the lease for detection.",
        u8::from(is_held).into(),
    );
    let oldest = "SELECT host, epoch, first_sequence FROM arrivals WHERE judged = 0 ORDER BY id LIMIT 1";
    let its_time = "SELECT time FROM reports WHERE host = $1 AND epoch = $2 AND sequence = $3";
    let time = match sql.first(oldest, params![])? {
        Some(arrival) => sql.number(its_time, params![arrival.int(0), arrival.int(1), arrival.int(2)])?,
        None => 0,
    };
    page.gauge("detection_lag_seconds", "The age of the next report to be judged.", age(time as f64));
    Ok(())
}
