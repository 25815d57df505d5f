//! Has PostgreSQL spread the large tables over data servers, as hash partitions behind `postgres_fdw`.

use postgres::config::{Host, SslMode};

use super::{Error, Location, Sql, Store, params, schema};

const TABLES: [&str; 2] = ["reports", "rollups"];

/// The store must hold no reports yet. The coordinator reaches each data server by the same URL.
pub fn distribute(url: &str, data_servers: &[String]) -> Result<(), Error> {
    let coordinator = Store::open(Location::postgres(url)?)?;
    let servers = data_servers.iter().map(|url| Location::postgres(url).map(Store::untouched));
    let servers = servers.collect::<Result<Vec<_>, _>>()?;
    coordinator.write(|sql| {
        sql.script("LOCK TABLE reports, rollups")?;
        if sql.number("SELECT COUNT(*) FROM hosts", params![])? > 0 {
            let advice = "back it up, distribute a new database, and restore into that";
            return Err(Error::Usage(format!("the store already has hosts; {advice}")));
        }
        sql.script("CREATE EXTENSION IF NOT EXISTS postgres_fdw")?;
        for table in TABLES {
            sql.script(&format!(
                "CREATE TABLE spread (LIKE {table}) PARTITION BY HASH (host);
                 DROP TABLE {table}; ALTER TABLE spread RENAME TO {table}"
            ))?;
        }
        for (number, server) in servers.iter().enumerate() {
            server.write(prepare_data_server)?;
            attach(sql, &server.location, number, servers.len())?;
        }
        // Proves that the coordinator can reach them all.
        sql.number("SELECT COUNT(*) FROM reports", params![]).map(drop)
    })
}

fn prepare_data_server(sql: &mut dyn Sql) -> Result<(), Error> {
    let script = schema::LARGE_TABLES
        .replace("TABLE ", "TABLE IF NOT EXISTS ")
        .replace("INDEX ", "INDEX IF NOT EXISTS ");
    sql.script(&format!("SET LOCAL search_path = public; {script}"))?;
    match sql.first("SELECT host FROM reports UNION ALL SELECT host FROM rollups LIMIT 1", params![])? {
        Some(_) => {
            Err(Error::Usage("a data server holds another store's reports; give it an empty database".into()))
        }
        None => Ok(()),
    }
}

fn attach(sql: &mut dyn Sql, server: &Location, number: usize, servers: usize) -> Result<(), Error> {
    let Location::Postgres(config) = server else { unreachable!("data servers are given as URLs") };
    let host = |host: &Host| match host {
        Host::Tcp(name) => name.clone(),
        Host::Unix(folder) => folder.display().to_string(),
    };
    let hosts = config.get_hosts().iter().map(host).collect::<Vec<_>>().join(",");
    let ports = config.get_ports().iter().map(u16::to_string).collect::<Vec<_>>().join(",");
    let tls = if config.get_ssl_mode() == SslMode::Disable { "disable" } else { "verify-full" };
    let password = String::from_utf8_lossy(config.get_password().unwrap_or_default());
    let (database, user) = (config.get_dbname().unwrap_or_default(), config.get_user().unwrap_or_default());
    // These statements take no parameters, so the server's own `format` does the quoting.
    let template = format!(
        "DROP SERVER IF EXISTS data_{number} CASCADE;
         CREATE SERVER data_{number} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host %L, port %L, dbname %L,
             sslmode '{tls}', target_session_attrs 'read-write', options '-c synchronous_commit=on',
             connect_timeout '10', tcp_user_timeout '10000', keepalives_idle '10', batch_size '100', fetch_size '1000');
         CREATE USER MAPPING FOR CURRENT_USER SERVER data_{number} OPTIONS (user %L, password %L)"
    );
    let quoted = sql.first(
        "SELECT format($1::text, $2::text, $3::text, $4::text, $5::text, $6::text)",
        params![&template[..], &hosts[..], &ports[..], database, user, &password[..]],
    )?;
    sql.script(quoted.as_ref().map_or("", |row| row.text(0)))?;
    TABLES.iter().try_for_each(|table| {
        sql.script(&format!(
            "CREATE FOREIGN TABLE {table}_{number} PARTITION OF {table}
             FOR VALUES WITH (MODULUS {servers}, REMAINDER {number})
             SERVER data_{number} OPTIONS (schema_name 'public', table_name '{table}')"
        ))
    })
}
