//! SQLite: one file, one writer at a time.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Sqlite, SqliteConnection, SqlitePool};
use tokio::time::{Instant, sleep};

use super::{Database, Dialect, Driver, Pools, Row, Statement, sqlite_version};
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::store::schema;

/// The longest wait for another process's write lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const READERS: u32 = 4;

impl Database for Sqlite {}

impl Driver for Sqlite {
    const DIALECT: &'static Dialect = &Dialect {
        now: "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)",
        // A transaction holds the only write lock from its start, so it needs no row locks.
        skip_locked: "",
        is_chosen: "id IN (SELECT id FROM chosen)",
        begin: "BEGIN IMMEDIATE",
        find_table: "SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = $1",
        lock_schema: None,
        migrations: &[include_str!("format-1.sqlite.sql")],
    };

    fn check_version(pool: &SqlitePool) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(sqlite_version::check(pool))
    }

    fn fetch(
        connection: &mut SqliteConnection,
        statement: Statement,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Row>>> {
        Box::pin(statement.run::<Self>(connection))
    }
}

pub(super) async fn connect(url: &str) -> Result<Pools, Error> {
    let options = url
        .parse::<SqliteConnectOptions>()
        .map_err(Error::database)?
        .create_if_missing(true)
        .synchronous(SqliteSynchronous::Full)
        // On macOS a plain `fsync` does not flush the drive's cache.
        .pragma("fullfsync", "ON")
        .busy_timeout(BUSY_TIMEOUT);
    let pool = |size| {
        SqlitePoolOptions::new()
            .max_connections(size)
            .test_before_acquire(false)
            .connect_lazy_with(options.clone())
    };
    // Writers queue for one connection. With several connections, they would poll for SQLite's
    // lock, and a busy worker could starve `enqueue`.
    let (writer, reader) = (pool(1), pool(READERS));
    sqlite_version::check(&writer).await?;
    require_file(&writer).await?;
    // Migrate first, to refuse a file from a newer release before its journal mode is changed.
    schema::migrate(&writer).await?;
    use_write_ahead_log(&writer).await?;
    Ok(Pools { reader: Arc::new(reader), writer: Arc::new(writer) })
}

async fn require_file(pool: &SqlitePool) -> Result<(), Error> {
    let file = sqlx::query("SELECT 1 FROM pragma_database_list WHERE name = 'main' AND file <> ''");
    match file.fetch_optional(pool).await.map_err(Error::database)? {
        Some(_) => Ok(()),
        None => Err(Error::new(
            ErrorKind::Config,
            "an in-memory or temporary SQLite database would lose its messages; \
             name a file, as in `sqlite://outbox.db`",
        )),
    }
}

/// SQLite does not apply its busy timeout to this change, so this retries while another process
/// that is starting holds the lock.
async fn use_write_ahead_log(pool: &SqlitePool) -> Result<(), Error> {
    const SQLITE_BUSY: &str = "5";
    let give_up = Instant::now() + BUSY_TIMEOUT;
    loop {
        match sqlx::query("PRAGMA journal_mode = WAL").execute(pool).await {
            Err(sqlx::Error::Database(error))
                if error.code().as_deref() == Some(SQLITE_BUSY) && Instant::now() < give_up =>
            {
                sleep(Duration::from_millis(10)).await;
            }
            result => return result.map(drop).map_err(Error::database),
        }
    }
}
