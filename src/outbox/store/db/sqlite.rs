//! SQLite: one file, one writer at a time.

use std::path::Path;
use std::time::Duration;

use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};
use sqlx::{AssertSqlSafe, Executor, SqlStr, Sqlite, SqliteConnection, SqlitePool};

use super::{Arg, Database, Dialect, Driver, Pools, Query, Row, Scripts, sqlite_version};
use crate::outbox::error::Error;

/// The longest wait for another process's write lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const READERS: u32 = 4;

/// The settings of the outbox's own writes. Each lists its acceptable values. If a connection has
/// none of them, the first is set.
const PRAGMAS: [(&str, &[i64]); 3] = [
    // A commit is synced. On macOS a plain `fsync` does not flush the drive's cache.
    ("synchronous", &[2, 3]),
    ("fullfsync", &[1]),
    // Deleted content is overwritten.
    ("secure_delete", &[1]),
];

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
            ("least", "min"),
            ("position", "instr"),
            ("location", "(SELECT hex(file) FROM pragma_database_list WHERE name = 'main')"),
            (
                "has_table",
                "EXISTS (SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = $1)",
            ),
        ],
        has_arrays: false,
        notify: None,
        label_worker: "",
        disconnect: None,
        enable_log: Some("PRAGMA journal_mode = WAL"),
        erase_log: Some("PRAGMA wal_checkpoint(TRUNCATE)"),
        lock_schema: None,
        format_1: include_str!("format-1.sqlite.sql"),
        format_2: include_str!("format-2.sqlite.sql"),
    };

    async fn check_version(pool: &SqlitePool) -> Result<(), Error> {
        sqlite_version::check(pool).await
    }

    /// SQLite cannot change its settings for one transaction, so they are restored after it.
    async fn scripts(pool: &SqlitePool) -> sqlx::Result<Scripts> {
        let (mut set, mut restore) = (String::new(), String::new());
        for (name, wanted) in PRAGMAS {
            let read = sqlx::query_scalar(AssertSqlSafe(format!("PRAGMA {name}")));
            let value: i64 = read.fetch_one(pool).await?;
            if !wanted.contains(&value) {
                set += &format!("PRAGMA {name} = {};", wanted[0]);
                // SQLite reports `FAST` as 2, but would read that number as `ON`.
                let value = if value == 2 { "FAST".into() } else { value.to_string() };
                restore += &format!("PRAGMA {name} = {value};");
            }
        }
        Ok(Scripts::new(&(set + "BEGIN IMMEDIATE"), &restore))
    }

    async fn fetch(
        connection: &mut SqliteConnection,
        Query { sql, args, rows }: Query,
        _keep_prepared: bool,
    ) -> sqlx::Result<Vec<Row>> {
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
        Ok(query.fetch_all(connection).await?.into_iter().map(Row::new).collect())
    }

    async fn run_script(connection: &mut SqliteConnection, script: SqlStr) -> sqlx::Result<()> {
        connection.execute(script).await.map(drop)
    }
}

pub(crate) async fn connect(url: &str, may_create: bool) -> Result<Pools, Error> {
    let options = url
        .parse::<SqliteConnectOptions>()
        .map_err(Error::database)?
        .create_if_missing(may_create)
        .busy_timeout(BUSY_TIMEOUT);
    let options = PRAGMAS
        .iter()
        .fold(options, |options, (name, values)| options.pragma(*name, values[0].to_string()));
    let is_new = !options.get_filename().exists();
    if is_new && !may_create {
        return Err(Error::config("the database file does not exist; check the path"));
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
    if is_new {
        make_private(options.get_filename()).await?;
    }
    let Pools { reader, .. } = Pools::shared(reader, false).await?;
    Ok(Pools { reader, ..Pools::shared(writer, false).await? })
}

async fn require_file(pool: &SqlitePool) -> Result<(), Error> {
    let file = sqlx::query("SELECT 1 FROM pragma_database_list WHERE name = 'main' AND file <> ''");
    match file.fetch_optional(pool).await.map_err(Error::database)? {
        Some(_) => Ok(()),
        None => Err(Error::config(
            "an in-memory or temporary SQLite database would lose its messages; \
             name a file, as in `sqlite://outbox.db`",
        )),
    }
}

/// Lets only the owner read a new file. SQLite gives the `-wal` and `-shm` files the same mode.
#[cfg_attr(not(unix), expect(unused_variables))]
async fn make_private(file: &Path) -> Result<(), Error> {
    #[cfg(unix)]
    tokio::fs::set_permissions(file, std::os::unix::fs::PermissionsExt::from_mode(0o600))
        .await
        .map_err(|error| Error::database(error.into()))?;
    Ok(())
}
