//! Putting messages in.

use super::Outbox;
use super::hints::Hint;
use crate::outbox::error::Error;
use crate::outbox::model::{Accepted, Enqueued, Message, MessageId};
use crate::outbox::store::db::{Database, Session, UserTransaction, retry_rollbacks};
use crate::outbox::store::insert::insert;

const MAX_BATCH: usize = 100_000;

/// # Enqueueing
impl Outbox {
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
    ///     let known = stored.iter().filter(|lead| lead.is_duplicate()).count();
    ///     println!("{known} were known already");
    ///     Ok(())
    /// }
    /// ```
    pub async fn enqueue_all(
        &self,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Enqueued>, Error> {
        let messages = self.accept(messages)?;
        let stored = retry_rollbacks(|| self.store(&messages)).await?;
        let hints = Vec::from_iter(messages.iter().filter_map(Hint::of));
        self.hints.notify_workers(hints).await;
        Ok(stored)
    }

    /// Stores a message inside your own transaction, so that it is committed with your rows or not
    /// at all. It fails if the transaction's database or search path leads to another outbox.
    ///
    /// On SQLite, workers find the message within 20 ms of the commit. On PostgreSQL they find it
    /// at their next poll, unless you turn on
    /// [`notify_in_transactions`](super::OutboxBuilder::notify_in_transactions). There, if it is
    /// [`ordered`](Message::ordered), other enqueues for its entity wait for your commit. Above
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
        let stored = insert(&mut tx, &messages, Some(&self.identity)).await?;
        if self.notify_in_transactions
            && let Some(notify) = self.hints.notification_for(&messages)
        {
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
        let mut accepted = Vec::with_capacity(count);
        for (index, message) in messages.into_iter().enumerate() {
            let place = || format!("it has index {index} in a batch, none of which was stored");
            let explain = |error: Error| if count > 1 { error.explained(&place()) } else { error };
            accepted.push(message.accept(self.body_limit).map_err(explain)?);
        }
        Ok(accepted)
    }

    async fn store(&self, messages: &[Accepted]) -> Result<Vec<Enqueued>, Error> {
        let mut pool = &*self.pools.writer;
        if messages.len() <= 1 && !messages.iter().any(|message| message.options.ordered) {
            return insert(&mut pool, messages, None).await;
        }
        let mut tx = pool.begin().await?;
        let stored = insert(&mut *tx, messages, None).await?;
        tx.commit().await.map(|()| stored)
    }
}
