//! Decides which host a daemon is.
//!
//! The secret says so, not the name. A daemon with an unknown secret joins as a new host, unless
//! it has the name and the hardware of one that is not connected: that host was reinstalled.

use roofwatch_proto::{secret::Digest, v1};
use tonic::Status;

use crate::{
    ingest::record::close_epoch,
    store::{Error, Param, Row, Sql, for_update, params},
};

/// A daemon that is heard this long after another started is not just that one's predecessor.
const OVERLAP_MS: i64 = 2000;
/// Pings find a dead connection sooner, so this matters only if its end could not be written down.
const LONGEST_QUIET_MS: i64 = 5 * 60_000;

pub struct Claim {
    pub hello: v1::Hello,
    pub secret: Digest,
    /// The secret from now on, which differs in a renewal.
    pub next_secret: Digest,
    pub may_join: bool,
    pub max_hosts: i64,
    pub collector: i64,
    pub link: i64,
    pub now: i64,
}

struct Known {
    id: i64,
    name: String,
    claimed: String,
    marks: Vec<u8>,
    revoked: bool,
    daemon: i64,
    collector: i64,
    heard: i64,
}

fn find(sql: &mut dyn Sql, condition: &str, params: &[Param]) -> Result<Vec<Known>, Error> {
    let select = "SELECT id, name, claimed, marks, state, daemon, collector, heard FROM hosts WHERE";
    let known = |mut row: Row| Known {
        id: row.int(0),
        name: row.text(1).to_owned(),
        claimed: row.text(2).to_owned(),
        marks: row.take_blob(3),
        revoked: row.text(4) == "revoked",
        daemon: row.int(5),
        collector: row.int(6),
        heard: row.int(7),
    };
    let rows = sql.query(&format!("{select} {condition}{}", for_update(sql.engine())), params)?;
    Ok(rows.into_iter().map(known).collect())
}

impl Claim {
    /// Gives the host's number.
    pub fn settle(&self, sql: &mut dyn Sql) -> Result<Result<i64, Status>, Error> {
        let known =
            find(sql, "secret_digest IN ($1, $2)", params![&self.secret[..], &self.next_secret[..]])?.pop();
        let host = match known {
            Some(host) if host.revoked => return Ok(Err(super::revoked())),
            Some(host) if host.daemon != self.hello.epoch as i64 && self.is_connected(sql, &host)? => {
                return Ok(Err(self.collision(&host)));
            }
            Some(host) => host,
            None if !self.may_join => {
                return Ok(Err(Status::unauthenticated(
                    "this host has not joined, and its join token is missing or out of date; get one with `roofwatch token join`",
                )));
            }
            None => match self.join(sql)? {
                Ok(host) => host,
                Err(status) => return Ok(Err(status)),
            },
        };
        if host.name != self.hello.name {
            self.rename(sql, &host)?;
        }
        let marks: Vec<u8> = self.hello.marks.iter().flat_map(|mark| mark.to_le_bytes()).collect();
        let (daemon, version) = (self.hello.epoch as i64, &self.hello.version[..]);
        sql.execute(
            "UPDATE hosts SET daemon = $2, collector = $3, link = $4, heard = $5, marks = $6, version = $7,
             secret_digest = $8 WHERE id = $1",
            params![
                host.id,
                daemon,
                self.collector,
                self.link,
                self.now,
                &marks[..],
                version,
                &self.next_secret[..]
            ],
        )?;
        Ok(Ok(host.id))
    }

    fn is_connected(&self, sql: &mut dyn Sql, host: &Known) -> Result<bool, Error> {
        let alive_until =
            sql.number("SELECT alive_until FROM collectors WHERE id = $1", params![host.collector])?;
        Ok(alive_until > self.now && host.heard > self.now - LONGEST_QUIET_MS)
    }

    /// Another daemon is connected with this secret. A data folder admits one at a time, so if
    /// both run, the folder was copied.
    fn collision(&self, host: &Known) -> Status {
        let started = self.now - self.hello.uptime_ms.min(self.now as u64) as i64;
        if host.heard > started + OVERLAP_MS {
            Status::already_exists(
                "another running daemon has this identity, so this one joins as a new host",
            )
        } else {
            Status::unavailable("an earlier daemon with this identity still seems to be connected")
        }
    }

    fn join(&self, sql: &mut dyn Sql) -> Result<Result<Known, Status>, Error> {
        let name = &self.hello.name[..];
        for host in find(sql, "claimed = $1 AND state <> 'revoked' ORDER BY id DESC", params![name])? {
            let same_hardware = host
                .marks
                .as_chunks()
                .0
                .iter()
                .any(|&mark| self.hello.marks.contains(&u64::from_le_bytes(mark)));
            if same_hardware && !self.is_connected(sql, &host)? {
                close_epoch(sql, host.id)?;
                sql.execute("UPDATE hosts SET epoch = 0, sequence = 0 WHERE id = $1", params![host.id])?;
                return Ok(Ok(host));
            }
        }
        // Counting takes time, and the highest number mostly shows that there is no need.
        let active = "SELECT COUNT(*) FROM hosts WHERE state NOT IN ('retired', 'revoked')";
        if sql.number("SELECT MAX(id) FROM hosts", params![])? >= self.max_hosts
            && sql.number(active, params![])? >= self.max_hosts
        {
            let advice = "retire some, or raise its --max-hosts";
            return Ok(Err(Status::resource_exhausted(format!(
                "the collector has its limit of {} hosts; {advice}",
                self.max_hosts
            ))));
        }
        let id = sql.number(
            "INSERT INTO hosts (name, claimed, secret_digest, marks) VALUES ($1, '', $2, $3) RETURNING id",
            params![&format!("~{}", self.link)[..], &self.next_secret[..], &[][..] as &[u8]],
        )?;
        let created = find(sql, "id = $1", params![id])?.pop();
        created.map(Ok).ok_or_else(|| Error::damaged("a new host's row is missing"))
    }

    /// A name is taken from a host that was retired, or, by a newcomer to the name, from one that
    /// said goodbye. Otherwise this host gets a suffix. Both stay listed either way.
    fn rename(&self, sql: &mut dyn Sql, host: &Known) -> Result<(), Error> {
        let wanted = &self.hello.name[..];
        let also = if host.claimed == wanted { "retired" } else { "stopped" };
        sql.execute(
            "UPDATE hosts SET name = name || '~' || CAST(id AS TEXT) WHERE name = $1 AND state IN ('retired', 'revoked', $2)",
            params![wanted, also],
        )?;
        let taken = sql.first("SELECT id FROM hosts WHERE name = $1", params![wanted])?.is_some();
        let name = if taken { format!("{wanted}~{}", host.id) } else { wanted.to_owned() };
        sql.execute(
            "UPDATE hosts SET name = $2, claimed = $3 WHERE id = $1",
            params![host.id, &name[..], wanted],
        )
        .map(drop)
    }
}
