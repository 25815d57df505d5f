//! `roofwatch export`.

use std::{borrow::Cow, collections::HashMap, io};

use anyhow::Result;
use roofwatch_model::{Measurement, Name, Place, alert::HostStatus, metric};
use roofwatch_proto::v1;

use super::{CollectorArgs, span::Span};

#[derive(clap::Args)]
pub struct Args {
    /// Only these hosts [default: all that are not retired]
    hosts: Vec<String>,
    /// Only this metric; may be repeated
    #[arg(long, value_name = "METRIC")]
    metric: Vec<String>,
    #[command(flatten)]
    span: Span,
    #[command(flatten)]
    collector: CollectorArgs,
}

/// Text that a spreadsheet would run as a formula gets the apostrophe that keeps it text.
pub fn inert(text: &str) -> Cow<'_, str> {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}").into() } else { text.into() }
}

/// The file has no column for the place or the variant, and values that differ in them must not
/// form one series. So they are added to the name, but for a single core and the first variant.
#[derive(Default)]
struct SeriesNames(HashMap<String, Name>);

impl SeriesNames {
    fn name(&mut self, m: &Measurement) -> String {
        let name = match (m.place, m.core_kind) {
            (Place::Core(_), 0) => m.metric.to_string(),
            (Place::Core(_), kind) => format!("{}@kind{kind}", m.metric),
            (place, _) => format!("{}@{place}", m.metric),
        };
        let first_variant = self.0.entry(name.clone()).or_insert_with(|| m.variant.clone());
        if *first_variant == m.variant { name } else { format!("{name}@{}", m.variant) }
    }
}

/// The `io::Error` inside is what tells a closed pipe.
fn plain(error: csv::Error) -> anyhow::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error.into(),
        other => anyhow::anyhow!("cannot write the CSV: {other:?}"),
    }
}

pub fn run(args: Args) -> Result<()> {
    let client = args.collector.connect()?;
    let listed =
        client.hosts(v1::HostsRequest { with_context: false, with_retired: !args.hosts.is_empty() })?;
    let class =
        |host: &v1::Host| serde_json::from_slice::<HostStatus>(&host.status).unwrap_or_default().class;
    let classes: HashMap<_, _> = listed.iter().map(|host| (&host.name, class(host))).collect();
    let hosts: Vec<_> = if args.hosts.is_empty() {
        listed.iter().map(|host| &host.name).collect()
    } else {
        args.hosts.iter().collect()
    };
    // The collector words the error for a wrong name, before anything is written.
    for unknown in hosts.iter().filter(|host| !classes.contains_key(*host)) {
        client.reports(unknown, (None, None), Some(1), |_| Ok(()))?;
    }
    let wanted = |m: &&Measurement| match &args.metric[..] {
        [] => !metric::is_observation(&m.metric),
        names => names.iter().any(|name| m.metric == name),
    };
    let (mut csv, mut names) = (csv::Writer::from_writer(io::stdout().lock()), SeriesNames::default());
    csv.write_record(["time", "host", "class", "metric", "value"]).map_err(plain)?;
    for host in hosts {
        let class = inert(classes.get(host).map_or("", |class| class));
        client.reports(host, (Some(args.span.since), args.span.until), None, |report| {
            let time = report.time.to_string();
            report.measurements.iter().filter(wanted).try_for_each(|m| {
                let value = format!("{:e}", m.value);
                csv.write_record([&time[..], &inert(host), &class, &inert(&names.name(m)), &value])
                    .map_err(plain)
            })
        })?;
    }
    Ok(csv.flush()?)
}
