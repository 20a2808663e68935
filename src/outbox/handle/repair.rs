//! What an operator does: retry, requeue, settle, purge and pause.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Outbox;
use super::hints::Hint;
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::model::{Filter, MessageId, Settlement, Status};
use crate::outbox::store::change::{self, Change, Ids};
use crate::outbox::store::db::retry_rollbacks;
use crate::outbox::store::{pause, scan, schema};

/// A change to messages, for [`Outbox::plan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Repair {
    /// As [`Outbox::retry_now`].
    RetryNow,
    /// As [`Outbox::requeue_all`], which leaves out the messages that the server may have acted on,
    /// unless the filter asks for them with [`may_have_acted`](Filter::may_have_acted).
    Requeue,
    /// A requeue that includes those messages. The server may then act twice.
    RequeueEvenIfActed,
    /// As [`Outbox::settle_all`].
    Settle(Settlement),
    /// As [`Outbox::purge_all`].
    Purge,
}

impl Repair {
    /// Returns the change to make, and the filter that chooses its messages.
    fn resolve(self, filter: &Filter) -> (Change, Filter) {
        let mut filter = filter.clone();
        if self == Self::Requeue {
            filter.may_have_acted.get_or_insert(false);
        }
        let change = match self {
            Self::RetryNow => Change::Retry,
            Self::Requeue | Self::RequeueEvenIfActed => Change::Requeue,
            Self::Settle(settlement) => Change::Settle(settlement),
            Self::Purge => Change::Purge,
        };
        (change, filter)
    }
}

/// A [`Repair`] whose messages have been counted, so that a person can confirm it.
///
/// ```
/// use reqwest_resilience::outbox::{Error, Filter, Outbox, Repair};
///
/// async fn purge_a_few(outbox: &Outbox, filter: &Filter) -> Result<(), Error> {
///     let plan = outbox.plan(Repair::Purge, filter).await?;
///     if plan.count() <= 10_000 {
///         plan.run(|deleted| println!("deleted {deleted} more")).await?;
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug)]
#[must_use = "a plan changes nothing until it is run"]
pub struct RepairPlan<'a> {
    outbox: &'a Outbox,
    change: Change,
    filter: Filter,
    ids: Ids,
    count: u64,
}

impl RepairPlan<'_> {
    /// The number of messages that the repair applied to when it was planned.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Makes the repair, and returns the number of messages that it changed. It calls `on_batch`
    /// with the size of each batch that it has committed.
    ///
    /// It checks each message again, so the result can differ from [`count`](Self::count). It
    /// changes no message that is newer than the newest one that was counted.
    pub async fn run(self, on_batch: impl FnMut(u64)) -> Result<u64, Error> {
        self.outbox.change_range(self.change, &self.filter, self.ids, on_batch).await
    }
}

/// # Dealing with messages
///
/// A method that takes a [`Filter`] returns the number of messages that it changed. It works in
/// batches of 512, so if it fails or is dropped, some may have been changed. It is safe to call
/// again.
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

    /// [Requeues](Self::requeue) the failed messages that `filter` chooses.
    ///
    /// It leaves out those that the server may have acted on, unless the filter asks for them with
    /// [`may_have_acted(true)`](Filter::may_have_acted).
    pub async fn requeue_all(&self, filter: &Filter) -> Result<u64, Error> {
        let (change, filter) = Repair::Requeue.resolve(filter);
        self.change_all(change, &filter).await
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

    /// [Settles](Self::settle) the failed and the waiting messages that `filter` chooses.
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
    /// is kept until it is settled, since others may be waiting behind it. SQLite overwrites what
    /// is deleted, while PostgreSQL keeps it on disk until it reuses the space.
    pub async fn purge_all(&self, filter: &Filter) -> Result<u64, Error> {
        self.change_all(Change::Purge, filter).await
    }

    /// Counts the messages that `repair` would change among those that `filter` chooses. Nothing
    /// changes until the plan is [run](RepairPlan::run).
    pub async fn plan(&self, repair: Repair, filter: &Filter) -> Result<RepairPlan<'_>, Error> {
        self.plan_range(repair, filter, 1..=i64::MAX).await
    }

    /// As [`plan`](Self::plan), for one message. The count is 0 if the filter or
    /// [`Repair::Requeue`] leaves that message out.
    ///
    /// It fails as `NotFound` or `WrongStatus` if the repair cannot apply to the message at all.
    pub async fn plan_one(
        &self,
        repair: Repair,
        filter: &Filter,
        id: MessageId,
    ) -> Result<RepairPlan<'_>, Error> {
        let (reader, ids) = (&*self.pools.reader, id.into()..=id.into());
        let plan = self.plan_range(repair, filter, ids.clone()).await?;
        if plan.count == 0 && change::count(reader, plan.change, &Filter::new(), &ids).await?.0 == 0
        {
            return Err(self.refusal(plan.change, id).await);
        }
        Ok(plan)
    }

    async fn plan_range(
        &self,
        repair: Repair,
        filter: &Filter,
        ids: Ids,
    ) -> Result<RepairPlan<'_>, Error> {
        let (change, filter) = repair.resolve(filter);
        change.check(&filter)?;
        let (count, last) = change::count(&*self.pools.reader, change, &filter, &ids).await?;
        Ok(RepairPlan { outbox: self, change, filter, ids: *ids.start()..=last, count })
    }

    /// Changes the messages that exist now, and returns their number.
    pub(crate) async fn change_all(&self, change: Change, filter: &Filter) -> Result<u64, Error> {
        let mut reader = &*self.pools.reader;
        schema::check(&mut reader).await?;
        change.check(filter)?;
        let newest = scan::newest(&mut reader).await?;
        self.change_range(change, filter, 1..=newest.into(), |_| {}).await
    }

    async fn change_range(
        &self,
        change: Change,
        filter: &Filter,
        ids: Ids,
        mut on_batch: impl FnMut(u64),
    ) -> Result<u64, Error> {
        let reader = &*self.pools.reader;
        let mut searched = ids.start().saturating_sub(1);
        let mut changed = 0;
        loop {
            let batch = change::next_batch(reader, change, filter, &ids, &mut searched).await?;
            if batch.is_empty() {
                break;
            }
            let started = Instant::now();
            let count = self.change_batch(change, filter, &batch).await?;
            changed += count;
            on_batch(count);
            if batch.len() == change::BATCH {
                // Other processes poll for SQLite's lock, so it must be free for much of the time.
                sleep(started.elapsed() / 2).await;
            }
        }
        if changed > 0 && change.deletes() {
            change::erase_deleted(&*self.pools.writer).await?;
        }
        Ok(changed)
    }

    async fn change_batch(
        &self,
        change: Change,
        filter: &Filter,
        ids: &[MessageId],
    ) -> Result<u64, Error> {
        let writer = &*self.pools.writer;
        let count = retry_rollbacks(|| change::commit(writer, change, filter, ids)).await?;
        if count > 0 && !change.deletes() {
            self.hints.notify_workers([Hint::Poll]).await;
        }
        Ok(count)
    }

    async fn change_one(&self, change: Change, id: MessageId) -> Result<(), Error> {
        match self.change_batch(change, &Filter::new(), &[id]).await? {
            0 => Err(self.refusal(change, id).await),
            _ => Ok(()),
        }
    }

    /// Explains why `change` does not apply to a message.
    async fn refusal(&self, change: Change, id: MessageId) -> Error {
        match self.get(id).await {
            Ok(Some(record)) => change.refusal(&record),
            Ok(None) => Error::new(ErrorKind::NotFound, format!("there is no message {id}")),
            Err(error) => error,
        }
    }
}

/// # Pausing
impl Outbox {
    /// Stops every worker from sending the messages of a queue, an origin or a partition, until
    /// [`resume`](Self::resume). Returns `false` if this pause was already in force.
    ///
    /// The filter must name at least one of the three, and nothing else. If it names several, a
    /// message must match them all. Enqueues and deliveries in flight go on, and messages can
    /// expire.
    ///
    /// ```
    /// use reqwest_resilience::outbox::{Error, Filter, Outbox};
    ///
    /// async fn during(maintenance: impl Future, outbox: &Outbox) -> Result<bool, Error> {
    ///     let tenant = Filter::new().origin("https://crm.example.com").partition("acme");
    ///     outbox.pause(&tenant).await?;
    ///     maintenance.await;
    ///     outbox.resume(&tenant).await
    /// }
    /// ```
    pub async fn pause(&self, place: &Filter) -> Result<bool, Error> {
        pause::add(&*self.pools.writer, place).await
    }

    /// Ends the pause that was made with the same `place`. Returns `false` if there is none.
    pub async fn resume(&self, place: &Filter) -> Result<bool, Error> {
        let was_paused = pause::remove(&*self.pools.writer, place).await?;
        self.hints.notify_workers([Hint::Poll]).await;
        Ok(was_paused)
    }
}
