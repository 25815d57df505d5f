//! The daemon's side of a connection, which the load generator shares.

use std::time::Duration;

use jiff::Timestamp;
use tonic::{Status, Streaming};

use crate::{
    connect::{Address, Transport, with_secret},
    v1::{self, ingest_client::IngestClient, session_client::SessionClient},
};

/// A collector that takes longer to answer is given up, which also finds a dead connection.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Link {
    ingest: IngestClient<Transport>,
    session: SessionClient<Transport>,
    /// The collector counts the host as connected while this is open.
    pub directives: Streaming<v1::Directive>,
}

async fn patiently<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let late = |_| Status::deadline_exceeded(format!("no answer in {} s", PATIENCE.as_secs()));
    tokio::time::timeout(PATIENCE, call).await.map_err(late)?
}

impl Link {
    /// `hello` is made once the connection stands, since it tells the time.
    pub async fn open(
        address: &Address,
        secret: &str,
        hello: impl FnOnce() -> v1::Hello,
    ) -> Result<Self, Status> {
        patiently(async {
            let channel = address.connect().await?;
            let mut session = SessionClient::new(with_secret(channel.clone(), Some(secret)));
            let directives = session.attach(hello()).await?.into_inner();
            Ok(Self { ingest: IngestClient::new(with_secret(channel, Some(secret))), session, directives })
        })
        .await
    }

    /// What the detectors say about this host, once they have seen it.
    pub async fn verdict(&mut self) -> Result<Option<roofwatch_model::alert::HostStatus>, Status> {
        let answer = patiently(self.session.verdict(v1::Empty {})).await?;
        Ok(serde_json::from_slice(&answer.get_ref().document).ok())
    }

    pub async fn deliver(&mut self, mut upload: v1::Upload, clock: Timestamp) -> Result<v1::Ack, Status> {
        upload.elide();
        upload.sent_ms = clock.as_millisecond();
        Ok(patiently(self.ingest.deliver(upload)).await?.into_inner())
    }
}

/// Waits between tries that double up to a ceiling.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(250);
    const LONGEST: Duration = Duration::from_secs(30);

    /// Between half and all of the ceiling, so that hosts stay apart however long the outage is.
    pub fn next_delay(&mut self) -> Duration {
        let ceiling = Self::FIRST.saturating_mul(1 << self.failures.min(20)).min(Self::LONGEST);
        self.failures = self.failures.saturating_add(1);
        ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
