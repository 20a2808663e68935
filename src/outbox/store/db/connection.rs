//! A connection that the outbox has taken from a pool, and the transactions on it.
//!
//! sqlx pings each connection that returns to its pool, with no timeout. After a failover, the hung
//! connections would fill the pool, which may be the user's. So we close them instead. sqlx's
//! transaction type cannot close its connection, so a transaction here is a plain `BEGIN` script.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sqlx::pool::PoolConnection;
use sqlx::{Connection as _, SqlSafeStr, SqlStr};
use tokio::time::timeout;

use super::watchdog::Watch;
use super::{Driver, Row, Scripts, Session, Statement, Transaction};
use crate::outbox::error::{Error, ErrorKind};

/// The longest wait for a connection, a statement or a commit.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// A migration may have to index every message.
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(60 * 60);
/// The time that a connection gets to show that it is alive.
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Connection<DB: Driver> {
    /// It is `None` once its server has been replaced.
    pooled: Option<PoolConnection<DB>>,
    watch: Watch<DB>,
    pgbouncer: bool,
    /// The last statement may still be running.
    is_busy: bool,
    /// The scripts of the transaction that may be open.
    transaction: Option<Scripts>,
}

impl<DB: Driver> Connection<DB> {
    pub(super) fn new(pooled: PoolConnection<DB>, watch: Watch<DB>, pgbouncer: bool) -> Self {
        Self { pooled: Some(pooled), watch, pgbouncer, is_busy: false, transaction: None }
    }

    pub(super) async fn begin(&mut self, scripts: &Scripts) -> Result<(), Error> {
        self.transaction = Some(scripts.clone());
        self.run(|raw| Box::pin(within(TIMEOUT, DB::run_script(raw, scripts.begin.clone())))).await
    }

    /// Commits the transaction, if one is open.
    pub(super) async fn finish(mut self) -> Result<(), Error> {
        if let Some(commit) = self.transaction.as_ref().map(|scripts| scripts.commit.clone()) {
            self.run(|raw| Box::pin(within(TIMEOUT, DB::run_script(raw, commit)))).await?;
            self.transaction = None;
        }
        Ok(())
    }

    async fn run<T>(
        &mut self,
        work: impl FnOnce(&mut DB::Connection) -> BoxFuture<'_, Result<T, Error>>,
    ) -> Result<T, Error> {
        self.is_busy = true;
        if let Some(pooled) = &mut self.pooled
            && let Some(result) = self.watch.unless_replaced(work(pooled)).await
        {
            self.is_busy = result.is_err();
            return result;
        }
        drop(self.pooled.take().map(PoolConnection::detach));
        let message = "the database gave no answer, and another server has taken its place";
        Err(Error::new(ErrorKind::Database, message))
    }
}

impl<DB: Driver> Session for Connection<DB> {
    fn fetch(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>> {
        let pgbouncer = self.pgbouncer;
        Box::pin(self.run(move |raw| Box::pin(fetch::<DB>(raw, statement, pgbouncer))))
    }
}

impl<DB: Driver> Transaction for Connection<DB> {
    fn run_script(&mut self, script: &'static str) -> BoxFuture<'_, Result<(), Error>> {
        let script = script.into_sql_str();
        Box::pin(self.run(|raw| Box::pin(within(SCRIPT_TIMEOUT, DB::run_script(raw, script)))))
    }

    fn commit(self: Box<Self>) -> BoxFuture<'static, Result<(), Error>> {
        Box::pin(self.finish())
    }
}

impl<DB: Driver> Drop for Connection<DB> {
    fn drop(&mut self) {
        let rollback = self.transaction.take().map(|scripts| scripts.rollback);
        if let Some(pooled) = self.pooled.take().filter(|_| self.is_busy || rollback.is_some()) {
            let mut clean_up = Box::pin(Unproven(Some(pooled)).clean_up(rollback));
            // The first poll sends the rollback, even if the runtime is not run again for a while.
            if (&mut clean_up).now_or_never().is_none() {
                tokio::spawn(timeout(PING_TIMEOUT, clean_up));
            }
        }
    }
}

/// A connection that is closed when dropped, unless it has shown that it is ready for more work.
struct Unproven<DB: Driver>(Option<PoolConnection<DB>>);

impl<DB: Driver> Unproven<DB> {
    async fn clean_up(mut self, rollback: Option<SqlStr>) {
        let Some(pooled) = &mut self.0 else { return };
        let answer = match rollback {
            Some(script) => DB::run_script(pooled, script).await,
            None => pooled.ping().await,
        };
        // Taken out of here, it returns to the pool.
        self.0.take_if(|_| answer.is_ok());
    }
}

impl<DB: Driver> Drop for Unproven<DB> {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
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
        let result = within(TIMEOUT, DB::fetch(connection, query, !pgbouncer)).await;
        if let Some(script) = DB::DIALECT.disconnect
            && result.as_ref().is_err_and(Error::is_read_only)
        {
            // During a failover, the address may lead to a standby. A pool would keep that
            // connection, and go on failing after the address has moved.
            let _ = within(PING_TIMEOUT, DB::run_script(connection, script.into_sql_str())).await;
        }
        rows.extend(result?);
    }
    Ok(rows)
}

/// Adds a timeout, because sqlx waits forever for a server that has stopped answering.
pub(super) async fn within<T>(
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
