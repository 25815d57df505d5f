//! Hands stored notifications to the senders, on the collector that holds the lease.

use std::sync::Arc;

use jiff::Timestamp;
use roofwatch_model::alert::{Alert, Notification};
use tokio::sync::watch;

use crate::{
    notify::{Outbox, Receivers},
    query::list_alerts,
    store::{Error, Store, params},
};

struct Stored(Arc<Store>);

/// Never returns.
pub async fn deliver(store: Arc<Store>, receivers: Receivers, mut holds_lease: watch::Receiver<bool>) {
    let outbox = Arc::new(Stored(store));
    while holds_lease.wait_for(|&holds| holds).await.is_ok() {
        tokio::select! {
            () = receivers.clone().run(outbox.clone()) => {}
            _ = holds_lease.wait_for(|&holds| !holds) => {}
        }
    }
    std::future::pending().await
}

impl Outbox for Stored {
    type Error = Error;

    async fn pending(&self, receiver: &str, limit: usize) -> Result<Vec<(i64, Notification)>, Error> {
        let receiver = receiver.to_owned();
        let select = "SELECT id, document FROM outbox WHERE receiver = $1 ORDER BY id LIMIT $2";
        let read =
            move |store: &Store| store.read(|sql| sql.query(select, params![&receiver[..], limit as i64]));
        let rows = self.0.call(read).await?;
        rows.iter()
            .map(|row| Ok((row.int(0), serde_json::from_slice(row.blob(1)).map_err(Error::damaged)?)))
            .collect()
    }

    async fn remove(&self, row: i64) -> Result<(), Error> {
        let remove = "DELETE FROM outbox WHERE id = $1";
        self.0.call(move |store| store.write(|sql| sql.execute(remove, params![row]))).await.map(drop)
    }

    async fn announced(&self, resolved_since: Timestamp) -> Result<Vec<Alert>, Error> {
        let since = resolved_since.as_millisecond();
        let document = self.0.call(move |store| store.read(|sql| list_alerts(sql, since))).await?;
        serde_json::from_slice(&document).map_err(Error::damaged)
    }
}
