//! Keeps each host's stored status in step with the detectors, so that any collector can list it.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use roofwatch_detect::Engine;
use roofwatch_model::alert::{Alert, HostStatus};

use crate::store::{Error, Sql, params};

/// A status also changes when other hosts join its class, which only a look at all of them finds.
/// That is each minute for 10,000 hosts.
const SWEEP_PER_HOST: Duration = Duration::from_millis(6);

pub struct Verdicts {
    stored: HashMap<i64, HostStatus>,
    by_name: HashMap<String, i64>,
    due: HashSet<i64>,
    swept: Instant,
}

impl Verdicts {
    pub fn load(sql: &mut dyn Sql) -> Result<Self, Error> {
        let (mut stored, mut by_name) = (HashMap::new(), HashMap::new());
        sql.each("SELECT id, name, document FROM hosts JOIN verdicts ON host = id", params![], &mut |row| {
            stored.insert(row.int(0), serde_json::from_slice(row.blob(2)).unwrap_or_default());
            by_name.insert(row.text(1).to_owned(), row.int(0));
            Ok(())
        })?;
        Ok(Self { stored, by_name, due: HashSet::new(), swept: Instant::now() })
    }

    pub fn hosts(&self) -> usize {
        self.stored.len()
    }

    pub fn saw(&mut self, host: i64, name: &str) {
        self.due.insert(host);
        if self.by_name.get(name) != Some(&host) {
            self.by_name.insert(name.to_owned(), host);
        }
    }

    pub fn changed(&mut self, engine: &Engine, alerts: &[Alert]) -> Vec<(i64, HostStatus)> {
        self.due
            .extend(alerts.iter().flat_map(|alert| &alert.hosts).filter_map(|name| self.by_name.get(name)));
        if self.swept.elapsed() > Duration::from_secs(1) + SWEEP_PER_HOST * self.stored.len() as u32 {
            self.swept = Instant::now();
            self.due.extend(self.stored.keys());
        }
        let mut changed = Vec::new();
        for host in std::mem::take(&mut self.due) {
            let known = self.stored.get(&host);
            let class = || known.map(|known| known.class.clone()).unwrap_or_default();
            let mut status = engine
                .status(host as u64)
                .unwrap_or_else(|| HostStatus { class: class(), ..Default::default() });
            // To a tenth of a percent, or every report would cause a write.
            status.smallest_drop = status.smallest_drop.map(|drop| (drop * 1000.0).ceil() / 1000.0);
            if known != Some(&status) {
                self.stored.insert(host, status.clone());
                changed.push((host, status));
            }
        }
        changed
    }
}
