//! Changing the messages that a filter chooses, however many they are.
//!
//! The search takes no lock, and looks at a window of ids at a time. Each batch that it finds is
//! changed in a short transaction, which checks the conditions again. So enqueues and workers never
//! wait long, even on SQLite, which has one lock for all writers.

use std::collections::BTreeSet;

use tokio::time::{Instant, sleep};

use super::db::{Row, Session, Statement, retry_conflicts};
use super::ordering::{self, OrderingKey};
use super::{scan, schema};
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::handle::Outbox;
use crate::outbox::hints::Hint;
use crate::outbox::model::destination::Destination;
use crate::outbox::model::filter::Filter;
use crate::outbox::model::record::{MessageId, Record};
use crate::outbox::model::status::{Failure, Settlement, Status};
use crate::report::require;

/// The ids that one search looks at.
const WINDOW: i64 = 20_000;
/// The messages that one transaction changes.
const BATCH: u32 = 512;

const NEXT_ID: &str = "SELECT min(id) AS id FROM resilience_outbox WHERE id > $1";

const FIND: &str = "
    SELECT id FROM {messages} WHERE id BETWEEN $1 AND $2 AND {applies} AND {conditions}
    ORDER BY id LIMIT $3";

#[cfg(feature = "cli")]
const COUNT: &str = "
    SELECT count(*) AS count, coalesce(max(id), 0) AS last FROM {messages}
    WHERE {applies} AND {conditions} AND id BETWEEN $1 AND $2";

/// `coalesce` leaves the planner only the primary key.
const ON_CHOSEN: &str = "
    WITH chosen (id) AS ({values})
    {action} WHERE {is_chosen} AND coalesce({applies} AND {conditions}, FALSE)
    RETURNING lane, partition_name";

/// Without the conditions, since a message may come to meet them before it is changed.
const ORDERING_KEYS: &str = "
    WITH chosen (id) AS ({values})
    SELECT line FROM resilience_outbox WHERE {is_chosen} AND line IS NOT NULL";

const RETRY: &str = "
    UPDATE resilience_outbox SET due_at = CASE WHEN due_at > {now} THEN {now} ELSE due_at END";

/// An ordered message may have expired before its turn, so it waits for that again.
const REQUEUE: &str = "
    UPDATE resilience_outbox
    SET status = 'new', updated_at = {now}, due_at = CASE WHEN line IS NULL THEN {now} END,
        lease = NULL, lease_until = NULL, failure = NULL, tries = 0, may_have_acted = FALSE,
        endpoint = NULL, expires_at = CASE WHEN expires_at > {now} THEN expires_at END";

const SETTLE: &str = "
    UPDATE resilience_outbox
    SET {settled}, updated_at = {now}, due_at = NULL, lease = NULL, lease_until = NULL, line = NULL";

/// The next probe goes at once.
const END_GAPS: &str = "
    UPDATE resilience_outbox_destinations SET rest_until = {now}
    WHERE (lane, partition_name) IN ({values}) AND rest_until > {now}";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::outbox) enum Change {
    Retry,
    Requeue,
    Settle(Settlement),
    Purge,
    /// A purge that spares a failed message until it is settled.
    Retention,
}

impl Change {
    /// Refuses a filter that shows a misunderstanding.
    pub(in crate::outbox) fn check(self, filter: &Filter) -> Result<(), Error> {
        if let (Self::Purge, Some(status)) = (self, filter.status) {
            let rule = "must be `Success` or `Failed`; `settle` cancels a waiting message";
            require(status.is_final(), "status", status, rule).map_err(Error::config)?;
        }
        filter.stored_origin().map(drop)
    }

    /// The error for a message that it does not apply to.
    pub(in crate::outbox) fn refusal(self, record: &Record) -> Error {
        let can_be_requeued =
            record.status() == Status::Failed && record.failure() != Some(Failure::Abandoned);
        let rule = match self {
            Self::Retry if can_be_requeued => {
                "only a waiting message can be retried; `requeue` sends a failed one again"
            }
            Self::Retry => {
                "only a waiting message whose delay is over and whose turn has come can be retried"
            }
            Self::Requeue if matches!(record.status(), Status::New | Status::Retry) => {
                "only a failed message can be requeued; this one is still waiting to be sent"
            }
            Self::Requeue => "only a failed message that was not abandoned can be requeued",
            Self::Settle(_) => "only a waiting or failed message can be settled",
            Self::Purge | Self::Retention => {
                "only a finished message that holds up no order can be deleted"
            }
        };
        let message = format!("message {} is `{}`, and {rule}", record.id(), record.status());
        Error::new(ErrorKind::WrongStatus, message)
    }

    /// The messages that it can be made to.
    fn applies(self) -> &'static str {
        match self {
            Self::Retry => {
                "status IN ('new', 'retry') AND due_at IS NOT NULL AND not_before <= {now}"
            }
            Self::Requeue => "status = 'failed' AND failure <> 'abandoned'",
            Self::Settle(_) => "status IN ('new', 'retry', 'failed')",
            Self::Purge => "status IN ('success', 'failed') AND line IS NULL",
            Self::Retention => {
                "status IN ('success', 'failed') AND line IS NULL
                 AND (status = 'success' OR failure = 'abandoned')"
            }
        }
    }

    fn action(self, statement: Statement) -> Statement {
        match self {
            Self::Retry => statement.with("action", RETRY),
            Self::Requeue => statement.with("action", REQUEUE),
            Self::Settle(Settlement::Delivered) => statement
                .with("action", SETTLE)
                .with("settled", "status = 'success', failure = NULL, may_have_acted = TRUE"),
            Self::Settle(Settlement::Abandoned) => statement
                .with("action", SETTLE)
                .with("settled", "status = 'failed', failure = 'abandoned'"),
            Self::Purge | Self::Retention => {
                statement.with("action", "DELETE FROM resilience_outbox")
            }
        }
    }
}

/// A range of ids, with both ends.
pub(in crate::outbox) type Ids = std::ops::RangeInclusive<i64>;

impl Outbox {
    /// Changes the messages that exist now, and gives their number.
    pub(in crate::outbox) async fn change_all(
        &self,
        change: Change,
        filter: &Filter,
    ) -> Result<u64, Error> {
        let mut reader = &*self.pools.reader;
        schema::check(&mut reader).await?;
        change.check(filter)?;
        let newest = scan::newest(&mut reader).await?;
        self.change_within(change, filter, 1..=newest.into(), |_| {}).await
    }

    /// How many of `ids` a change would be made to, and the last of them.
    #[cfg(feature = "cli")]
    pub(in crate::outbox) async fn preview(
        &self,
        change: Change,
        filter: &Filter,
        ids: Ids,
    ) -> Result<(u64, i64), Error> {
        let count = Statement::new(COUNT).with("applies", change.applies());
        let rows = self.read(filter.apply(count.bind(*ids.start()).bind(*ids.end()))?).await?;
        rows.first().map_or(Ok((0, 0)), |row| Ok((row.get("count")?, row.get("last")?)))
    }

    /// Tells `on_batch` the size of each batch once it is committed.
    pub(in crate::outbox) async fn change_within(
        &self,
        change: Change,
        filter: &Filter,
        ids: Ids,
        mut on_batch: impl FnMut(u64),
    ) -> Result<u64, Error> {
        let mut changed = 0;
        let mut done = ids.start().saturating_sub(1);
        while let Some(first) = self.next_id(done).await?.filter(|id| ids.contains(id)) {
            done = first.saturating_add(WINDOW).min(*ids.end());
            let find = Statement::new(FIND).with("applies", change.applies());
            let rows = self.read(filter.apply(find.bind(first).bind(done).bind(BATCH))?).await?;
            let batch =
                rows.iter().map(|row| row.get("id")).collect::<Result<Vec<MessageId>, _>>()?;
            let Some(&last) = batch.last() else { continue };
            let started = Instant::now();
            let count = self.change(change, filter, &batch).await?;
            changed += count;
            on_batch(count);
            if batch.len() == BATCH as usize {
                done = last.into();
                // Other processes poll for SQLite's lock, so it must be free for much of the time.
                sleep(started.elapsed() / 2).await;
            }
        }
        if let Some(erase) = self.pools.writer.dialect().erase_log
            && changed > 0
            && matches!(change, Change::Purge | Change::Retention)
        {
            self.pools.writer.run(Statement::new(erase)).await?;
        }
        Ok(changed)
    }

    async fn next_id(&self, after: i64) -> Result<Option<i64>, Error> {
        let rows = self.read(Statement::new(NEXT_ID).bind(after)).await?;
        rows.first().map_or(Ok(None), |row| row.optional("id"))
    }

    /// Changes those of `ids` that the change applies to, in one transaction.
    pub(super) async fn change(
        &self,
        change: Change,
        filter: &Filter,
        ids: &[MessageId],
    ) -> Result<u64, Error> {
        let count = retry_conflicts(|| self.commit_change(change, filter, ids)).await?;
        if count > 0 && !matches!(change, Change::Purge | Change::Retention) {
            self.notify_workers([Hint::Poll]).await;
        }
        Ok(count)
    }

    async fn commit_change(
        &self,
        change: Change,
        filter: &Filter,
        ids: &[MessageId],
    ) -> Result<u64, Error> {
        let chosen = || ids.iter().map(|&id| [id.into()]);
        let mut tx = schema::begin(&*self.pools.writer).await?;
        let mut keys = Vec::new();
        if matches!(change, Change::Requeue | Change::Settle(_)) {
            for row in tx.fetch(Statement::new(ORDERING_KEYS).values(chosen()).in_bulk()).await? {
                keys.push(OrderingKey(row.get("line")?));
            }
            ordering::request_wake_ups(&mut *tx, keys.clone()).await?;
        }
        let write = change.action(Statement::new(ON_CHOSEN)).with("applies", change.applies());
        let rows = tx.fetch(filter.apply(write.values(chosen()).in_bulk())?).await?;
        ordering::advance(&mut *tx, &keys).await?;
        if change == Change::Retry {
            end_gaps(&mut *tx, &rows).await?;
        }
        tx.commit().await?;
        Ok(rows.len() as u64)
    }
}

async fn end_gaps(tx: &mut dyn Session, messages: &[Row]) -> Result<(), Error> {
    let destinations =
        messages.iter().map(Destination::read).collect::<Result<BTreeSet<_>, _>>()?;
    let end = Statement::new(END_GAPS).values(destinations.iter().map(Destination::args));
    tx.fetch(end).await.map(drop)
}
