//! A page in Prometheus's text format.

use prometheus::{Counter, GaugeVec, Opts, Registry, TextEncoder, process_collector::ProcessCollector};

/// Names get the prefix `roofwatch_`, and the page gets the standard `process_` series.
#[derive(Default)]
pub struct Exposition(Registry);

const VALID: &str = "names are valid, and each is used once";

impl Exposition {
    pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    pub fn gauges<const LABELS: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; LABELS],
        rows: impl IntoIterator<Item = ([impl AsRef<str>; LABELS], f64)>,
    ) {
        let gauges = GaugeVec::new(Opts::new(name, help).namespace("roofwatch"), &labels).expect(VALID);
        for (values, value) in rows {
            gauges.with_label_values(&values.each_ref().map(AsRef::as_ref)).add(value);
        }
        self.0.register(Box::new(gauges)).expect(VALID);
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.gauges(name, help, [], [([""; 0], value)]);
    }

    pub fn counter(&mut self, name: &str, help: &str, total: f64) {
        let counter = Counter::with_opts(Opts::new(name, help).namespace("roofwatch")).expect(VALID);
        counter.inc_by(total.max(0.0));
        self.0.register(Box::new(counter)).expect(VALID);
    }

    pub fn finish(self) -> String {
        self.0.register(Box::new(ProcessCollector::for_self())).expect(VALID);
        TextEncoder::new().encode_to_string(&self.0.gather()).expect(VALID)
    }
}
