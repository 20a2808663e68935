//! Changing the messages that a filter chooses, however many they are.
//!
//! The search takes no lock, and looks at a window of ids at a time. Each batch that it finds is
//! changed in a short transaction, which checks the conditions again. So enqueues and workers never
//! wait long, even on SQLite, which has one lock for all writers.

use std::collections::BTreeSet;

use super::db::{Pool, Row, Statement, one_row};
use super::{ordering, schema};
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::model::{Destination, Failure, Filter, MessageId, Record, Settlement, Status};
use crate::report::require;

/// The number of ids that one search looks at.
const WINDOW: i64 = 20_000;
/// The most messages that one transaction changes.
pub(crate) const BATCH: usize = 512;

const NEXT_ID: &str = "SELECT min(id) AS id FROM resilience_outbox WHERE id > $1";

const FIND: &str = "
    SELECT id FROM resilience_outbox WHERE id BETWEEN $1 AND $2 AND {applies} AND {conditions}
    ORDER BY id LIMIT $3";

const COUNT: &str = "
    SELECT count(*) AS count, coalesce(max(id), 0) AS last FROM resilience_outbox
    WHERE {applies} AND {conditions} AND id BETWEEN $1 AND $2";

/// `coalesce` stops the planner from choosing any index but the primary key.
const ON_CHOSEN: &str = "
    WITH chosen (id) AS ({values})
    {action} WHERE {is_chosen} AND coalesce({applies} AND {conditions}, FALSE)
    RETURNING lane, partition_name";

/// Ignores the filter, since a message may start to match it before the change is written.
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

/// Lets the next probe go at once.
const END_GAPS: &str = "
    UPDATE resilience_outbox_destinations SET rest_until = {now}
    WHERE (lane, partition_name) IN ({values}) AND rest_until > {now}";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Retry,
    Requeue,
    Settle(Settlement),
    Purge,
    /// A purge that spares a failed message until it is settled.
    Retention,
}

impl Change {
    /// Refuses a filter that is not valid, or that asks to purge messages that are not finished.
    pub(crate) fn check(self, filter: &Filter) -> Result<(), Error> {
        if let (Self::Purge, Some(status)) = (self, filter.status) {
            let rule = "must be `Success` or `Failed`; `settle` cancels a waiting message";
            require(status.is_final(), "status", status, rule).map_err(Error::config)?;
        }
        filter.stored_origin().map(drop)
    }

    /// Explains why the change does not apply to this message.
    pub(crate) fn refusal(self, record: &Record) -> Error {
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

    pub(crate) fn deletes(self) -> bool {
        matches!(self, Self::Purge | Self::Retention)
    }

    /// The SQL condition that a message must meet for this change.
    fn applies(self) -> &'static str {
        match self {
            // The last test shows that the delay is over even if the clock has since stepped back.
            Self::Retry => {
                "status IN ('new', 'retry') AND due_at IS NOT NULL
                 AND (not_before <= {now} OR not_before <= updated_at)"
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

pub(crate) type Ids = std::ops::RangeInclusive<i64>;

/// Counts the messages among `ids` that a change would apply to. Also returns the last of their
/// ids.
pub(crate) async fn count(
    mut pool: &dyn Pool,
    change: Change,
    filter: &Filter,
    ids: &Ids,
) -> Result<(u64, i64), Error> {
    let count = Statement::new(COUNT).with("applies", change.applies());
    let row = one_row(&mut pool, count.bind(*ids.start()).bind(*ids.end()).filter(filter)?).await?;
    Ok((row.get("count")?, row.get("last")?))
}

/// Finds the next batch of messages among `ids`. The search starts after the id `searched`, and
/// moves that forward. The batch is empty when there are no more.
pub(crate) async fn next_batch(
    mut pool: &dyn Pool,
    change: Change,
    filter: &Filter,
    ids: &Ids,
    searched: &mut i64,
) -> Result<Vec<MessageId>, Error> {
    loop {
        let next = one_row(&mut pool, Statement::new(NEXT_ID).bind(*searched)).await?;
        let Some(first) = next.optional::<i64>("id")?.filter(|id| ids.contains(id)) else {
            return Ok(Vec::new());
        };
        *searched = first.saturating_add(WINDOW).min(*ids.end());
        let find = Statement::new(FIND).with("applies", change.applies());
        let find = find.bind(first).bind(*searched).bind(BATCH as i64).filter(filter)?;
        let batch: Vec<MessageId> = Row::column(&pool.run(find).await?, "id")?;
        if batch.len() == BATCH {
            *searched = batch[BATCH - 1].into();
        }
        if !batch.is_empty() {
            return Ok(batch);
        }
    }
}

/// Changes those of `ids` that the change applies to, in one transaction. Returns their number.
pub(crate) async fn commit(
    pool: &dyn Pool,
    change: Change,
    filter: &Filter,
    ids: &[MessageId],
) -> Result<u64, Error> {
    let chosen = || ids.iter().map(|&id| [id.into()]);
    let mut tx = pool.begin().await?;
    schema::check(&mut *tx).await?;
    let mut keys = Vec::new();
    if matches!(change, Change::Requeue | Change::Settle(_)) {
        let select = Statement::new(ORDERING_KEYS).values(chosen()).in_bulk();
        keys = Row::column(&tx.fetch(select).await?, "line")?;
        ordering::request_wake_ups(&mut *tx, keys.clone()).await?;
    }
    let write = change.action(Statement::new(ON_CHOSEN)).with("applies", change.applies());
    let rows = tx.fetch(write.values(chosen()).in_bulk().filter(filter)?).await?;
    ordering::advance(&mut *tx, &keys).await?;
    if change == Change::Retry {
        let destinations =
            rows.iter().map(Destination::read).collect::<Result<BTreeSet<_>, _>>()?;
        tx.fetch(Statement::new(END_GAPS).values(destinations.iter().map(Destination::args)))
            .await?;
    }
    tx.commit().await?;
    Ok(rows.len() as u64)
}

/// Erases the old copies of deleted messages, if the database can do that.
pub(crate) async fn erase_deleted(pool: &dyn Pool) -> Result<(), Error> {
    let Some(erase) = pool.dialect().erase_log else { return Ok(()) };
    pool.run(Statement::new(erase)).await.map(drop)
}
