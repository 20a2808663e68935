//! Finding out why PostgreSQL gives no answer, from a second connection.
//!
//! A short timeout would fail every statement of a server that is only slow. So a statement keeps
//! its long timeout, and meanwhile this looks for two causes that waiting does not cure:
//!
//! - A failover. A server whose machine has died closes no connection, so they all hang.
//! - A frozen worker, whose open transaction holds the locks that the statement needs.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use sqlx::{ConnectOptions, Connection};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Driver;
use super::connection::{PING_TIMEOUT, TIMEOUT, within};
use crate::outbox::error::Error;
use crate::util::sync::Lock;

/// The wait before the first check, and the least time between two checks.
const INTERVAL: Duration = Duration::from_secs(1);

/// What a server says about itself.
#[derive(Clone, Copy)]
pub(crate) struct Server {
    /// The time of its start, which tells it from every other server.
    pub(crate) id: i64,
    /// It accepts writes, and runs no long statement of an outbox. A statement that has had no
    /// answer must then be waiting for another server.
    pub(crate) is_ready: bool,
}

pub(super) struct Watchdog<DB: Driver> {
    pool: sqlx::Pool<DB>,
    /// The id of the last server that was seen.
    server: watch::Sender<i64>,
    next_check: Lock<Instant>,
}

impl<DB: Driver> Watchdog<DB> {
    /// Returns `None` if the database does not tell which server it is.
    pub(super) async fn of(pool: &sqlx::Pool<DB>) -> Result<Option<Arc<Self>>, Error> {
        let mut connection = within(TIMEOUT, pool.acquire()).await?;
        let server = timeout(TIMEOUT, DB::server(&mut connection)).await.ok().flatten();
        Ok(server.map(|server| {
            let (server, next_check) = (watch::Sender::new(server.id), Lock::new(Instant::now()));
            Arc::new(Self { pool: pool.clone(), server, next_check })
        }))
    }

    async fn keep_checking(&self) {
        loop {
            if self.take_turn_to_check() {
                let _ = timeout(PING_TIMEOUT, self.check()).await;
            }
            sleep(INTERVAL / 4).await;
        }
    }

    /// All the statements that wait on one pool share one check in each interval.
    fn take_turn_to_check(&self) -> bool {
        let (mut next, now) = (self.next_check.lock(), Instant::now());
        let is_due = now >= *next;
        if is_due {
            *next = now + INTERVAL;
        }
        is_due
    }

    async fn check(&self) -> sqlx::Result<()> {
        let mut connection = self.pool.connect_options().connect().await?;
        DB::end_frozen_sessions(&mut connection).await;
        let server = DB::server(&mut connection).await;
        let _ = connection.close().await;
        if let Some(Server { id, is_ready: true }) = server
            && id != *self.server.borrow()
        {
            // The idle connections lead to the old server too, and each would hang once.
            iter::from_fn(|| self.pool.try_acquire()).for_each(|idle| drop(idle.detach()));
            self.server.send_replace(id);
        }
        Ok(())
    }
}

/// Notices when the server is replaced after this value was made.
pub(super) struct Watch<DB: Driver>(Option<(Arc<Watchdog<DB>>, watch::Receiver<i64>)>);

impl<DB: Driver> Watch<DB> {
    pub(super) fn new(watchdog: &Option<Arc<Watchdog<DB>>>) -> Self {
        Self(watchdog.as_ref().map(|watchdog| (watchdog.clone(), watchdog.server.subscribe())))
    }

    /// Drops `work` and returns `None` if it waits for a server that has been replaced.
    pub(super) async fn unless_replaced<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let Some((watchdog, server)) = &mut self.0 else { return Some(work.await) };
        let replaced = async {
            sleep(INTERVAL).await;
            tokio::select! {
                biased;
                _ = server.changed() => {}
                () = Box::pin(watchdog.keep_checking()) => {}
            }
        };
        tokio::select! {
            biased;
            result = work => Some(result),
            () = replaced => None,
        }
    }

    /// Completes when some other wait has shown that the server was replaced.
    pub(super) async fn replaced(&mut self) {
        match &mut self.0 {
            Some((_, server)) => drop(server.changed().await),
            None => std::future::pending().await,
        }
    }
}
