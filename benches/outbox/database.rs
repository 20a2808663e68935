//! Empty databases, and plain sqlx beside the outbox.

use std::fmt;

use reqwest_resilience::outbox::Outbox;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, SqlitePool};
use tempfile::TempDir;

use crate::{PAYLOAD, Result};

pub(crate) enum Server {
    Sqlite,
    #[cfg(feature = "outbox-postgres")]
    Postgres(String),
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::Sqlite) { "SQLite" } else { "PostgreSQL" })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Commits {
    Synced,
    /// So that the disk does not hide the cost of a query.
    Unsynced,
}

pub(crate) enum Plain {
    Sqlite(SqlitePool, #[expect(dead_code, reason = "deleted when dropped")] TempDir),
    #[cfg(feature = "outbox-postgres")]
    Postgres(sqlx::PgPool),
}

/// Evaluates the same expression for either type of pool.
macro_rules! on_pool {
    ($plain:expr, |$pool:ident| $body:expr) => {
        match $plain {
            Plain::Sqlite($pool, _) => $body,
            #[cfg(feature = "outbox-postgres")]
            Plain::Postgres($pool) => $body,
        }
    };
}

impl Server {
    pub(crate) async fn create(&self, commits: Commits) -> Result<(Outbox, Plain)> {
        let is_synced = commits == Commits::Synced;
        let (url, plain) = match self {
            Self::Sqlite => {
                // Not the system's temporary directory, which may be in memory.
                let dir = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
                let url = format!("sqlite://{}/outbox.db?mode=rwc", dir.path().display());
                let sync = if is_synced { SqliteSynchronous::Full } else { SqliteSynchronous::Off };
                let options = url.parse::<SqliteConnectOptions>()?;
                let options = options.journal_mode(SqliteJournalMode::Wal).synchronous(sync);
                let pool = SqlitePoolOptions::new().max_connections(1).connect_with(options);
                (url, Plain::Sqlite(pool.await?, dir))
            }
            #[cfg(feature = "outbox-postgres")]
            Self::Postgres(admin) => {
                let schema = format!("bench_{}", rand::random::<u64>());
                let url = format!(
                    "{admin}?options[search_path]={schema}&options[synchronous_commit]={is_synced}"
                );
                let plain = Plain::Postgres(sqlx::PgPool::connect(&url).await?);
                plain.execute(format!("CREATE SCHEMA {schema}")).await?;
                (url, plain)
            }
        };
        let outbox = match commits {
            Commits::Synced => Outbox::connect(&url).await?,
            Commits::Unsynced => on_pool!(&plain, |pool| Outbox::with_pool(pool.clone()).await?),
        };
        Ok((outbox, plain))
    }
}

impl Plain {
    pub(crate) fn is_sqlite(&self) -> bool {
        matches!(self, Self::Sqlite(..))
    }

    pub(crate) async fn execute(&self, sql: impl Into<String>) -> Result<()> {
        let sql = AssertSqlSafe(sql.into());
        Ok(on_pool!(self, |pool| sqlx::raw_sql(sql).execute(pool).await.map(drop))?)
    }

    pub(crate) async fn create_bare_table(&self) -> Result<()> {
        let (id, blob) =
            if self.is_sqlite() { ("INTEGER", "BLOB") } else { ("BIGSERIAL", "BYTEA") };
        self.execute(format!("CREATE TABLE bare (id {id} PRIMARY KEY, body {blob})")).await
    }

    pub(crate) async fn bare_insert(&self) -> Result<()> {
        let sql = "INSERT INTO bare (body) VALUES ($1)";
        Ok(on_pool!(self, |pool| sqlx::query(sql).bind(PAYLOAD).execute(pool).await.map(drop))?)
    }

    /// A bulk load of the stored format. `state` gives `status`, `due_at` and `line` for row `i`.
    pub(crate) async fn fill(&self, rows: usize, origin: &str, state: &str) -> Result<()> {
        let blob = if self.is_sqlite() { "BLOB" } else { "BYTEA" };
        let body = str::from_utf8(PAYLOAD)?;
        let sql = format!(
            "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
             INSERT INTO resilience_outbox (status, due_at, line, lane, created_at, updated_at,
                 not_before, key_lifetime, repeat, method, url, headers, body)
             SELECT {state}, CAST('{origin}' AS BLOB), 0, 0, 0, 0, 'always', 'POST', '{origin}/',
                 CAST('' AS BLOB), CAST('{body}' AS BLOB) FROM n"
        );
        self.execute(sql.replace("BLOB", blob)).await
    }

    /// Keeps PostgreSQL's upkeep of a large table out of later measurements.
    pub(crate) async fn discard(self) -> Result<()> {
        self.execute("DROP TABLE resilience_outbox").await
    }
}
