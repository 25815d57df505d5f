//! SQLite and PostgreSQL behind one blocking interface.

pub mod copy;
pub mod distribute;
mod postgres;
mod schema;
mod sql;
mod sqlite;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use roofwatch_proto::secret;
pub use schema::for_update;
pub(crate) use sql::params;
pub use sql::{Cell, Engine, Param, Row, Sql};
use tokio::sync::Semaphore;

pub use self::postgres::holds_password;
use self::{postgres::Postgres, sqlite::Sqlite};

pub const FILE_NAME: &str = "roofwatch.db";
/// How many calls from the network use the store at once.
const CALLS: usize = 8;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Database(String),
    #[error("the store has format {0}, which a later release wrote; run that release, or restore a backup")]
    TooNew(i64),
    #[error("the store holds damaged data ({0}); restore a backup")]
    Damaged(String),
    #[error("another collector has taken over detection")]
    LeaseLost,
    #[error("{0}")]
    Usage(String),
}

impl Error {
    pub fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }

    pub fn file(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Database(format!("{}: {cause}", path.display()))
    }
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        Self::unavailable(format!("the collector's store failed: {error}"))
    }
}

pub enum Location {
    Sqlite(PathBuf),
    Postgres(Box<::postgres::Config>),
}

impl Location {
    pub fn new(data: &Path, url: Option<&str>) -> Result<Self, Error> {
        url.map_or_else(|| Ok(Self::Sqlite(data.join(FILE_NAME))), Self::postgres)
    }

    pub fn postgres(url: &str) -> Result<Self, Error> {
        Ok(Self::Postgres(Box::new(postgres::parse_url(url)?)))
    }

    fn connect(&self, for_writing: bool) -> Result<Connection, Error> {
        Ok(match self {
            Self::Sqlite(path) if for_writing => Box::new(Sqlite::open_for_writing(path)?),
            Self::Sqlite(path) => Box::new(Sqlite::open(path)?),
            Self::Postgres(config) => Box::new(Postgres::connect(config)?),
        })
    }
}

type Connection = Box<dyn Sql>;

pub struct Store {
    location: Location,
    idle: Mutex<Vec<Connection>>,
    /// SQLite has one writer. This lock is fair, so a flood of reports cannot shut out detection.
    writer: tokio::sync::Mutex<Option<Connection>>,
    calls: Arc<Semaphore>,
}

impl Store {
    /// Creates the store if need be, and brings its format up to date.
    pub fn open(location: Location) -> Result<Self, Error> {
        if let Location::Sqlite(path) = &location {
            // Closing a file drops this process's locks on it, so one that exists is left alone.
            if !path.exists() {
                secret::private_file().create_new(true).open(path).map_err(Error::file(path))?;
            }
        }
        let store = Self::untouched(location);
        store.write(schema::migrate)?;
        Ok(store)
    }

    fn untouched(location: Location) -> Self {
        Self {
            location,
            idle: Mutex::default(),
            writer: Default::default(),
            calls: Arc::new(Semaphore::new(CALLS)),
        }
    }

    /// Whether other collectors may be using it.
    pub fn is_shared(&self) -> bool {
        matches!(self.location, Location::Postgres(_))
    }

    /// Sees one state of the store throughout.
    pub fn read<T>(&self, work: impl FnOnce(&mut dyn Sql) -> Result<T, Error>) -> Result<T, Error> {
        self.pooled(
            if self.is_shared() { "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" } else { "BEGIN" },
            work,
        )
    }

    /// On success all of the work is durable.
    pub fn write<T>(&self, work: impl FnOnce(&mut dyn Sql) -> Result<T, Error>) -> Result<T, Error> {
        if self.is_shared() {
            return self.pooled("BEGIN ISOLATION LEVEL READ COMMITTED", work);
        }
        self.transact(&mut self.writer.blocking_lock(), true, "BEGIN IMMEDIATE", work)
    }

    fn pooled<T>(
        &self,
        begin: &str,
        work: impl FnOnce(&mut dyn Sql) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let mut slot = idle().pop();
        let outcome = self.transact(&mut slot, false, begin, work);
        idle().extend(slot);
        outcome
    }

    /// A connection goes back into its slot only after a commit. Closing it otherwise rolls back.
    fn transact<T>(
        &self,
        slot: &mut Option<Connection>,
        for_writing: bool,
        begin: &str,
        work: impl FnOnce(&mut dyn Sql) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let begun = |mut connection: Connection| connection.script(begin).map(|()| connection);
        let mut connection = match slot.take().map(begun) {
            Some(Ok(connection)) => connection,
            // The server may have been restarted since the connection was last used.
            _ => begun(self.location.connect(for_writing)?)?,
        };
        let outcome = work(&mut *connection)?;
        connection.script("COMMIT")?;
        *slot = Some(connection);
        Ok(outcome)
    }

    /// Moves SQLite's log into its main file, which is the one that people copy.
    pub fn tidy(&self) -> Result<(), Error> {
        let mut writer = self.writer.blocking_lock();
        writer.as_mut().map_or(Ok(()), |writer| writer.script("PRAGMA wal_checkpoint(TRUNCATE)"))
    }

    /// Runs blocking work for a call from the network.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (store, turn) = (self.clone(), self.calls.clone().acquire_owned().await);
        let task = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(&store)
        });
        task.await.map_err(|error| Error::Database(error.to_string()))?
    }
}

impl Drop for Store {
    /// PostgreSQL's client blocks as it closes, which is not allowed on the threads of a runtime.
    fn drop(&mut self) {
        let idle = std::mem::take(&mut self.idle);
        let _ = std::thread::spawn(move || drop(idle)).join();
    }
}
