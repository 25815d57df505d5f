//! The shared store.

use std::{collections::HashMap, time::Duration};

use postgres::{
    Client, Config, NoTls, Statement,
    config::{Host, SslMode, TargetSessionAttrs},
    fallible_iterator::FallibleIterator,
    types::{ToSql, Type},
};
use roofwatch_proto::connect::{is_loopback, root_cause};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{Cell, Engine, Error, Param, Row, Sql};

const PATIENCE: Duration = Duration::from_secs(10);

/// A collector that freezes inside a transaction must not keep the lease's row locked. A commit
/// must wait for the disk, whatever the server's default; a stricter setting is left as it is.
const SESSION: &str = "SET idle_in_transaction_session_timeout = '15s'; SET lock_timeout = '20s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub struct Postgres {
    client: Client,
    statements: HashMap<String, Statement>,
}

pub fn holds_password(url: &str) -> bool {
    url.parse::<Config>().is_ok_and(|config| config.get_password().is_some())
}

/// The error never quotes the URL, which may hold a password.
pub fn parse_url(url: &str) -> Result<Config, Error> {
    let bad = || Error::Usage("the store must look like postgres://USER@HOST/DATABASE".into());
    if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        return Err(bad());
    }
    // Our "require" checks the certificate and the name, which libpq calls "verify-full".
    let mut config: Config =
        url.replace("sslmode=verify-full", "sslmode=require").parse().map_err(|_| bad())?;
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    if config.get_ssl_mode() == SslMode::Prefer {
        let is_remote = |host: &Host| matches!(host, Host::Tcp(name) if !is_loopback(name));
        let remote = config.get_hosts().iter().any(is_remote)
            || config.get_hostaddrs().iter().any(|ip| !ip.is_loopback());
        config.ssl_mode(if remote { SslMode::Require } else { SslMode::Disable });
    }
    config.application_name("roofwatch").target_session_attrs(TargetSessionAttrs::ReadWrite);
    config.connect_timeout(PATIENCE).tcp_user_timeout(PATIENCE).keepalives_idle(PATIENCE);
    Ok(config)
}

impl Postgres {
    pub fn connect(config: &Config) -> Result<Self, Error> {
        let mut client = if config.get_ssl_mode() == SslMode::Disable {
            config.connect(NoTls)?
        } else {
            let no_roots = |_| {
                Error::Usage("no trusted certificates for PostgreSQL; set SSL_CERT_FILE to its CA".into())
            };
            config.connect(MakeRustlsConnect::with_native_certs().map_err(no_roots)?.0)?
        };
        client.batch_execute(SESSION)?;
        Ok(Self { client, statements: HashMap::new() })
    }

    fn prepare(&mut self, sql: &str) -> Result<Statement, Error> {
        if !self.statements.contains_key(sql) {
            self.statements.insert(sql.to_owned(), self.client.prepare(sql)?);
        }
        Ok(self.statements[sql].clone())
    }
}

fn bind<'a>(params: &'a [Param]) -> Vec<&'a (dyn ToSql + Sync)> {
    let bind_one = |param: &'a Param| -> &'a (dyn ToSql + Sync) {
        match param {
            Param::Int(number) => number,
            Param::Text(text) => text,
            Param::Blob(bytes) => bytes,
        }
    };
    params.iter().map(bind_one).collect()
}

fn cell(row: &postgres::Row, column: usize) -> Result<Cell, Error> {
    let cell = match *row.columns()[column].type_() {
        Type::BYTEA => row.try_get::<_, Option<_>>(column)?.map(Cell::Blob),
        Type::TEXT => row.try_get::<_, Option<_>>(column)?.map(Cell::Text),
        _ => row.try_get::<_, Option<_>>(column)?.map(Cell::Int),
    };
    Ok(cell.unwrap_or(Cell::Null))
}

impl Sql for Postgres {
    fn engine(&self) -> Engine {
        Engine::Postgres
    }

    fn script(&mut self, sql: &str) -> Result<(), Error> {
        Ok(self.client.batch_execute(sql)?)
    }

    fn execute(&mut self, sql: &str, params: &[Param]) -> Result<u64, Error> {
        let statement = self.prepare(sql)?;
        Ok(self.client.execute(&statement, &bind(params))?)
    }

    fn each(
        &mut self,
        sql: &str,
        params: &[Param],
        take: &mut dyn FnMut(Row) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let statement = self.prepare(sql)?;
        let mut rows = self.client.query_raw(&statement, bind(params))?;
        while let Some(row) = rows.next()? {
            take(Row((0..row.len()).map(|column| cell(&row, column)).collect::<Result<_, _>>()?))?;
        }
        Ok(())
    }

    /// One round trip, with an array for each column.
    fn insert_new(&mut self, table: &str, columns: &[&str], cells: &[Param]) -> Result<(), Error> {
        if cells.is_empty() {
            return Ok(());
        }
        let (mut arrays, mut casts) = (Vec::<Box<dyn ToSql + Sync>>::new(), Vec::new());
        for column in 0..columns.len() {
            let (mut ints, mut texts, mut blobs) = (Vec::new(), Vec::new(), Vec::new());
            for cell in cells.iter().skip(column).step_by(columns.len()) {
                match *cell {
                    Param::Int(number) => ints.push(number),
                    Param::Text(text) => texts.push(text),
                    Param::Blob(bytes) => blobs.push(bytes),
                }
            }
            let (array, element): (Box<dyn ToSql + Sync>, _) = match cells[column] {
                Param::Int(_) => (Box::new(ints), "bigint"),
                Param::Text(_) => (Box::new(texts), "text"),
                Param::Blob(_) => (Box::new(blobs), "bytea"),
            };
            arrays.push(array);
            casts.push(format!("${}::{element}[]", column + 1));
        }
        let (columns, casts) = (columns.join(", "), casts.join(", "));
        let statement = self.prepare(&format!(
            "INSERT INTO {table} ({columns}) SELECT * FROM unnest({casts}) ON CONFLICT DO NOTHING"
        ))?;
        self.client.execute(&statement, &arrays.iter().map(|array| &**array).collect::<Vec<_>>())?;
        Ok(())
    }
}

impl From<postgres::Error> for Error {
    fn from(error: postgres::Error) -> Self {
        // A server's detail may quote the values of a row, and some of those are secrets.
        let cause =
            error.as_db_error().map_or_else(|| root_cause(&error), |error| error.message().to_owned());
        Self::Database(format!("PostgreSQL: {cause}"))
    }
}
