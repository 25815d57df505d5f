//! Feeds stored reports to the detectors, and commits what they find.
//!
//! Alerts are committed at once, with the state that they rest on. The rest of the state is saved
//! only now and then; until it is, the arrivals stay in the store, and a new holder replays them.

mod commit;
mod lease;
mod verdicts;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use roofwatch_detect::{Engine, Settings};
use roofwatch_model::alert::{Order, Receipt};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use self::lease::Lease;
use self::{commit::Round, verdicts::Verdicts};
use crate::{
    Complaint, Shared, Stop,
    dictionary::Listing,
    reports::{self, Rebuilder},
    retention::Janitor,
    rollup::{self, HOUR},
    store::{Error, Row, Sql, params},
};

const REST: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_secs(1);
const ARRIVALS_PER_ROUND: i64 = 1000;
const ROUND_TIME: Duration = Duration::from_millis(250);
const CHECKPOINT: Duration = Duration::from_secs(20 * 60);
/// Under a flood, a checkpoint comes sooner, so that a replay stays short.
const CHECKPOINT_REPORTS_PER_HOST: usize = 2000;
const HOSTS_PER_COMMIT: usize = 200;

/// What the `orders` table carries.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Order(Order),
    Retire(i64),
}

pub struct Duty {
    pub shared: Arc<Shared>,
    pub settings: Settings,
    pub receivers: Vec<String>,
    pub holds_lease: watch::Sender<bool>,
}

impl Duty {
    /// After any failure the detectors' memory is ahead of the store, so it is dropped and read anew.
    pub fn run(self, stop: &Stop) {
        let (mut own_fence, mut complaint) = (-1, Complaint::new("detection is waiting"));
        loop {
            let outcome = Lease::acquire(&self.shared, &mut own_fence).and_then(|lease| match lease {
                Some(lease) => Judge::restore(&self, lease)?.serve(stop),
                None => Ok(()),
            });
            self.holds_lease.send_replace(false);
            complaint.note(outcome);
            if stop.wait(RETRY) {
                return;
            }
        }
    }
}

struct Judge<'a> {
    duty: &'a Duty,
    lease: Lease,
    engine: Engine,
    verdicts: Verdicts,
    janitor: Janitor,
    rebuilder: Rebuilder,
    /// Whether it has caught up with the store since it was restored.
    replayed: bool,
    ticked: Option<Instant>,
    checkpointed: Instant,
    unsaved_reports: usize,
}

impl<'a> Judge<'a> {
    fn restore(duty: &'a Duty, mut lease: Lease) -> Result<Self, Error> {
        lease.write(|sql| sql.execute("UPDATE arrivals SET judged = 0 WHERE judged = 1", params![]))?;
        let load = |sql: &mut dyn Sql| Ok((load_engine(sql, &duty.settings)?, Verdicts::load(sql)?));
        let (engine, verdicts) = duty.shared.store.read(load)?;
        if duty.shared.store.is_shared() {
            tracing::info!("this collector now runs detection");
        }
        duty.holds_lease.send_replace(true);
        let (janitor, checkpointed) = (Janitor::new(duty.shared.retention), Instant::now());
        Ok(Self {
            duty,
            lease,
            engine,
            verdicts,
            janitor,
            rebuilder: Rebuilder::new(0),
            replayed: false,
            ticked: None,
            checkpointed,
            unsaved_reports: 0,
        })
    }

    fn serve(mut self, stop: &Stop) -> Result<(), Error> {
        let mut complaint = Complaint::new("cannot roll up or expire reports");
        loop {
            let mut busy = self.round()?;
            if !busy {
                let chores = rollup::close_hours(&self.duty.shared, &mut self.lease);
                let chores = chores.and_then(|more| Ok(more || self.janitor.step(&mut self.lease)?));
                busy = complaint.note(chores).unwrap_or(false);
            }
            let flooded = self.unsaved_reports > CHECKPOINT_REPORTS_PER_HOST * self.verdicts.hosts();
            if flooded || self.checkpointed.elapsed() > CHECKPOINT {
                self.checkpoint()?;
            }
            if stop.wait(if busy { Duration::ZERO } else { REST }) {
                self.checkpoint()?;
                return self.lease.release();
            }
        }
    }

    /// Tells whether more reports are waiting.
    fn round(&mut self) -> Result<bool, Error> {
        let (duty, mut round) = (self.duty, Round::default());
        let behind = duty.shared.store.read(|sql| {
            let behind = self.observe_arrivals(sql, &mut round)?;
            self.replayed |= !behind;
            if self.replayed {
                let open = "SELECT id, document FROM orders WHERE length(answer) = 0 ORDER BY made";
                for order in sql.query(open, params![])? {
                    round.answers.push((order.int(0), self.obey(order.blob(1))));
                }
            }
            Ok(behind)
        })?;
        if !behind && self.ticked.is_none_or(|ticked| ticked.elapsed() >= TICK) {
            self.ticked = Some(Instant::now());
            self.engine.tick(Timestamp::now());
        }
        let changes = self.engine.take_changes();
        self.verdicts.add_changes(&self.engine, &changes.alerts, &mut round);
        if !round.is_empty() || !changes.is_empty() || self.lease.needs_renewal() {
            self.lease.write(|sql| {
                round.save(sql)?;
                commit::save_changes(sql, &changes, &duty.receivers)
            })?;
        }
        Ok(behind)
    }

    fn observe_arrivals(&mut self, sql: &mut dyn Sql, round: &mut Round) -> Result<bool, Error> {
        let began = Instant::now();
        let arrivals = sql.query(
            "SELECT id, host, epoch, first_sequence, last_sequence, reports_before,
                 (SELECT name FROM hosts WHERE hosts.id = host AND state NOT IN ('retired', 'revoked'))
             FROM arrivals WHERE judged = 0 ORDER BY id LIMIT $1",
            params![ARRIVALS_PER_ROUND],
        )?;
        if arrivals.is_empty() {
            return Ok(false);
        }
        let listing = self.duty.shared.dictionary.current(sql)?;
        for arrival in &arrivals {
            if began.elapsed() > ROUND_TIME && !round.arrivals.is_empty() {
                return Ok(true);
            }
            // One report that cannot be judged must not stop detection for the fleet.
            let name = arrival.text(6);
            match catch_unwind(AssertUnwindSafe(|| self.observe(sql, &listing, arrival, round))) {
                Ok(Err(error @ Error::Damaged(_))) => {
                    tracing::error!("reports of {name} are not judged: {error}")
                }
                Err(_) => tracing::error!("reports of {name} are not judged: a detector failed on them"),
                Ok(outcome) => outcome?,
            }
            round.arrivals.push(arrival.int(0));
        }
        Ok(arrivals.len() as i64 == ARRIVALS_PER_ROUND)
    }

    fn observe(
        &mut self,
        sql: &mut dyn Sql,
        listing: &Listing,
        arrival: &Row,
        round: &mut Round,
    ) -> Result<(), Error> {
        let (host, name) = (arrival.int(1), arrival.text(6));
        let stored = reports::by_sequence(sql, host, arrival.int(2), arrival.int(3), arrival.int(4))?;
        round.hours.extend(stored.iter().map(|stored| (host, stored.time().div_euclid(HOUR))));
        if name.is_empty() {
            return Ok(());
        }
        self.rebuilder.turn_to(host);
        // It rises with each report of a host, and is the same in a replay and in a restored backup.
        let cursors = ((arrival.int(5) as u64) << 16) + 1..;
        for (cursor, stored) in cursors.zip(&stored) {
            let report = self.rebuilder.rebuild(sql, listing, stored)?;
            self.engine.observe(host as u64, name, cursor, report.time, report);
        }
        self.unsaved_reports += stored.len();
        self.verdicts.saw(host, name);
        Ok(())
    }

    fn obey(&mut self, document: &[u8]) -> Result<Receipt, String> {
        let unknown = |_| "the collector that runs detection is too old for this order".to_owned();
        match serde_json::from_slice(document).map_err(unknown)? {
            Task::Order(order) => {
                self.engine.order(&order, Timestamp::now()).map_err(|error| error.to_string())
            }
            Task::Retire(host) => {
                self.engine.retire(host as u64, Timestamp::now());
                Ok(Receipt::default())
            }
        }
    }

    /// In several commits, so that reports are stored in between. A host's state skips reports that
    /// it has seen, so a crash half-way does no harm.
    fn checkpoint(&mut self) -> Result<(), Error> {
        loop {
            let blobs = self.engine.take_checkpoint(HOSTS_PER_COMMIT);
            if blobs.is_empty() {
                break;
            }
            self.lease.write(|sql| commit::save_state(sql, &blobs))?;
        }
        (self.checkpointed, self.unsaved_reports) = (Instant::now(), 0);
        self.lease.write(|sql| sql.execute("DELETE FROM arrivals WHERE judged = 1", params![])).map(drop)
    }
}

/// Reads the state a page at a time, so that it is not in memory twice.
fn load_engine(sql: &mut dyn Sql, settings: &Settings) -> Result<Engine, Error> {
    let (mut after, mut failure) = (String::new(), None);
    let pages = std::iter::from_fn(|| {
        let select = "SELECT name, state FROM detector_state WHERE name > $1 ORDER BY name LIMIT 200";
        let page = sql.query(select, params![&after[..]]).map_err(|error| failure = Some(error)).ok()?;
        page.last()?.text(0).clone_into(&mut after);
        Some(page)
    });
    let blobs = pages.flatten().map(|mut row| (row.text(0).to_owned(), row.take_blob(1)));
    let engine = Engine::restore(settings.clone(), blobs);
    failure.map_or_else(|| engine.map_err(Error::damaged), Err)
}
