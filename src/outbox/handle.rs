//! Opening an outbox, and putting messages in.

use std::fmt;

use tokio::sync::broadcast;

use super::error::Error;
use super::model::message::{Accepted, Message};
use super::model::record::MessageId;
use super::store::db::{Database, Pools};
use super::store::insert::insert;
use super::store::{Destination, schema};

/// A worker that misses hints because more than this many are queued polls for its work.
const MAX_HINTS: usize = 256;

/// A durable queue of HTTP requests. Clones are cheap and share their connections.
///
/// ```
/// use reqwest_resilience::outbox::{Message, Outbox, Status};
///
/// async fn save(request: reqwest::Request) -> Result<(), reqwest_resilience::outbox::Error> {
///     let outbox = Outbox::connect("sqlite://outbox.db").await?;
///     let id = outbox.enqueue(Message::new(request).entity("lead-123").keyed()).await?;
///     let waiting = outbox.counts().await?.get(Status::New);
///     println!("saved as {id}, one of {waiting}");
///     Ok(())
/// }
/// ```
#[derive(Clone)]
pub struct Outbox {
    pub(super) pools: Pools,
    pub(super) body_limit: usize,
    pub(super) hints: broadcast::Sender<Hint>,
}

/// Tells the workers of this handle about work before their next poll would.
#[derive(Clone)]
pub(super) enum Hint {
    Due(Destination),
    WakeUp,
}

impl Outbox {
    /// Opens the outbox at a URL such as `sqlite://outbox.db` or `postgres://user@host/database`,
    /// and creates or upgrades its tables. Any number of processes may do so at once.
    ///
    /// A SQLite file is created if it is missing, and set to a write-ahead log that is synced on
    /// every commit. A database from a newer release is refused and left as it is. A version of
    /// SQLite that can lose commits is refused too.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Pools::connect(url).await.map(Self::new)
    }

    /// Opens the outbox in the database of your own pool, and creates or upgrades its tables.
    ///
    /// The pool's settings are left alone, so a message is as durable as your own commits are.
    /// A version of SQLite that can lose commits is refused.
    pub async fn with_pool<DB: Database>(pool: sqlx::Pool<DB>) -> Result<Self, Error> {
        DB::check_version(&pool).await?;
        schema::migrate(&pool).await?;
        Ok(Self::new(Pools::shared(pool)))
    }

    fn new(pools: Pools) -> Self {
        Self { pools, body_limit: 1024 * 1024, hints: broadcast::Sender::new(MAX_HINTS) }
    }

    /// The largest request body that this handle accepts, in bytes. The default is 1 MiB.
    ///
    /// A worker holds one body in memory for each delivery in flight.
    #[must_use]
    pub fn body_limit(mut self, bytes: usize) -> Self {
        self.body_limit = bytes;
        self
    }

    /// Stores a message for the workers to deliver. It is durable when this returns `Ok`.
    ///
    /// If the future is dropped, or the connection breaks during the commit, the message may still
    /// have been stored. A [`dedupe_key`](Message::dedupe_key) makes it safe to try again.
    pub async fn enqueue(&self, message: Message) -> Result<MessageId, Error> {
        let message = message.accept(self.body_limit)?;
        let inserted = if message.options.ordered {
            let mut tx = self.pools.writer.begin().await?;
            let inserted = insert(&mut *tx, &message).await?;
            tx.commit().await?;
            inserted
        } else {
            insert(&mut *self.pools.writer.acquire().await?, &message).await?
        };
        self.hint_at(&message);
        Ok(inserted.id())
    }

    /// Stores a message inside your own transaction, so that it is committed with your rows or not
    /// at all. The transaction must be on this outbox's database.
    ///
    /// Workers find the message at their first poll after the commit. If it is
    /// [`ordered`](Message::ordered), other enqueues for its entity wait for that commit.
    ///
    /// ```
    /// use reqwest_resilience::outbox::{Message, Outbox};
    ///
    /// # #[cfg(feature = "outbox-sqlite")]
    /// async fn sign_up(
    ///     pool: &sqlx::SqlitePool,
    ///     outbox: &Outbox,
    ///     request: reqwest::Request,
    /// ) -> Result<(), reqwest_resilience::BoxError> {
    ///     // On SQLite, a transaction that reads first fails at once if a worker is writing.
    ///     let mut tx = pool.begin_with("BEGIN IMMEDIATE").await?;
    ///     sqlx::query("INSERT INTO leads (name) VALUES ('Ada')").execute(&mut *tx).await?;
    ///     outbox.enqueue_in(&mut tx, Message::new(request).keyed()).await?;
    ///     Ok(tx.commit().await?)
    /// }
    /// ```
    pub async fn enqueue_in<DB: Database>(
        &self,
        tx: &mut sqlx::Transaction<'_, DB>,
        message: Message,
    ) -> Result<MessageId, Error> {
        let message = message.accept(self.body_limit)?;
        Ok(insert(tx, &message).await?.id())
    }

    fn hint_at(&self, message: &Accepted) {
        if message.options.ordered {
            self.hint(Hint::WakeUp);
        } else if message.options.delay.is_zero() {
            self.hint(Hint::Due(Destination::of(&message.request.url)));
        }
    }

    pub(super) fn hint(&self, hint: Hint) {
        // An error only means that no worker is listening.
        let _ = self.hints.send(hint);
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("body_limit", &self.body_limit).finish_non_exhaustive()
    }
}
