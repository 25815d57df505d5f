//! The daemons that are connected to this collector.

mod enrol;

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{Arc, Mutex, Weak, atomic::AtomicI64},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use roofwatch_proto::{
    Backoff, limits,
    secret::{self, Digest},
    v1,
};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
};
use tokio_stream::Stream;
use tonic::{Request, Response, Status};

use self::enrol::Claim;
use crate::{
    Shared,
    access::{self, Role},
    ingest::writer::Haste,
    locked, now_ms,
    store::params,
};

const VALUES_PER_SECOND: f64 = 50_000.0;
/// A host may be this far ahead of its rate, which lets a backlog through.
const BURST: Duration = Duration::from_secs(20);
/// A small report costs about as much as one with so many values.
const LEAST_CHARGE: usize = 100;
/// Strangers can call `Attach`, so it gets no more than this share of the writer's queue.
const ATTACHING: usize = 256;
const MOST_MARKS: usize = 64;

pub fn revoked() -> Status {
    Status::permission_denied(
        "this host's identity is revoked; to join anew, remove identity.json from its data folder",
    )
}

pub struct Session {
    pub host: i64,
    pub daemon: i64,
    /// The digest of the last facts and labels that were within the limits.
    pub checked_context: AtomicI64,
    secret: Digest,
    turn: Arc<Semaphore>,
    /// When the host's rate will have paid for all that it sent.
    paid_until: Mutex<Instant>,
    /// Boxed, since a channel takes room for 32 messages at once.
    directives: mpsc::Sender<Box<v1::Directive>>,
}

impl Session {
    pub fn take_turn(&self) -> Result<OwnedSemaphorePermit, Status> {
        if *locked(&self.paid_until) > Instant::now() + BURST {
            return Err(Status::resource_exhausted(format!(
                "a host may send {VALUES_PER_SECOND} values a second"
            )));
        }
        self.turn
            .clone()
            .try_acquire_owned()
            .map_err(|_| Status::resource_exhausted("a host may send one upload at a time"))
    }

    pub fn charge(&self, values_per_report: impl Iterator<Item = usize>) {
        let values: usize = values_per_report.map(|values| values.max(LEAST_CHARGE)).sum();
        let mut paid_until = locked(&self.paid_until);
        *paid_until =
            Instant::now().max(*paid_until) + Duration::from_secs_f64(values as f64 / VALUES_PER_SECOND);
    }
}

#[derive(Default)]
struct Index {
    by_secret: HashMap<Digest, Arc<Session>>,
    by_host: HashMap<i64, Arc<Session>>,
}

pub struct Sessions {
    index: Mutex<Index>,
    attaching: Semaphore,
}

impl Default for Sessions {
    fn default() -> Self {
        Self { index: Mutex::default(), attaching: Semaphore::new(ATTACHING) }
    }
}

impl Sessions {
    pub fn by_secret(&self, secret: &str) -> Option<Arc<Session>> {
        locked(&self.index).by_secret.get(&secret::digest(secret.as_bytes())).cloned()
    }

    pub fn direct(&self, host: i64, directive: v1::Directive) {
        if let Some(session) = locked(&self.index).by_host.get(&host) {
            let _ = session.directives.try_send(Box::new(directive));
        }
    }

    /// Ends the host's earlier session, but keeps its debt.
    fn insert(&self, session: Session) -> Arc<Session> {
        let (session, mut index) = (Arc::new(session), locked(&self.index));
        if let Some(earlier) = index.by_host.insert(session.host, session.clone()) {
            index.by_secret.remove(&earlier.secret);
            *locked(&session.paid_until) = *locked(&earlier.paid_until);
        }
        index.by_secret.insert(session.secret, session.clone());
        session
    }

    fn remove(&self, session: &Session) {
        let mut index = locked(&self.index);
        index.by_host.remove(&session.host);
        index.by_secret.remove(&session.secret);
    }
}

/// The answer to `Attach`. The host counts as connected until it is dropped.
pub struct Attachment {
    shared: Arc<Shared>,
    secret: Digest,
    link: i64,
    session: Weak<Session>,
    directives: mpsc::Receiver<Box<v1::Directive>>,
}

impl Stream for Attachment {
    type Item = Result<v1::Directive, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.directives.poll_recv(context).map(|directive| directive.map(|directive| Ok(*directive)))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let sessions = &self.shared.sessions;
        let current = self.session.upgrade().filter(|session| {
            locked(&sessions.index)
                .by_host
                .get(&session.host)
                .is_some_and(|current| Arc::ptr_eq(current, session))
        });
        current.inspect(|session| sessions.remove(session));
        let (shared, secret, link) = (self.shared.clone(), self.secret, self.link);
        let update = "UPDATE hosts SET collector = 0 WHERE secret_digest = $1 AND link = $2";
        let detach = move || {
            shared.writer.submit(Haste::CanWait, move |sql| sql.execute(update, params![&secret[..], link]))
        };
        let mut written = detach();
        // Until the store knows, the host's next daemon is taken for a copy and turned away.
        let was_attached = !self.session.ptr_eq(&Weak::new());
        if let Some(runtime) = Handle::try_current().ok().filter(|_| was_attached) {
            runtime.spawn(async move {
                let mut backoff = Backoff::default();
                while written.await.is_err() {
                    tokio::time::sleep(backoff.next_delay()).await;
                    written = detach();
                }
            });
        }
    }
}

pub struct Service(pub Arc<Shared>);

fn own_secret<T>(request: &Request<T>) -> Result<Digest, Status> {
    let secret = access::bearer(request.metadata().as_ref()).filter(|secret| !secret.is_empty());
    secret
        .map(|secret| secret::digest(secret.as_bytes()))
        .ok_or_else(|| Status::unauthenticated("a daemon must send its secret"))
}

fn check(hello: &v1::Hello) -> Result<(), limits::Refusal> {
    limits::check_host_name(&hello.name)?;
    limits::at_most(hello.marks.len(), MOST_MARKS, "marks of hardware")?;
    limits::at_most(hello.version.len(), limits::NAME_BYTES, "bytes in the version")
}

#[tonic::async_trait]
impl v1::session_server::Session for Service {
    type AttachStream = Attachment;

    async fn attach(&self, request: Request<v1::Hello>) -> Result<Response<Attachment>, Status> {
        let shared = &self.0;
        let secret = own_secret(&request)?;
        let mut hello = request.into_inner();
        check(&hello).map_err(|refusal| Status::invalid_argument(refusal.0))?;
        hello.version.retain(|letter| !letter.is_control());
        let next_secret =
            if hello.next_secret.is_empty() { secret } else { secret::digest(hello.next_secret.as_bytes()) };
        let (daemon, link) = (hello.epoch as i64, secret::random_id() as i64);
        let claim = Claim {
            secret,
            next_secret,
            may_join: shared.access.allows(Some(&hello.join_token), Role::Join),
            max_hosts: shared.max_hosts,
            collector: shared.id,
            link,
            now: now_ms(),
            hello,
        };
        let _turn = shared.sessions.attaching.acquire().await;
        // It exists before the claim does, so that a daemon that hangs up meanwhile is detached.
        let (sender, directives) = mpsc::channel(4);
        let mut attachment = Attachment {
            shared: shared.clone(),
            secret: next_secret,
            link,
            session: Default::default(),
            directives,
        };
        let host = shared.writer.submit(Haste::Now, move |sql| claim.settle(sql)).await??;
        attachment.session = Arc::downgrade(&shared.sessions.insert(Session {
            host,
            daemon,
            checked_context: AtomicI64::new(0),
            secret: next_secret,
            turn: Arc::new(Semaphore::new(1)),
            paid_until: Mutex::new(Instant::now()),
            directives: sender,
        }));
        Ok(Response::new(attachment))
    }

    async fn verdict(&self, request: Request<v1::Empty>) -> Result<Response<v1::Json>, Status> {
        let secret = own_secret(&request)?;
        let select = "SELECT document FROM hosts LEFT JOIN verdicts ON host = id WHERE secret_digest = $1 AND state <> 'revoked'";
        let row =
            self.0.store.call(move |store| store.read(|sql| sql.first(select, params![&secret[..]]))).await?;
        let document = row.ok_or_else(|| Status::unauthenticated("that is no host's secret"))?.take_blob(0);
        Ok(Response::new(v1::Json {
            document: if document.is_empty() { "null".into() } else { document.into() },
        }))
    }
}
