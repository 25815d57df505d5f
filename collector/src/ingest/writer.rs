//! Group commit: one thread puts the work of many connections into each transaction.

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;
use tonic::Status;

use crate::{
    Complaint,
    store::{Error, Sql, Store},
};

const QUEUE: usize = 4096;
const LARGEST_GROUP: usize = 256;
/// A sync costs more than a report, so a trickle of reports waits this long for company.
const LINGER: Duration = Duration::from_millis(100);
/// So many jobs are company enough.
const WORTH_A_SYNC: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Haste {
    CanWait,
    Now,
}

/// Tells the caller, once the transaction is committed.
type Reply = Box<dyn FnOnce()>;
type Work = Box<dyn FnOnce(&mut dyn Sql) -> Result<Reply, Error> + Send>;

pub struct Writer(SyncSender<(Haste, Work)>);

impl Writer {
    /// The thread ends when the writer is dropped.
    pub fn start(store: Arc<Store>) -> Self {
        let (jobs, queue) = mpsc::sync_channel(QUEUE);
        thread::spawn(move || serve(&store, &queue));
        Self(jobs)
    }

    /// Queues the work at once; the future gives its result when that is durable. An error fails the
    /// whole group, so it is for the store's failures only, and a refusal is part of `T`.
    pub fn submit<T, W>(&self, haste: Haste, work: W) -> impl Future<Output = Result<T, Status>> + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce(&mut dyn Sql) -> Result<T, Error> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        let work: Work = Box::new(move |sql| {
            let result = work(sql)?;
            Ok(Box::new(move || drop(reply.send(result))))
        });
        let queued = self.0.try_send((haste, work)).is_ok();
        async move {
            if !queued {
                return Err(Status::resource_exhausted("the collector is busy"));
            }
            answer
                .await
                .map_err(|_| Status::unavailable("the collector cannot write to its store; its log says why"))
        }
    }
}

fn serve(store: &Store, queue: &Receiver<(Haste, Work)>) {
    let mut complaint = Complaint::new("cannot store reports, so daemons keep them");
    let mut not_before = Instant::now();
    while let Ok(first) = queue.recv() {
        let mut group = vec![first];
        while group.len() < WORTH_A_SYNC && group.last().is_some_and(|(haste, _)| *haste == Haste::CanWait) {
            let Ok(job) = queue.recv_timeout(not_before.saturating_duration_since(Instant::now())) else {
                break;
            };
            group.push(job);
        }
        group.extend(queue.try_iter().take(LARGEST_GROUP - group.len()));
        let replies =
            store.write(|sql| group.into_iter().map(|(_, work)| work(sql)).collect::<Result<Vec<_>, _>>());
        complaint.note(replies).into_iter().flatten().for_each(|reply| reply());
        not_before = Instant::now() + LINGER;
    }
}
