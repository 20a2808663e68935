//! Storing a message and trying it at once.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Response;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use super::Worker;
use super::deliver::Delivered;
use crate::outbox::error::Error;
use crate::outbox::handle::Hint;
use crate::outbox::model::message::{Accepted, Message};
use crate::outbox::model::record::MessageId;
use crate::outbox::model::status::Failure;
use crate::outbox::store::claim::{self, Claim};
use crate::outbox::store::insert::{Inserted, insert};
use crate::outbox::store::lease::Lease;
use crate::outbox::store::ordering::{self, OrderingKey};
use crate::outbox::store::report::{self, NextStep, Report};

/// The longest that the caller waits for the result to be stored, once the try has ended.
const RECORDING_GRACE: Duration = Duration::from_secs(2);

/// The result of [`Worker::send_now`]. In every case the outbox has the message.
#[non_exhaustive]
pub enum Sent {
    /// The API accepted it.
    #[non_exhaustive]
    Delivered {
        /// The message's id.
        id: MessageId,
        /// The API's answer, with its whole body.
        response: Response,
    },
    /// It is saved for a worker to deliver later: the try had a temporary failure, or the message
    /// is delayed or waiting for its turn.
    #[non_exhaustive]
    Saved {
        /// The message's id.
        id: MessageId,
    },
    /// It failed and will not be tried again.
    #[non_exhaustive]
    Failed {
        /// The message's id.
        id: MessageId,
        /// Why it failed.
        failure: Failure,
        /// The API's answer, if there was one.
        response: Option<Response>,
    },
    /// A message with the same [`dedupe_key`](Message::dedupe_key) exists. Nothing was sent.
    #[non_exhaustive]
    Duplicate {
        /// The earlier message's id.
        id: MessageId,
    },
}

impl Sent {
    /// The id under which the outbox has the message.
    pub fn id(&self) -> MessageId {
        let (Self::Delivered { id, .. }
        | Self::Saved { id }
        | Self::Failed { id, .. }
        | Self::Duplicate { id }) = self;
        *id
    }
}

/// Omits the response, whose own `Debug` shows its URL and headers.
impl fmt::Debug for Sent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, failure) = match self {
            Self::Delivered { .. } => ("Delivered", None),
            Self::Saved { .. } => ("Saved", None),
            Self::Failed { failure, .. } => ("Failed", Some(failure)),
            Self::Duplicate { .. } => ("Duplicate", None),
        };
        let mut fields = f.debug_struct(name);
        fields.field("id", &self.id());
        if let Some(failure) = failure {
            fields.field("failure", failure);
        }
        fields.finish_non_exhaustive()
    }
}

impl Worker {
    /// Stores a message and makes its first try at once, so that a web form can show the API's
    /// answer when there is one, and still succeed when there is none. Some worker must be
    /// [running](Self::run) to make the later tries.
    ///
    /// It fails as [`enqueue`](crate::outbox::Outbox::enqueue) does, before anything is sent.
    ///
    /// Once started, the work continues in a task even if this future is dropped, so a visitor who
    /// disconnects does not cause an unknown outcome. A shutdown of `run` does not wait for that
    /// task.
    ///
    /// ```
    /// use reqwest_resilience::BoxError;
    /// use reqwest_resilience::outbox::{Message, Sent, Worker};
    ///
    /// async fn submit(worker: &Worker, request: reqwest::Request) -> Result<String, BoxError> {
    ///     Ok(match worker.send_now(Message::new(request).keyed()).await? {
    ///         Sent::Delivered { response, .. } => response.text().await?,
    ///         Sent::Failed { failure, .. } => format!("Not accepted: {failure}"),
    ///         later => format!("Thank you. Your reference is {}.", later.id()),
    ///     })
    /// }
    /// ```
    pub async fn send_now(&self, message: Message) -> Result<Sent, Error> {
        let worker = self.clone().start()?;
        let message = message.accept(self.outbox.body_limit)?;
        let task = tokio::spawn(worker.store_and_send(message).in_current_span());
        task.await.map_err(|_| Error::interrupted())?
    }

    async fn store_and_send(self: Arc<Self>, message: Accepted) -> Result<Sent, Error> {
        let (id, claim) = match self.store_and_claim(&message).await? {
            (Inserted::New(id), Some(claim)) => (id, claim),
            (Inserted::New(id), None) => return Ok(Sent::Saved { id }),
            (Inserted::Duplicate(id), _) => return Ok(Sent::Duplicate { id }),
        };
        let Delivered { report, response, .. } = self.clone().deliver(claim, false).await;
        let sent = match (report.next_step, response) {
            (NextStep::Success, Some(response)) => Sent::Delivered { id, response },
            (NextStep::Failed(failure), response) => Sent::Failed { id, failure, response },
            _ => Sent::Saved { id },
        };
        let (recording, recorded) = oneshot::channel();
        tokio::spawn(self.record(report, recording).in_current_span());
        let _ = timeout(RECORDING_GRACE, recorded).await;
        Ok(sent)
    }

    /// Uses one transaction, so that no other worker can claim the message first.
    async fn store_and_claim(
        self: &Arc<Self>,
        message: &Accepted,
    ) -> Result<(Inserted, Option<Claim>), Error> {
        let mut tx = self.outbox.pools.writer.begin().await?;
        let inserted = insert(&mut *tx, message).await?;
        let (lease, mut claim) = (Lease::new(self.lease), None);
        if let Inserted::New(id) = inserted {
            ordering::advance(&mut *tx, OrderingKey::of(message).as_slice()).await?;
            claim = claim::by_id(&mut *tx, lease, id).await?;
        }
        let committed = tx.commit().await;
        if committed.is_err() && claim.is_some() {
            tokio::spawn(self.clone().release(lease));
        }
        committed.map(|()| (inserted, claim))
    }

    /// Undoes a claim that may have been committed. Otherwise its lease would expire, which counts
    /// as a try of unknown outcome.
    async fn release(self: Arc<Self>, lease: Lease) -> Result<(), Error> {
        let release = || async {
            let mut tx = self.outbox.pools.writer.begin().await?;
            lease.release(&mut *tx).await?;
            tx.commit().await
        };
        self.persist(release).await
    }

    async fn record(self: Arc<Self>, report: Report, recording: oneshot::Sender<()>) {
        let reports = [report];
        let write = || async {
            let mut tx = self.outbox.pools.writer.begin().await?;
            let written = report::write(&mut *tx, &reports, self.on_finish.is_some()).await?;
            tx.commit().await.map(|()| written)
        };
        let written = match self.persist(write).await {
            Ok(written) => written,
            Err(error) => return tracing::warn!(%error, "an outbox result was not recorded"),
        };
        drop(recording);
        for destination in written.destinations {
            self.outbox.hint(Hint::Due(destination));
        }
        for record in written.finished {
            self.clone().announce(record).await;
        }
    }

    /// Retries `write` for the length of a lease. After that, another worker can claim the message.
    async fn persist<T, F>(&self, write: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let started = Instant::now();
        loop {
            match write().await {
                Err(error) if error.may_pass() && started.elapsed() < self.lease => {}
                result => return result,
            }
            sleep(self.database_pause()).await;
        }
    }
}
