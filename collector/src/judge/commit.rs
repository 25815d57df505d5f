//! Writes down what a round of detection found. The caller makes it one fenced transaction.

use std::collections::BTreeSet;

use roofwatch_detect::{Blob, Changes};
use roofwatch_model::{
    alert::{HostStatus, Receipt},
    fleet::Levels,
};

use crate::{
    now_ms,
    pack::levels::pack_levels,
    store::{Error, Sql, params},
    to_json,
};

#[derive(Default)]
pub struct Round {
    pub arrivals: Vec<i64>,
    /// Pairs of host and hour.
    pub hours: BTreeSet<(i64, i64)>,
    pub answers: Vec<(i64, Result<Receipt, String>)>,
    pub verdicts: Vec<(i64, HostStatus)>,
    pub levels: Vec<(i64, Levels)>,
}

impl Round {
    pub fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
            && self.answers.is_empty()
            && self.verdicts.is_empty()
            && self.levels.is_empty()
    }

    pub fn save(&self, sql: &mut dyn Sql) -> Result<(), Error> {
        // Only unbroken runs: an arrival with a number in a gap may still be on its way.
        for run in self.arrivals.chunk_by(|a, b| a + 1 == *b) {
            let judge = "UPDATE arrivals SET judged = 1 WHERE id BETWEEN $1 AND $2";
            sql.execute(judge, params![run[0], run[run.len() - 1]])?;
        }
        let hours: Vec<_> = self.hours.iter().flat_map(|&(host, hour)| *params![host, hour]).collect();
        sql.insert_new("open_hours", &["host", "hour"], &hours)?;
        for (order, answer) in &self.answers {
            sql.execute(
                "UPDATE orders SET answer = $2 WHERE id = $1",
                params![*order, &to_json(answer)[..]],
            )?;
        }
        for (host, status) in &self.verdicts {
            let upsert =
                "INSERT INTO verdicts VALUES ($1, $2) ON CONFLICT (host) DO UPDATE SET document = $2";
            sql.execute(upsert, params![*host, &to_json(status)[..]])?;
        }
        for (host, levels) in &self.levels {
            let upsert = "INSERT INTO levels VALUES ($1, $2) ON CONFLICT (host) DO UPDATE SET packed = $2";
            sql.execute(upsert, params![*host, &pack_levels(levels)[..]])?;
        }
        Ok(())
    }
}

pub fn save_changes(sql: &mut dyn Sql, changes: &Changes, receivers: &[String]) -> Result<(), Error> {
    let now = now_ms();
    for alert in &changes.alerts {
        let resolved = alert.resolved.map_or(0, |time| time.as_millisecond());
        sql.execute(
            "INSERT INTO alerts VALUES ($1, $2, $3, $4) ON CONFLICT (id) DO UPDATE SET resolved = $3, document = $4",
            params![&alert.id[..], alert.fired.as_millisecond(), resolved, &to_json(alert)[..]],
        )?;
    }
    for notification in &changes.notifications {
        let document = to_json(notification);
        for receiver in receivers {
            let row = params![&receiver[..], &notification.key[..], now, &document[..]];
            sql.insert_new("outbox", &["receiver", "name", "made", "document"], row)?;
        }
    }
    for (host, directive) in &changes.directives {
        let document = to_json(directive);
        let row = params![*host as i64, now, &document[..]];
        sql.insert_new("directives", &["host", "made", "document"], row)?;
    }
    for &host in &changes.retired {
        let retire = "UPDATE hosts SET state = 'retired' WHERE id = $1 AND state <> 'revoked'";
        sql.execute(retire, params![host as i64])?;
    }
    save_state(sql, &changes.state)
}

pub fn save_state(sql: &mut dyn Sql, blobs: &[Blob]) -> Result<(), Error> {
    let upsert = "INSERT INTO detector_state VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET state = $2";
    for Blob { key, bytes } in blobs {
        match bytes {
            Some(bytes) => sql.execute(upsert, params![&key[..], &bytes[..]])?,
            None => sql.execute("DELETE FROM detector_state WHERE name = $1", params![&key[..]])?,
        };
    }
    Ok(())
}
