//! Pools, connections and transactions, whatever the database.

use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::{SqlSafeStr, SqlStr};
use tokio::time::{Instant, sleep, timeout};

use super::{Dialect, Driver, OnNotify, Overrides, Row, Statement};
use crate::outbox::error::{Error, ErrorKind};

/// The longest wait for a connection, a statement or a commit.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A script may have to index every message.
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(60 * 60);
const RETRIES_ON_CONFLICT: u32 = 10;

/// Something that runs statements: a transaction, or a pool that commits each.
pub(crate) trait Session: Send {
    fn fetch(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>>;
}

/// A transaction, rolled back when dropped.
pub(crate) trait Transaction: Session {
    fn run_script(&mut self, script: &'static str) -> BoxFuture<'_, Result<(), Error>>;
    fn commit(self: Box<Self>) -> BoxFuture<'static, Result<(), Error>>;
}

pub(crate) trait Pool: Send + Sync {
    fn dialect(&self) -> &'static Dialect;
    fn is_behind_pgbouncer(&self) -> bool;
    /// Runs and commits one statement.
    fn run(&self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>>;
    fn begin(&self) -> BoxFuture<'_, Result<Box<dyn Transaction>, Error>>;
    fn listen<'a>(&'a self, channel: &'a str, on: OnNotify<'a>)
    -> BoxFuture<'a, Result<(), Error>>;
}

impl Session for &dyn Pool {
    fn fetch(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>> {
        self.run(statement)
    }
}

/// Runs a statement that always yields one row.
pub(crate) async fn one_row(session: &mut dyn Session, statement: Statement) -> Result<Row, Error> {
    let row = session.fetch(statement).await?.pop();
    row.ok_or_else(|| Error::database(sqlx::Error::RowNotFound))
}

/// Runs a transaction again if the database rolls it back because of a conflict with another.
pub(crate) async fn retry_conflicts<T, F>(run: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    for _ in 0..RETRIES_ON_CONFLICT {
        match run().await {
            Err(error) if error.is_conflict() => {}
            result => return result,
        }
    }
    run().await
}

/// Runs `work` again after each `pause` while the database is locked, for up to `patience`.
pub(crate) async fn retry_while_locked<T, F>(
    patience: Duration,
    pause: Duration,
    work: impl Fn() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let started = Instant::now();
    loop {
        match work().await {
            Err(error) if error.is_locked() && started.elapsed() < patience => sleep(pause).await,
            result => return result,
        }
    }
}

/// The pools of one outbox. Both are the same pool, except for a SQLite file that we opened.
#[derive(Clone)]
pub(crate) struct Pools {
    pub(crate) reader: Arc<dyn Pool>,
    pub(crate) writer: Arc<dyn Pool>,
}

impl Pools {
    pub(crate) fn shared<DB: Driver>(pool: sqlx::Pool<DB>, pgbouncer: bool) -> Self {
        Self::of(SqlxPool { pool, pgbouncer, overrides: None })
    }

    /// Wraps the user's pool, whose settings may not suit the outbox's own transactions.
    pub(crate) async fn of_user<DB: Driver>(
        pool: sqlx::Pool<DB>,
        pgbouncer: bool,
    ) -> Result<Self, Error> {
        let overrides = bounded(DB::overrides(&pool)).await?;
        Ok(Self::of(SqlxPool { pool, pgbouncer, overrides }))
    }

    fn of(pool: impl Pool + 'static) -> Self {
        let pool = Arc::new(pool);
        Self { reader: pool.clone(), writer: pool }
    }

    /// Connects to the database at `url`. A missing SQLite file is created if `may_create` is set.
    #[cfg_attr(
        not(all(feature = "outbox-sqlite", feature = "outbox-postgres")),
        expect(unused_variables)
    )]
    pub(crate) async fn connect(
        url: &str,
        may_create: bool,
        pgbouncer: bool,
    ) -> Result<Self, Error> {
        match url.split_once(':') {
            #[cfg(feature = "outbox-sqlite")]
            Some(("sqlite", _)) => super::sqlite::connect(url, may_create).await,
            #[cfg(feature = "outbox-postgres")]
            Some(("postgres" | "postgresql", _)) => super::postgres::connect(url, pgbouncer),
            _ => Err(Error::config(
                "the database URL must look like `sqlite://outbox.db` (feature `outbox-sqlite`) or \
                 `postgres://user@host/database` (feature `outbox-postgres`)",
            )),
        }
    }

    /// Sets a SQLite file to use a write-ahead log. SQLite does not apply its busy timeout to this
    /// change, so this retries while another process that is starting holds the lock.
    pub(crate) async fn enable_log(&self) -> Result<(), Error> {
        let Some(enable) = self.writer.dialect().enable_log else { return Ok(()) };
        let (patience, pause) = (Duration::from_secs(5), Duration::from_millis(10));
        let run = || self.writer.run(Statement::new(enable));
        retry_while_locked(patience, pause, run).await.map(drop)
    }
}

struct SqlxPool<DB: Driver> {
    pool: sqlx::Pool<DB>,
    pgbouncer: bool,
    overrides: Option<Overrides>,
}

impl<DB: Driver> Pool for SqlxPool<DB> {
    fn dialect(&self) -> &'static Dialect {
        DB::DIALECT
    }

    fn is_behind_pgbouncer(&self) -> bool {
        self.pgbouncer
    }

    fn run(&self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>> {
        Box::pin(async {
            if statement.has_no_rows() {
                return Ok(Vec::new());
            }
            if !self.pgbouncer {
                let mut connection = bounded(self.pool.acquire()).await?;
                return fetch::<DB>(&mut connection, statement, false).await;
            }
            // sqlx parses and runs a statement in two round trips. Only a transaction keeps
            // PgBouncer from sending them to different server connections.
            let mut tx = bounded(self.pool.begin()).await?;
            let rows = fetch::<DB>(&mut tx, statement, true).await?;
            bounded(tx.commit()).await.map(|()| rows)
        })
    }

    fn begin(&self) -> BoxFuture<'_, Result<Box<dyn Transaction>, Error>> {
        Box::pin(async {
            let (begin, commit) = match self.overrides.clone() {
                Some(Overrides { begin, commit }) => (begin, Some(commit)),
                None => (DB::DIALECT.begin.into_sql_str(), None),
            };
            let tx = bounded(self.pool.begin_with(begin)).await?;
            Ok(Box::new(OwnTransaction { tx, pgbouncer: self.pgbouncer, commit }) as _)
        })
    }

    fn listen<'a>(
        &'a self,
        channel: &'a str,
        on: OnNotify<'a>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move { DB::listen(&self.pool, channel, on).await.map_err(Error::database) })
    }
}

struct OwnTransaction<DB: Driver> {
    tx: sqlx::Transaction<'static, DB>,
    pgbouncer: bool,
    /// From the pool's [`Overrides`].
    commit: Option<SqlStr>,
}

impl<DB: Driver> Session for OwnTransaction<DB> {
    fn fetch(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>> {
        Box::pin(fetch::<DB>(self.tx.deref_mut(), statement, self.pgbouncer))
    }
}

impl<DB: Driver> Transaction for OwnTransaction<DB> {
    fn run_script(&mut self, script: &'static str) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(within(SCRIPT_TIMEOUT, DB::run_script(self.tx.deref_mut(), script.into_sql_str())))
    }

    fn commit(mut self: Box<Self>) -> BoxFuture<'static, Result<(), Error>> {
        Box::pin(bounded(async move {
            if let Some(commit) = self.commit.take() {
                DB::run_script(self.tx.deref_mut(), commit).await?;
            }
            self.tx.commit().await
        }))
    }
}

/// The connection of a user's transaction.
pub(crate) struct UserTransaction<'a, DB: Driver> {
    pub(crate) connection: &'a mut DB::Connection,
    pub(crate) pgbouncer: bool,
}

impl<DB: Driver> Session for UserTransaction<'_, DB> {
    fn fetch(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>> {
        Box::pin(fetch::<DB>(self.connection, statement, self.pgbouncer))
    }
}

async fn fetch<DB: Driver>(
    connection: &mut DB::Connection,
    statement: Statement,
    pgbouncer: bool,
) -> Result<Vec<Row>, Error> {
    let mut rows = Vec::new();
    for query in statement.into_queries(DB::DIALECT) {
        rows.extend(bounded(DB::fetch(connection, query, !pgbouncer)).await?);
    }
    Ok(rows)
}

async fn bounded<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
    within(TIMEOUT, work).await
}

/// Adds a timeout, because sqlx waits forever for a server that has stopped answering.
async fn within<T>(
    limit: Duration,
    work: impl Future<Output = sqlx::Result<T>>,
) -> Result<T, Error> {
    match timeout(limit, work).await {
        Ok(result) => result.map_err(Error::database),
        Err(_) => Err(Error::new(
            ErrorKind::Database,
            format!("the database gave no answer in {limit:?}; it may be down or locked"),
        )),
    }
}
