//! Opening an outbox.

use std::sync::Arc;

use super::error::Error;
use super::handle::Outbox;
use super::store::db::{Access, Database, Pools};
use super::store::schema::{self, Identity};

/// Opens an [`Outbox`] with settings for PostgreSQL. On SQLite they change nothing.
///
/// ```
/// use reqwest_resilience::outbox::{Error, Outbox};
///
/// /// `url` is such as `postgres://app@bouncer.internal:6432/app`.
/// async fn open(url: &str) -> Result<Outbox, Error> {
///     Outbox::builder().pgbouncer(true).connect(url).await
/// }
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # #[cfg(feature = "outbox-sqlite")] {
/// # let folder = tempfile::tempdir()?;
/// # std::env::set_current_dir(&folder)?;
/// # open("sqlite://outbox.db").await?;
/// # }
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// Opening fails if the URL is not valid, if the database cannot be reached, or if a newer release
/// has upgraded it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OutboxBuilder {
    pgbouncer: bool,
    notify_in_transactions: bool,
}

impl OutboxBuilder {
    /// Makes the outbox work through PgBouncer in transaction mode, or a similar pooler. The
    /// default is `false`.
    ///
    /// It then keeps no prepared statement, which costs some speed. Its workers do not `LISTEN`, so
    /// they find the messages of other processes by
    /// [polling](crate::outbox::Worker::poll_interval).
    pub fn pgbouncer(mut self, is_behind_one: bool) -> Self {
        self.pgbouncer = is_behind_one;
        self
    }

    /// Makes [`Outbox::enqueue_in`] send a `NOTIFY` in your transaction, so that workers start when
    /// it commits and not at their next poll. The default is `false`.
    ///
    /// All transactions that have sent one commit under one lock, so a busy server may slow down.
    pub fn notify_in_transactions(mut self, notify: bool) -> Self {
        self.notify_in_transactions = notify;
        self
    }

    /// As [`Outbox::connect`].
    pub async fn connect(self, url: &str) -> Result<Outbox, Error> {
        self.open(url, Access::Create).await
    }

    /// As [`Outbox::with_pool`].
    pub async fn with_pool<DB: Database>(self, pool: sqlx::Pool<DB>) -> Result<Outbox, Error> {
        DB::check_version(&pool).await?;
        let pools = Pools::of_user(pool, self.pgbouncer && DB::DIALECT.notify.is_some()).await?;
        let identity = schema::open(&*pools.writer, Access::Create).await?;
        Ok(self.finish(pools, identity))
    }

    pub(super) async fn open(self, url: &str, access: Access) -> Result<Outbox, Error> {
        let (pools, identity) = Pools::connect(url, access, self.pgbouncer).await?;
        Ok(self.finish(pools, identity))
    }

    fn finish(self, pools: Pools, identity: Option<Identity>) -> Outbox {
        Outbox {
            pools,
            identity: identity.map(Arc::new),
            hints: Arc::default(),
            body_limit: 1024 * 1024,
            notify_in_transactions: self.notify_in_transactions,
        }
    }
}
