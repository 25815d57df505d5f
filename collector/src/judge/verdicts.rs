//! Keeps each host's stored status and levels in step with the detectors, so that any collector can list it.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use roofwatch_detect::Engine;
use roofwatch_model::{
    alert::{Alert, HostStatus},
    fleet::Levels,
};

use super::commit::Round;
use crate::store::{Error, Sql, params};

/// A status also changes when other hosts join its class, which only a look at all of them finds.
/// That is each minute for 10,000 hosts.
const SWEEP_PER_HOST: Duration = Duration::from_millis(6);

/// Levels are stored again when one has moved by this share.
const LEAST_MOVE: f32 = 0.01;

pub struct Verdicts {
    stored: HashMap<i64, HostStatus>,
    levels: HashMap<i64, Levels>,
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
        Ok(Self { stored, levels: HashMap::new(), by_name, due: HashSet::new(), swept: Instant::now() })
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

    pub fn add_changes(&mut self, engine: &Engine, alerts: &[Alert], round: &mut Round) {
        self.due
            .extend(alerts.iter().flat_map(|alert| &alert.hosts).filter_map(|name| self.by_name.get(name)));
        if self.swept.elapsed() > Duration::from_secs(1) + SWEEP_PER_HOST * self.stored.len() as u32 {
            self.swept = Instant::now();
            self.due.extend(self.stored.keys());
        }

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
                round.verdicts.push((host, status));
            }
            let levels = engine.levels(host as u64);
            if self.levels.get(&host).is_none_or(|stored| have_moved(stored, &levels)) {
                self.levels.insert(host, levels);
                round.levels.push((host, levels));
            }
        }
    }
}

fn have_moved(stored: &Levels, now: &Levels) -> bool {
    let apart = |a: f32, b: f32| (a / b - 1.0).abs() > LEAST_MOVE;
    stored.iter().zip(now).any(|pair| match pair {
        (Some(a), Some(b)) => apart(a.now, b.now) || apart(a.baseline, b.baseline),
        (a, b) => a.is_some() != b.is_some(),
    })
}
