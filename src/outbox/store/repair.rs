//! What an operator does to messages: retry, requeue, settle and purge.

use std::time::Duration;

use super::change::Change;
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::handle::Outbox;
use crate::outbox::model::filter::Filter;
use crate::outbox::model::record::MessageId;
use crate::outbox::model::status::{Settlement, Status};

/// # Dealing with messages
///
/// A method that takes a [`Filter`] returns the number of messages that it changed. It works in
/// batches, so if it fails or is dropped, some may have been changed. It is safe to call again.
impl Outbox {
    /// Restarts a failed message, with its count of tries reset and the same idempotency key.
    ///
    /// By calling this you confirm that it may be sent again. After
    /// [`OutcomeUnknown`](crate::outbox::Failure::OutcomeUnknown), first make sure that the API
    /// does not have it. The key's lifetime does not start again, an expiry that has passed is
    /// removed, and an abandoned message cannot be requeued.
    pub async fn requeue(&self, id: MessageId) -> Result<(), Error> {
        self.change_one(Change::Requeue, id).await
    }

    /// Does [`requeue`](Self::requeue) to the failed messages that `filter` chooses.
    ///
    /// It leaves out those that the server may have acted on, unless the filter asks for them with
    /// [`may_have_acted(true)`](Filter::may_have_acted).
    pub async fn requeue_all(&self, filter: &Filter) -> Result<u64, Error> {
        let filter = filter.clone().may_have_acted(filter.may_have_acted.unwrap_or(false));
        self.change_all(Change::Requeue, &filter).await
    }

    /// Makes the waiting messages that `filter` chooses due now, whatever their backoff or
    /// `Retry-After`. If their destination rests, it is probed at once.
    ///
    /// A [delay](crate::outbox::Message::delay), a pause and an entity's order still hold.
    pub async fn retry_now(&self, filter: &Filter) -> Result<u64, Error> {
        self.change_all(Change::Retry, filter).await
    }

    /// Closes a failed message, or cancels a waiting one, without sending it. If it is
    /// [`ordered`](crate::outbox::Message::ordered), the next of its entity gets its turn.
    ///
    /// A message that is `processing` or `success` cannot be settled.
    pub async fn settle(&self, id: MessageId, settlement: Settlement) -> Result<(), Error> {
        self.change_one(Change::Settle(settlement), id).await
    }

    /// Does [`settle`](Self::settle) to the failed and the waiting messages that `filter` chooses.
    pub async fn settle_all(&self, filter: &Filter, settlement: Settlement) -> Result<u64, Error> {
        self.change_all(Change::Settle(settlement), filter).await
    }

    /// Deletes the messages that have been [`Status::Success`], or [`Status::Failed`], for at least
    /// `age`, as [`purge_all`](Self::purge_all) does.
    pub async fn purge(&self, status: Status, age: Duration) -> Result<u64, Error> {
        self.purge_all(&Filter::new().status(status).unchanged_for(age)).await
    }

    /// Deletes the finished messages that `filter` chooses. Nothing else deletes a message, except
    /// a worker's [`retention`](crate::outbox::Worker::retention).
    ///
    /// That frees their dedupe keys. A failed [`ordered`](crate::outbox::Message::ordered) message
    /// is kept until it is settled, since others may be waiting behind it.
    pub async fn purge_all(&self, filter: &Filter) -> Result<u64, Error> {
        self.change_all(Change::Purge, filter).await
    }

    async fn change_one(&self, change: Change, id: MessageId) -> Result<(), Error> {
        if self.change(change, &Filter::new(), &[id]).await? > 0 {
            return Ok(());
        }
        Err(match self.get(id).await? {
            Some(record) => change.refusal(&record),
            None => Error::new(ErrorKind::NotFound, format!("there is no message {id}")),
        })
    }
}
