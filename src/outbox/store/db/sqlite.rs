//! SQLite: one file, one writer at a time.

use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, Executor, Sqlite, SqliteConnection, SqlitePool};
use tokio::time::{Instant, sleep};

use super::{Access, Arg, Database, Dialect, Driver, Pools, Query, Row, sqlite_version};
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::store::schema::{self, Identity};

/// The longest wait for another process's write lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const READERS: u32 = 4;

impl Database for Sqlite {}

impl Driver for Sqlite {
    const DIALECT: &'static Dialect = &Dialect {
        fragments: &[
            ("now", "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)"),
            // A transaction holds the only write lock from its start, so it needs no row locks.
            ("skip_locked", ""),
            ("is_chosen", "id IN (SELECT id FROM chosen)"),
            (
                "for_each",
                "SELECT {columns} FROM w CROSS JOIN resilience_outbox
                 WHERE id IN (SELECT id FROM resilience_outbox WHERE {which})",
            ),
            ("bytewise", ""),
            ("position", "instr"),
            ("location", "(SELECT hex(file) FROM pragma_database_list WHERE name = 'main')"),
            (
                "has_table",
                "EXISTS (SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = $1)",
            ),
        ],
        has_arrays: false,
        notify: None,
        begin: "BEGIN IMMEDIATE",
        lock_schema: None,
        format_1: include_str!("format-1.sqlite.sql"),
        format_2: include_str!("format-2.sqlite.sql"),
        fence: include_str!("fence.sqlite.sql"),
    };

    fn check_version(pool: &SqlitePool) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(sqlite_version::check(pool))
    }

    fn fetch(
        connection: &mut SqliteConnection,
        Query { sql, args, rows }: Query,
        _: bool,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Row>>> {
        debug_assert!(rows.is_empty(), "SQLite has no arrays");
        let query =
            args.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, arg| match arg {
                Arg::Bool(value) => query.bind(value),
                Arg::Int(value) => query.bind(value),
                Arg::Text(value) => query.bind(value),
                Arg::Blob(value) => query.bind(value.as_deref()),
            });
        // Never `fetch_one`: it returns the first row of a `RETURNING` clause and drops the error
        // of the commit that follows, so a full disk would go unnoticed.
        Box::pin(async {
            Ok(query.fetch_all(connection).await?.into_iter().map(Row::new).collect())
        })
    }

    fn run_script<'c>(
        connection: &'c mut SqliteConnection,
        script: &'static str,
    ) -> BoxFuture<'c, sqlx::Result<()>> {
        Box::pin(async move { connection.execute(script).await.map(drop) })
    }
}

pub(super) async fn connect(url: &str, access: Access) -> Result<(Pools, Option<Identity>), Error> {
    let options = url
        .parse::<SqliteConnectOptions>()
        .map_err(Error::database)?
        .create_if_missing(access == Access::Create)
        .synchronous(SqliteSynchronous::Full)
        // On macOS a plain `fsync` does not flush the drive's cache.
        .pragma("fullfsync", "ON")
        .busy_timeout(BUSY_TIMEOUT);
    if access != Access::Create && !options.get_filename().exists() {
        return Err(Error::new(
            ErrorKind::Config,
            "the database file does not exist; check the path",
        ));
    }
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
    let Pools { reader, .. } = Pools::shared(reader, false);
    let pools = Pools { reader, ..Pools::shared(writer.clone(), false) };
    // Open first, to refuse a file from a newer release before its journal mode is changed.
    let identity = schema::open(&*pools.writer, access).await?;
    if access == Access::Create {
        use_write_ahead_log(&writer).await?;
    }
    Ok((pools, identity))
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
