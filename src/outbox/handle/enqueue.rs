//! The outbox's handle, and putting messages in.

use std::fmt;
use std::sync::Arc;

use super::builder::OutboxBuilder;
use super::error::Error;
use super::hints::{Hint, Hints};
use super::model::message::{Accepted, Enqueued, Message};
use super::model::record::MessageId;
use super::store::db::{Database, Pools, Session, UserTransaction, retry_conflicts};
use super::store::insert::insert;
use super::store::schema::Identity;

const MAX_BATCH: usize = 100_000;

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
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # #[cfg(feature = "outbox-sqlite")] {
/// # let folder = tempfile::tempdir()?;
/// # std::env::set_current_dir(&folder)?;
/// # save(reqwest::Client::new().post("https://crm.example.com/leads").build()?).await?;
/// # }
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// Every method that uses the database fails with an [`Error`] of one of these kinds:
///
/// | [`ErrorKind`](super::ErrorKind) | When |
/// | --- | --- |
/// | `Config` | The URL, a filter or another argument cannot be used |
/// | `InvalidMessage` | An enqueue refuses a [`Message`] |
/// | `DuplicateOfFailed` | An enqueue meets the dedupe key of a message that has failed |
/// | `Database` | The database fails, or gives no answer in 30 s. A write may still have been applied |
/// | `NotFound`, `WrongStatus` | `requeue` or `settle` is given a message that it does not apply to |
/// | `NeedsUpgrade`, `NewerFormat` | The database's format is too old for the operation, or too new |
/// | `Damaged` | A stored value cannot be read |
#[derive(Clone)]
pub struct Outbox {
    pub(super) pools: Pools,
    /// `None` only for the command, when it reads tables that only the first release has used.
    pub(super) identity: Option<Arc<Identity>>,
    pub(super) hints: Arc<Hints>,
    pub(super) body_limit: usize,
    pub(super) notify_in_transactions: bool,
}

impl Outbox {
    /// Opens the outbox at a URL such as `sqlite://outbox.db` or `postgres://user@host/database`,
    /// and creates its tables. Any number of processes may do so at once.
    ///
    /// A SQLite file that is missing is created, for its owner alone. It is set to a write-ahead
    /// log that is synced on every commit. The tables of the first release are extended, and it can
    /// go on using them until [`upgrade`](Self::upgrade). A database from a newer release is refused
    /// and left as it is. A version of SQLite that can lose commits is refused too.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder().connect(url).await
    }

    /// Opens the outbox in the database of your own pool, and creates or extends its tables.
    ///
    /// An enqueue is as durable as your own commits are. A worker's commits are always synced, so
    /// that no crash can hide that a request was sent. A version of SQLite that can lose commits is
    /// refused.
    pub async fn with_pool<DB: Database>(pool: sqlx::Pool<DB>) -> Result<Self, Error> {
        Self::builder().with_pool(pool).await
    }

    /// For opening an outbox with settings, as for PgBouncer.
    pub fn builder() -> OutboxBuilder {
        OutboxBuilder::default()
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
        Ok(self.enqueue_all([message]).await?[0].id())
    }

    /// Stores up to 100,000 messages in one transaction, which is much faster than one at a time.
    /// If one of them is refused, none is stored.
    ///
    /// The results are in the order of the messages, and tell which were duplicates.
    ///
    /// ```
    /// use reqwest_resilience::outbox::{Error, Message, Outbox};
    ///
    /// async fn import(outbox: &Outbox, leads: Vec<(String, reqwest::Request)>) -> Result<(), Error> {
    ///     let messages = leads.into_iter().map(|(id, request)| Message::new(request).dedupe_key(id));
    ///     let stored = outbox.enqueue_all(messages).await?;
    ///     println!("{} were known already", stored.iter().filter(|it| it.is_duplicate()).count());
    ///     Ok(())
    /// }
    /// ```
    pub async fn enqueue_all(
        &self,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Enqueued>, Error> {
        let messages = self.accept(messages)?;
        let stored = retry_conflicts(|| self.store(&messages)).await?;
        let hints = Vec::from_iter(messages.iter().filter_map(Hint::of));
        self.notify_workers(hints).await;
        Ok(stored)
    }

    /// Stores a message inside your own transaction, so that it is committed with your rows or not
    /// at all. It fails if the transaction's database or search path leads to another outbox.
    ///
    /// On PostgreSQL, workers find the message at their first poll after the commit, unless you
    /// turn on [`notify_in_transactions`](OutboxBuilder::notify_in_transactions). If it is
    /// [`ordered`](Message::ordered), other enqueues for its entity wait for that commit. Above
    /// `READ COMMITTED`, an ordered message or a dedupe key can conflict with another transaction.
    /// The error then says so, and you must run your whole transaction again.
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
        Ok(self.enqueue_all_in(tx, [message]).await?[0].id())
    }

    /// As [`enqueue_all`](Self::enqueue_all), but inside your own transaction, as
    /// [`enqueue_in`](Self::enqueue_in) is. After an error, roll the transaction back.
    pub async fn enqueue_all_in<DB: Database>(
        &self,
        tx: &mut sqlx::Transaction<'_, DB>,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Enqueued>, Error> {
        let messages = self.accept(messages)?;
        let pgbouncer = self.pools.writer.is_behind_pgbouncer();
        let mut tx = UserTransaction::<DB> { connection: tx, pgbouncer };
        let stored = insert(&mut tx, &messages, self.identity.as_deref()).await?;
        if let Some(notify) = self.notification_for(&messages) {
            tx.fetch(notify).await?;
        }
        Ok(stored)
    }

    fn accept(&self, messages: impl IntoIterator<Item = Message>) -> Result<Vec<Accepted>, Error> {
        let messages = Vec::from_iter(messages.into_iter().take(MAX_BATCH + 1));
        let count = messages.len();
        if count > MAX_BATCH {
            return Err(Error::invalid(format_args!(
                "its batch has more than {MAX_BATCH} messages"
            )));
        }
        let accept = |(index, message): (usize, Message)| {
            message.accept(self.body_limit).map_err(|error| match count {
                1 => error,
                _ => error.explained(&format!(
                    "it has index {index} in a batch, none of which was stored"
                )),
            })
        };
        messages.into_iter().enumerate().map(accept).collect()
    }

    async fn store(&self, messages: &[Accepted]) -> Result<Vec<Enqueued>, Error> {
        let mut pool = &*self.pools.writer;
        if messages.len() <= 1 && !messages.iter().any(|it| it.options.ordered) {
            return insert(&mut pool, messages, None).await;
        }
        let mut tx = pool.begin().await?;
        let stored = insert(&mut *tx, messages, None).await?;
        tx.commit().await.map(|()| stored)
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("body_limit", &self.body_limit).finish_non_exhaustive()
    }
}
