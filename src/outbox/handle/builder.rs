//! Opening an outbox.

use std::sync::Arc;

use super::Outbox;
use super::hints::Hints;
use crate::outbox::error::Error;
use crate::outbox::store::db::{Database, Pools};
use crate::outbox::store::schema::{self, Access, Identity};

/// # Opening
impl Outbox {
    /// The number of the stored format that this release reads and writes.
    pub const FORMAT: u32 = schema::FORMAT;

    /// Opens the outbox at a URL such as `sqlite://outbox.db` or `postgres://user@host/database`,
    /// and creates its tables. Any number of processes may do so at once.
    ///
    /// A missing SQLite file is created, and only its owner can read it. It gets a write-ahead log
    /// that is synced on every commit. SQLite before 3.51.3 can lose commits and is refused, except
    /// for the backports from 3.50.7 and 3.44.6. The handle opens up to 5 connections to SQLite. For
    /// PostgreSQL it pools up to 10, and each worker opens one more to listen. While a statement
    /// waits, a check opens one more each second.
    ///
    /// An outbox of an earlier format is migrated in one transaction, so stop the workers of that
    /// format first. One of a newer format is refused and left as it is.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder().connect(url).await
    }

    /// Opens the outbox in the database of your own pool, and creates or migrates its tables.
    ///
    /// An enqueue is as durable as your own commits are. A worker's commits are always synced, so
    /// that no crash can hide that a request was sent. Give the pool more than one connection,
    /// since a worker also reads. A SQLite that can lose commits is refused, as in
    /// [`connect`](Self::connect).
    pub async fn with_pool<DB: Database>(pool: sqlx::Pool<DB>) -> Result<Self, Error> {
        Self::builder().with_pool(pool).await
    }

    /// Returns a builder, to open an outbox with settings such as those for PgBouncer.
    pub fn builder() -> OutboxBuilder {
        OutboxBuilder::default()
    }
}

/// Opens an [`Outbox`] with settings for PostgreSQL. On SQLite they change nothing.
///
/// ```
/// use reqwest_resilience::outbox::{Error, Outbox};
///
/// /// `url` is such as `postgres://app@bouncer.internal:6432/app`.
/// async fn open(url: &str) -> Result<Outbox, Error> {
///     Outbox::builder().pgbouncer(true).connect(url).await
/// }
/// # #[cfg(feature = "outbox-sqlite")]
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let folder = tempfile::tempdir().unwrap();
/// # std::env::set_current_dir(&folder).unwrap();
/// # open("sqlite://outbox.db").await.unwrap();
/// # });
/// ```
///
/// # Errors
///
/// Opening fails if the URL is not valid, if the database cannot be reached, or if a newer release
/// has migrated it.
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
    pub fn pgbouncer(mut self, enabled: bool) -> Self {
        self.pgbouncer = enabled;
        self
    }

    /// Makes [`Outbox::enqueue_in`] send a `NOTIFY` in your transaction, so that workers start when
    /// it commits and not at their next poll. The default is `false`.
    ///
    /// PostgreSQL commits all transactions with a `NOTIFY` under one lock, which can slow a busy
    /// server.
    pub fn notify_in_transactions(mut self, notify: bool) -> Self {
        self.notify_in_transactions = notify;
        self
    }

    /// As [`Outbox::connect`].
    pub async fn connect(self, url: &str) -> Result<Outbox, Error> {
        // This refuses a file from a newer release before its journal mode is changed.
        let (pools, _) = self.open(url, Access::Create).await?;
        pools.enable_log().await?;
        self.finish(pools).await
    }

    /// As [`Outbox::with_pool`].
    pub async fn with_pool<DB: Database>(self, pool: sqlx::Pool<DB>) -> Result<Outbox, Error> {
        DB::check_version(&pool).await?;
        let pools = Pools::shared(pool, self.pgbouncer && DB::DIALECT.notify.is_some()).await?;
        schema::prepare(&*pools.writer, Access::Create).await?;
        self.finish(pools).await
    }

    /// Opens an outbox without creating or migrating anything, as a tool or a dashboard should.
    ///
    /// It fails as [`Config`](crate::outbox::ErrorKind::Config) if the database has no outbox, or
    /// one of an earlier format.
    pub async fn connect_existing(self, url: &str) -> Result<Outbox, Error> {
        let (pools, _) = self.open(url, Access::Existing).await?;
        self.finish(pools).await
    }

    /// Migrates an outbox to [`Outbox::FORMAT`] as opening it would, and returns the format that it
    /// had. Use this if your application's role does not own the tables. Stop the workers of the
    /// earlier format first.
    ///
    /// It fails as [`Config`](crate::outbox::ErrorKind::Config) if the database has no outbox.
    pub async fn migrate(self, url: &str) -> Result<u32, Error> {
        self.open(url, Access::Migrate).await.map(|(_, previous_format)| previous_format)
    }

    async fn open(&self, url: &str, access: Access) -> Result<(Pools, u32), Error> {
        let pools = Pools::connect(url, access == Access::Create, self.pgbouncer).await?;
        let previous_format = schema::prepare(&*pools.writer, access).await?;
        Ok((pools, previous_format))
    }

    async fn finish(self, pools: Pools) -> Result<Outbox, Error> {
        let identity = Identity::read(&*pools.writer).await?;
        Ok(Outbox {
            hints: Arc::new(Hints::new(pools.clone(), &identity)),
            identity: Arc::new(identity),
            pools,
            body_limit: 1024 * 1024,
            notify_in_transactions: self.notify_in_transactions,
        })
    }
}
