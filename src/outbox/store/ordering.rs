//! Delivering the ordered messages of an entity one at a time.
//!
//! These messages share an *ordering key* and form a queue. A message leaves the queue when it
//! succeeds or is settled. Only the first has a `due_at`, so the others do not slow claims, however
//! many they are. The hard part is to make the next one due while concurrent transactions, which
//! cannot see each other's changes, add and remove messages.
//!
//! An enqueue never decides whether its message is first, because it may run in the user's
//! transaction, on an old snapshot. It writes a *wake-up* for the key: a row that stays locked
//! until the enqueue commits, so that the ids for one key are in commit order. Workers process only
//! the wake-ups that are not locked, so they never wait for a user's transaction.
//!
//! A worker that reports a success makes the next message due itself, but it cannot see a message
//! that commits meanwhile. That message's wake-up covers this case. A wake-up is kept while the
//! first message for its key may be reported as delivered: while it is `processing`, and after its
//! lease was lost. Other transactions see that state until the success is committed.

use std::collections::BTreeSet;

use futures_util::TryFutureExt;

use super::db::{Row, Session, Statement};
use crate::outbox::error::Error;
use crate::outbox::model::{Backlog, OrderingKey};

/// The first message with the ordering key `b.line`. With `BETWEEN` in place of `=`, only the index
/// of ordering keys can give this order. Otherwise PostgreSQL might scan the whole primary key.
const FIRST: &str = "
    FROM resilience_outbox AS m WHERE m.line BETWEEN b.line AND b.line
    ORDER BY m.line, m.id LIMIT 1";

/// True if a success may be reported for that first message.
const MAY_SUCCEED: &str = "coalesce((
    SELECT status = 'processing'
        OR (last_error = 'lease_lost' AND (status <> 'new' OR due_at IS NOT NULL)) {first}
), FALSE)";

const REQUEST_WAKE_UPS: &str = "
    WITH b (line) AS ({values})
    INSERT INTO resilience_outbox_bells (line) SELECT line FROM b WHERE line IS NOT NULL
    ON CONFLICT (line) DO UPDATE SET line = excluded.line";

const LOCK_WAKE_UPS: &str = "
    SELECT line FROM resilience_outbox_bells AS b WHERE NOT {may_succeed} LIMIT $1 {skip_locked}";

/// Repeats the condition, because only a statement that starts after the lock is taken is sure to
/// see every message that requested the wake-up.
const CLEAR_WAKE_UPS: &str = "
    DELETE FROM resilience_outbox_bells AS b WHERE line IN ({values}) AND NOT {may_succeed}";

/// The first message may be settled while this waits for its row lock, so the status is checked
/// again. `coalesce` stops the planner from choosing the status index.
const ADVANCE: &str = "
    WITH b (line) AS ({values}), chosen (id) AS (SELECT (SELECT id {first}) FROM b)
    UPDATE resilience_outbox SET due_at = not_before
    WHERE {is_chosen} AND due_at IS NULL AND coalesce(status = 'new', FALSE)
    RETURNING {backlog}";

/// Asks the workers to check these keys once `tx` has committed. Call it before adding or removing
/// a message with one of them.
pub(crate) fn request_wake_ups(
    tx: &mut dyn Session,
    keys: impl IntoIterator<Item = OrderingKey>,
) -> impl Future<Output = Result<(), Error>> {
    // Every transaction locks them in the same order.
    let rows = BTreeSet::from_iter(keys).into_iter().map(|key| [key.0.into()]);
    tx.fetch(Statement::new(REQUEST_WAKE_UPS).values(rows).in_bulk()).map_ok(drop)
}

pub(crate) struct Woken {
    /// The backlogs in which an ordered message became due.
    pub(crate) backlogs: Vec<Backlog>,
    pub(crate) has_more: bool,
}

/// Processes one batch of wake-ups.
pub(crate) async fn process_wake_ups(tx: &mut dyn Session) -> Result<Woken, Error> {
    let lock = Statement::new(LOCK_WAKE_UPS).with("may_succeed", MAY_SUCCEED).with("first", FIRST);
    let keys = Row::column(&tx.fetch(lock.bind(Statement::BATCH as i64)).await?, "line")?;
    tx.fetch(for_keys(CLEAR_WAKE_UPS, &keys)).await?;
    Ok(Woken { backlogs: advance(tx, &keys).await?, has_more: keys.len() == Statement::BATCH })
}

/// For each key, makes the first message due if it was waiting for its turn. Returns the backlogs
/// of those messages.
pub(crate) async fn advance(
    tx: &mut dyn Session,
    keys: &[OrderingKey],
) -> Result<Vec<Backlog>, Error> {
    let advance = for_keys(ADVANCE, keys).with("backlog", Backlog::COLUMNS);
    tx.fetch(advance).await?.iter().map(Backlog::read).collect()
}

fn for_keys(sql: &'static str, keys: &[OrderingKey]) -> Statement {
    let rows = keys.iter().map(|ordering_key| [ordering_key.0.clone().into()]);
    Statement::new(sql).with("may_succeed", MAY_SUCCEED).with("first", FIRST).values(rows)
}
