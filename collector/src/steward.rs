//! What every collector does, with or without the lease: show that it is alive, follow the tokens,
//! and pass requests on to its own daemons.

use std::time::{Duration, Instant};

use roofwatch_model::Directive;

use crate::{
    Complaint, Shared, Stop,
    store::{Error, Sql, params},
};

const REST: Duration = Duration::from_millis(200);
const TOKEN_REFRESH: Duration = Duration::from_secs(1);

pub fn show_life(shared: &Shared, sql: &mut dyn Sql) -> Result<(), Error> {
    let upsert = "INSERT INTO collectors VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET alive_until = $2";
    sql.execute(upsert, params![shared.id, shared.term_end()]).map(drop)
}

pub fn run(shared: &Shared, stop: &Stop) {
    let (mut shown, mut refreshed) = (Instant::now(), Instant::now());
    let mut complaint = Complaint::new("cannot use the store");
    while !stop.wait(REST) {
        let mut step = || {
            if shown.elapsed() > shared.term() / 4 {
                shared.store.write(|sql| show_life(shared, sql))?;
                shown = Instant::now();
            }
            if let Some(tokens) = shared.access.tokens().filter(|_| refreshed.elapsed() > TOKEN_REFRESH) {
                refreshed = Instant::now();
                tokens.refresh(&shared.store)?;
            }
            pass_on_directives(shared)
        };
        complaint.note(step());
    }
    let _ = shared.store.write(|sql| sql.execute("DELETE FROM collectors WHERE id = $1", params![shared.id]));
}

/// At most once: the detectors ask again if no answer comes.
fn pass_on_directives(shared: &Shared) -> Result<(), Error> {
    let select = "SELECT id, host, document FROM directives WHERE (SELECT collector FROM hosts WHERE hosts.id = host) = $1 ORDER BY id";
    let rows = shared.store.read(|sql| sql.query(select, params![shared.id]))?;
    if rows.is_empty() {
        return Ok(());
    }
    let remove = "DELETE FROM directives WHERE id = $1";
    shared
        .store
        .write(|sql| rows.iter().try_for_each(|row| sql.execute(remove, params![row.int(0)]).map(drop)))?;
    for row in rows {
        if let Ok(directive) = serde_json::from_slice::<Directive>(row.blob(2)) {
            shared.sessions.direct(row.int(1), (&directive).into());
        }
    }
    Ok(())
}
