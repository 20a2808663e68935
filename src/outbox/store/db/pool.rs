//! Pools and sessions, whatever the database.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use super::connection::{Connection, TIMEOUT, within};
use super::watchdog::{Watch, Watchdog};
use super::{Dialect, Driver, OnNotify, Row, Scripts, Statement};
use crate::outbox::error::Error;

/// Each of a default pool's 10 connections may lead to a standby, and a retry closes one of them.
const RETRIES: u32 = 10;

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
    /// Begins a transaction that another process may end if it goes silent while it holds locks.
    /// Work for a user's call must not use this: the user may stop polling, and nothing would
    /// repeat it.
    fn begin_for_worker(&self) -> BoxFuture<'_, Result<Box<dyn Transaction>, Error>>;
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

/// Runs a transaction again if the database rolled it back, because of a conflict or because the
/// server is a standby.
pub(crate) async fn retry_rollbacks<T, F>(run: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    for _ in 0..RETRIES {
        match run().await {
            Err(error) if error.is_conflict() || error.is_read_only() => {}
            result => return result,
        }
    }
    run().await
}

/// Repeats `work` while it finds the database locked, until `time_limit` has passed.
pub(crate) async fn retry_while_locked<T, F>(
    time_limit: Duration,
    pause: Duration,
    work: impl Fn() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let started = Instant::now();
    loop {
        match work().await {
            Err(error) if error.is_locked() && started.elapsed() < time_limit => sleep(pause).await,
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
    /// Reads and writes through one pool, which may be the user's.
    pub(crate) async fn shared<DB: Driver>(
        pool: sqlx::Pool<DB>,
        pgbouncer: bool,
    ) -> Result<Self, Error> {
        let scripts = within(TIMEOUT, DB::scripts(&pool)).await?;
        let worker_scripts = scripts.beginning_with(DB::DIALECT.label_worker);
        let watchdog = Watchdog::of(&pool).await?;
        let pool = Arc::new(SqlxPool { pool, pgbouncer, scripts, worker_scripts, watchdog });
        Ok(Self { reader: pool.clone(), writer: pool })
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
            Some(("postgres" | "postgresql", _)) => super::postgres::connect(url, pgbouncer).await,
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
        let (time_limit, pause) = (Duration::from_secs(5), Duration::from_millis(10));
        let run = || self.writer.run(Statement::new(enable));
        retry_while_locked(time_limit, pause, run).await.map(drop)
    }
}

struct SqlxPool<DB: Driver> {
    pool: sqlx::Pool<DB>,
    pgbouncer: bool,
    scripts: Scripts,
    worker_scripts: Scripts,
    watchdog: Option<Arc<Watchdog<DB>>>,
}

impl<DB: Driver> SqlxPool<DB> {
    async fn begin_with(&self, scripts: &Scripts) -> Result<Box<dyn Transaction>, Error> {
        let mut connection = self.acquire().await?;
        connection.begin(scripts).await?;
        Ok(Box::new(connection))
    }

    async fn acquire(&self) -> Result<Connection<DB>, Error> {
        loop {
            let acquire = within(TIMEOUT, self.pool.acquire());
            if let Some(pooled) = Watch::new(&self.watchdog).unless_replaced(acquire).await {
                return Ok(Connection::new(pooled?, Watch::new(&self.watchdog), self.pgbouncer));
            }
        }
    }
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
            let mut connection = self.acquire().await?;
            // sqlx parses and runs a statement in two round trips. Only a transaction keeps
            // PgBouncer from sending them to different server connections.
            if self.pgbouncer {
                connection.begin(&Scripts::new("BEGIN", "")).await?;
            }
            let rows = connection.fetch(statement).await?;
            connection.finish().await.map(|()| rows)
        })
    }

    fn begin(&self) -> BoxFuture<'_, Result<Box<dyn Transaction>, Error>> {
        Box::pin(self.begin_with(&self.scripts))
    }

    fn begin_for_worker(&self) -> BoxFuture<'_, Result<Box<dyn Transaction>, Error>> {
        Box::pin(self.begin_with(&self.worker_scripts))
    }

    fn listen<'a>(
        &'a self,
        channel: &'a str,
        on: OnNotify<'a>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let mut watch = Watch::new(&self.watchdog);
            tokio::select! {
                ended = DB::listen(&self.pool, channel, on) => ended.map_err(Error::database),
                () = watch.replaced() => Ok(()),
            }
        })
    }
}
