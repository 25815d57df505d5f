//! The list of hosts.

use prost::Message;
use roofwatch_proto::v1;

use super::Filter;
use crate::{
    now_ms,
    store::{Error, Row, Sql, params},
};

#[derive(Default, Clone, Copy)]
pub struct Wanted {
    pub context: bool,
    pub retired: bool,
    /// The host with this id alone.
    pub only: Option<i64>,
}

/// Each host with its id, sorted by name.
pub fn list_hosts(sql: &mut dyn Sql, filter: &Filter, wanted: Wanted) -> Result<Vec<(i64, v1::Host)>, Error> {
    let alive = sql.query("SELECT id FROM collectors WHERE alive_until > $1", params![now_ms()])?;
    let reads_context = wanted.context || filter.needs_context();
    let context = match reads_context {
        true => "(SELECT body FROM notes WHERE notes.host = id AND digest = context)",
        false => "context",
    };
    let select = format!(
        "SELECT name, time, reports, lost, state, clock_error, refusal, version, collector, document, {context}, heard, id
         FROM hosts LEFT JOIN verdicts ON verdicts.host = id WHERE id BETWEEN $1 AND $2"
    );
    let (mut hosts, ids) = (Vec::new(), params![wanted.only.unwrap_or(0), wanted.only.unwrap_or(i64::MAX)]);
    sql.each(&select, ids, &mut |mut row: Row| {
        let state = match row.text(4) {
            "retired" | "revoked" if !wanted.retired => return Ok(()),
            _ if !filter.admits_name(row.text(0)) => return Ok(()),
            "active" if alive.iter().any(|collector| collector.int(0) == row.int(8)) => "connected",
            "active" => "away",
            other => other,
        };
        let context =
            reads_context.then(|| v1::Context::decode(row.blob(10))).transpose().map_err(Error::damaged)?;
        if context.as_ref().is_some_and(|context| !filter.admits_context(row.text(0), context)) {
            return Ok(());
        }
        let host = v1::Host {
            name: row.text(0).to_owned(),
            last_seen_ms: if row.int(2) > 0 { row.int(1) } else { row.int(11) },
            reports: row.int(2) as u64,
            lost_reports: row.int(3) as u64,
            state: state.to_owned(),
            clock_error_ms: row.int(5),
            last_refusal: row.text(6).to_owned(),
            version: row.text(7).to_owned(),
            context: context.filter(|_| wanted.context),
            status: row.take_blob(9).into(),
        };
        hosts.push((row.int(12), host));
        Ok(())
    })?;
    hosts.sort_unstable_by(|a, b| a.1.name.cmp(&b.1.name));
    Ok(hosts)
}
