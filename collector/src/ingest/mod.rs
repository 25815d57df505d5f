//! Takes uploads, acknowledges them once they are durable, and pushes back when there are too many.

pub mod parse;
pub mod record;
pub mod writer;

use std::sync::Arc;

use roofwatch_proto::{limits, v1};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::{Request, Response, Status};

use self::{parse::Parser, record::Batch, writer::Haste};
use crate::{Shared, now_ms, session::Session};

/// Uploads that are read into memory at once, and those that may wait with their bodies unread.
/// Together with the size of a message and of a connection's window, they bound a flood's memory.
const READING: usize = 64;
const WAITING: usize = 384;
/// An upload of so many reports is part of a backlog, and more are waiting behind it.
const BACKLOG: usize = 8;
const HIGHEST_SEQUENCE: u64 = 1 << 53;

pub struct Gate {
    reading: Arc<Semaphore>,
    waiting: Semaphore,
}

/// Goes with an upload that was let in.
pub struct Admission {
    session: Arc<Session>,
    received_ms: i64,
    _turns: [OwnedSemaphorePermit; 2],
}

impl Default for Gate {
    fn default() -> Self {
        Self { reading: Arc::new(Semaphore::new(READING)), waiting: Semaphore::new(WAITING) }
    }
}

impl Gate {
    /// Runs before the upload's body is read.
    pub async fn admit(&self, session: Arc<Session>) -> Result<Admission, Status> {
        let received_ms = now_ms();
        let own_turn = session.take_turn()?;
        let busy = || Status::resource_exhausted("the collector is busy");
        let _waiting = self.waiting.try_acquire().map_err(|_| busy())?;
        let turn = self.reading.clone().acquire_owned().await.map_err(|_| busy())?;
        Ok(Admission { session, received_ms, _turns: [own_turn, turn] })
    }
}

pub struct Service(pub Arc<Shared>);

#[tonic::async_trait]
impl v1::ingest_server::Ingest for Service {
    async fn deliver(&self, request: Request<v1::Upload>) -> Result<Response<v1::Ack>, Status> {
        let (_, mut extensions, upload) = request.into_parts();
        let admission =
            extensions.remove::<Arc<Admission>>().ok_or_else(|| Status::internal("not admitted"))?;
        let session = &admission.session;
        limits::at_most(upload.entries.len(), limits::REPORTS_PER_UPLOAD, "reports in an upload")
            .map_err(|refusal| Status::invalid_argument(refusal.0))?;
        if upload.entries.iter().any(|entry| entry.sequence > HIGHEST_SEQUENCE) {
            return Err(Status::invalid_argument("a sequence number is above 2^53"));
        }
        let mut parser = Parser::new(&self.0, session);
        let mut entries = Vec::with_capacity(upload.entries.len());
        for entry in upload.entries {
            entries.push((entry.sequence as i64, parser.parse(entry).await?));
        }
        session.charge(entries.iter().map(|(_, entry)| entry.as_ref().map_or(0, |report| report.values)));
        let refusal =
            entries.iter().rev().find_map(|(_, entry)| entry.as_ref().err()).map(ToString::to_string);
        let haste = if entries.len() >= BACKLOG { Haste::Now } else { Haste::CanWait };
        let batch = Batch {
            host: session.host,
            daemon: session.daemon,
            epoch: upload.epoch as i64,
            acknowledged: upload.acknowledged.min(HIGHEST_SEQUENCE) as i64,
            sent_ms: upload.sent_ms,
            received_ms: admission.received_ms,
            entries,
        };
        // The turn is held until the batch has left memory, even if the daemon hangs up.
        let record =
            move |sql: &mut dyn crate::store::Sql| batch.record(sql).map(|outcome| (outcome, admission));
        self.0.writer.submit(haste, record).await?.0?;
        Ok(Response::new(v1::Ack { refusal: refusal.unwrap_or_default() }))
    }
}
