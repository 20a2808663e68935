//! Storing a message and trying it at once.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Response;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use super::call::Mode;
use super::deliver::EndedDelivery;
use super::deliveries::Deliveries;
use super::{HOUR, Worker, events};
use crate::outbox::error::Error;
use crate::outbox::handle::hints::Hint;
use crate::outbox::model::{Accepted, Enqueued, Failure, Message, MessageId};
use crate::outbox::store::claim::{self, Claim};
use crate::outbox::store::db::{Session, retry_rollbacks};
use crate::outbox::store::insert::insert;
use crate::outbox::store::lease::Lease;
use crate::outbox::store::report::{Disposition, Report};
use crate::outbox::store::{health, ordering, probe};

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
    /// It is saved for a worker to deliver later: the try had a temporary failure, the message
    /// is delayed or waiting for its turn, or its destination rests or is paused.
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
    /// It fails as [`enqueue`](crate::outbox::Outbox::enqueue) does, before anything is sent. It
    /// also fails if this worker does not serve the message's queue.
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
        self.validate().map_err(Error::config)?;
        let message = message.accept(self.outbox.body_limit)?;
        let queue = message.backlog().queue;
        if !self.queues.contains(&queue) {
            let error = format!("this worker does not serve the queue `{queue}` (`queues`)");
            return Err(Error::config(error));
        }
        let task = tokio::spawn(Arc::new(self.clone()).store_and_send(message).in_current_span());
        task.await.map_err(|_| Error::interrupted())?
    }

    async fn store_and_send(self: Arc<Self>, message: Accepted) -> Result<Sent, Error> {
        let mut delivery = Deliveries::new(self.clone(), Mode::SendNow);
        let Enqueued { id, is_duplicate } =
            match self.store_and_claim(&message, &mut delivery).await {
                Ok(stored) => stored,
                Err(error) => {
                    // The claim may have been committed. The delivery's report then releases it.
                    delivery.deny_all();
                    tokio::spawn(self.undo(delivery).in_current_span());
                    return Err(error);
                }
            };
        if is_duplicate {
            return Ok(Sent::Duplicate { id });
        }
        let Some(EndedDelivery { report, response, .. }) = self.drive(&mut delivery).await? else {
            self.outbox.hints.notify_workers(Hint::of(&message)).await;
            return Ok(Sent::Saved { id });
        };
        let sent = match (report.disposition, response) {
            (Disposition::Success, Some(response)) => Sent::Delivered { id, response },
            (Disposition::Failed(failure), response) => Sent::Failed { id, failure, response },
            _ => Sent::Saved { id },
        };
        let (on_recorded, recorded) = oneshot::channel();
        tokio::spawn(self.record(report, Some(on_recorded)).in_current_span());
        let _ = timeout(RECORDING_GRACE, recorded).await;
        Ok(sent)
    }

    /// Uses one transaction, so that no other worker can claim the message first.
    async fn store_and_claim(
        &self,
        message: &Accepted,
        delivery: &mut Deliveries,
    ) -> Result<Enqueued, Error> {
        let store = || async {
            let mut tx = self.outbox.pools.writer.begin().await?;
            Ok((insert(&mut *tx, std::slice::from_ref(message), None).await?[0], tx))
        };
        let (stored, mut tx) = retry_rollbacks(store).await?;
        if !stored.is_duplicate {
            ordering::advance(&mut *tx, message.ordering_key().as_slice()).await?;
            if let Some(claim) = self.claim(&mut *tx, message, stored.id).await? {
                delivery.start(claim);
            }
        }
        delivery.commit(tx).await.map(|()| stored)
    }

    async fn claim(
        &self,
        tx: &mut dyn Session,
        message: &Accepted,
        id: MessageId,
    ) -> Result<Option<Claim>, Error> {
        let lease = Lease::new(self.lease_length);
        let backlog = message.backlog();
        match health::restrictions(tx, &[&backlog]).await?.remove(&backlog) {
            Some(restriction) if restriction.needs_probe => {
                probe::claim(tx, lease, &backlog, restriction.health, Some(id)).await
            }
            Some(restriction) if restriction.is_closed() => Ok(None),
            _ => claim::by_id(tx, lease, id).await,
        }
    }

    /// Writes the marks that the delivery asks for, until it ends. `None` if none was started.
    async fn drive(&self, delivery: &mut Deliveries) -> Result<Option<EndedDelivery>, Error> {
        while !delivery.is_empty() {
            if let Some(ended) = delivery.next().await? {
                return Ok(Some(ended));
            }
            let write = async { delivery.commit(self.outbox.pools.writer.begin().await?).await };
            if write.await.is_err() {
                delivery.deny_all();
            }
        }
        Ok(None)
    }

    /// Denies the delivery its mark and records its report. The caller has got an error, so no
    /// request may leave.
    async fn undo(self: Arc<Self>, mut delivery: Deliveries) -> Result<(), Error> {
        while !delivery.is_empty() {
            match delivery.next().await? {
                Some(ended) => self.clone().record(ended.report, None).await,
                None => delivery.deny_all(),
            }
        }
        Ok(())
    }

    /// Writes the report, and then drops `on_recorded`. It keeps trying for an hour, since a late
    /// result is still recorded.
    async fn record(self: Arc<Self>, report: Report, on_recorded: Option<oneshot::Sender<()>>) {
        let (reports, started) = ([report], Instant::now());
        let write = || async {
            let mut tx = self.outbox.pools.writer.begin_for_worker().await?;
            let written = self.write_reports(&mut *tx, &reports).await?;
            tx.commit().await.map(|()| written)
        };
        let written = loop {
            match write().await {
                Ok(written) => break written,
                Err(error) if error.is_transient() && started.elapsed() < HOUR => {}
                Err(error) => return tracing::warn!(%error, "an outbox result was not recorded"),
            }
            sleep(self.database_pause()).await;
        };
        events::recorded(&reports, &written);
        drop(on_recorded);
        let hints = Vec::from_iter(written.backlogs.into_iter().map(Hint::Due));
        self.outbox.hints.notify_workers(hints).await;
        for record in written.finished {
            self.clone().call_hook(record).await;
        }
    }
}
