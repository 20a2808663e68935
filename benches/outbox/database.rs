//! Empty databases, and plain sqlx beside the outbox.

use std::fmt;

use reqwest_resilience::outbox::Outbox;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, PgPool, SqlitePool};
use tempfile::TempDir;

use crate::Result;

pub(crate) enum Server {
    Sqlite,
    Postgres(String),
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::Sqlite) { "SQLite" } else { "PostgreSQL" })
    }
}

/// A file of SQLite's or a schema of PostgreSQL's.
pub(crate) struct Database {
    pub(crate) url: String,
    pub(crate) plain: Plain,
}

pub(crate) enum Plain {
    Sqlite(SqlitePool, TempDir),
    Postgres { pool: PgPool, schema: String },
}

impl Server {
    pub(crate) fn has_peer(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    pub(crate) async fn create(&self) -> Result<Database> {
        self.create_with_sqlite_connections(1).await
    }

    pub(crate) async fn create_with_sqlite_connections(&self, size: u32) -> Result<Database> {
        match self {
            Self::Sqlite => {
                // Not the system's temporary directory, which may be in memory.
                let dir = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
                let url = format!("sqlite://{}/outbox.db?mode=rwc", dir.path().display());
                let options = url.parse::<SqliteConnectOptions>()?;
                let options = options
                    .journal_mode(SqliteJournalMode::Wal)
                    .synchronous(SqliteSynchronous::Full);
                let pool = SqlitePoolOptions::new().max_connections(size).connect_with(options);
                Ok(Database { url, plain: Plain::Sqlite(pool.await?, dir) })
            }
            Self::Postgres(admin) => {
                let schema = format!("bench_{}", rand::random::<u64>());
                let url = format!("{admin}?options[search_path]={schema}");
                let create = format!("CREATE SCHEMA {schema}");
                let plain = Plain::Postgres { pool: PgPool::connect(&url).await?, schema };
                let database = Database { url, plain };
                database.execute(create).await?;
                Ok(database)
            }
        }
    }
}

impl Database {
    pub(crate) fn is_sqlite(&self) -> bool {
        matches!(self.plain, Plain::Sqlite(..))
    }

    /// An outbox that syncs only if the plain pool does. On SQLite, `connect` would always sync.
    pub(crate) async fn outbox(&self) -> Result<Outbox> {
        Ok(match &self.plain {
            Plain::Sqlite(pool, _) => Outbox::with_pool(pool.clone()).await?,
            Plain::Postgres { .. } => Outbox::connect(&self.url).await?,
        })
    }

    pub(crate) async fn execute(&self, sql: impl Into<String>) -> Result<()> {
        let script = sqlx::raw_sql(AssertSqlSafe(sql.into()));
        Ok(match &self.plain {
            Plain::Sqlite(pool, _) => script.execute(pool).await.map(drop),
            Plain::Postgres { pool, .. } => script.execute(pool).await.map(drop),
        }?)
    }

    /// Keeps PostgreSQL's upkeep of these tables out of later measurements.
    pub(crate) async fn discard(self) -> Result<()> {
        if let Plain::Postgres { schema, .. } = &self.plain {
            self.execute(format!("DROP SCHEMA {schema} CASCADE")).await?;
        }
        match self.plain {
            Plain::Sqlite(pool, dir) => {
                pool.close().await;
                drop(dir);
            }
            Plain::Postgres { pool, .. } => pool.close().await,
        }
        Ok(())
    }
}
