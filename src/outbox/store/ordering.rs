//! Order within an entity.
//!
//! The ordered messages of an entity stand in a *ordering_key*, and leave it by succeeding or being
//! settled. Only the first has a `due_at`, so the rest cost claims nothing however many they are.
//! The hard part is to wake the next one while transactions that cannot see each other add to the
//! ordering_key and take from it.
//!
//! An enqueue never judges whether it is first, since it may run in the user's transaction, on an
//! old snapshot. It rings the ordering_key's *bell*: a row that it holds locked until it commits, so that
//! ids within a ordering_key are in commit order. Workers answer the bells that are not locked, and so
//! never wait for a user's transaction.
//!
//! A worker that reports a success advances that ordering_key itself, but cannot see a message that commits
//! meanwhile. That message's bell covers the gap: a bell stays for as long as the first in its ordering_key
//! is `processing`, which is how a success looks to others until it is committed.

use bytes::Bytes;

use super::Destination;
use crate::outbox::error::Error;
use crate::outbox::model::message::Accepted;
use crate::outbox::store::db::{Session, Statement};

/// The first message of the ordering_key `b.line`. A range in place of `=` leaves only the ordering_key's index
/// able to give this order, where PostgreSQL might otherwise walk the whole primary key.
const FIRST: &str = "
    FROM resilience_outbox AS m WHERE m.line BETWEEN b.line AND b.line
    ORDER BY m.line, m.id LIMIT 1";

const REQUEST_WAKE_UP: &str = "
    INSERT INTO resilience_outbox_bells (line) VALUES ($1)
    ON CONFLICT (line) DO UPDATE SET line = excluded.line";

const LOCK_WAKE_UPS: &str = "
    SELECT line FROM resilience_outbox_bells AS b
    WHERE (SELECT status {first}) IS DISTINCT FROM 'processing'
    LIMIT $1 {skip_locked}";

/// Repeats the condition, because only a statement that starts after the lock is sure to see every
/// message that rang.
const CLEAR_WAKE_UPS: &str = "
    DELETE FROM resilience_outbox_bells AS b
    WHERE line IN ({values}) AND (SELECT status {first}) IS DISTINCT FROM 'processing'";

/// The first may be settled while this waits for its row, so the status is checked again. It is
/// worded so that the index of statuses is no candidate for it.
const ADVANCE: &str = "
    WITH b (line) AS ({values}), chosen (id) AS (SELECT (SELECT id {first}) FROM b)
    UPDATE resilience_outbox SET due_at = not_before
    WHERE {is_chosen} AND due_at IS NULL AND coalesce(status = 'new', FALSE)
    RETURNING lane";

/// An entity id, as bytes for the same reason as a [`Destination`].
#[derive(Clone)]
pub(in crate::outbox) struct OrderingKey(pub(in crate::outbox) Bytes);

impl OrderingKey {
    pub(in crate::outbox) fn of(message: &Accepted) -> Option<Self> {
        let entity = message.options.labels.entity.as_ref();
        let entity = entity.filter(|_| message.options.ordered)?;
        Some(Self(entity.clone().into()))
    }
}

/// Asks the workers to look at `line` once `tx` has committed. Call it before changing the ordering_key.
pub(in crate::outbox) async fn request_wake_up(
    tx: &mut dyn Session,
    ordering_key: OrderingKey,
) -> Result<(), Error> {
    tx.fetch(Statement::new(REQUEST_WAKE_UP).bind(ordering_key.0)).await.map(drop)
}

pub(in crate::outbox) struct Woken {
    /// The destinations in which a message has had its turn come.
    pub(in crate::outbox) destinations: Vec<Destination>,
    pub(in crate::outbox) more: bool,
}

/// Answers one batch of bells.
pub(in crate::outbox) async fn process_wake_ups(tx: &mut dyn Session) -> Result<Woken, Error> {
    let lock = Statement::new(LOCK_WAKE_UPS).with("{first}", FIRST);
    let rows = tx.fetch(lock.bind(Statement::MAX_VALUES as i64)).await?;
    let keys = rows.iter().map(|row| row.get("line").map(OrderingKey));
    let keys = keys.collect::<Result<Vec<_>, _>>()?;
    if !keys.is_empty() {
        tx.fetch(for_keys(CLEAR_WAKE_UPS, &keys)).await?;
    }
    Ok(Woken { destinations: advance(tx, &keys).await?, more: keys.len() == Statement::MAX_VALUES })
}

/// Makes the first message of each ordering_key due if it was waiting for its turn, and returns its destination.
pub(in crate::outbox) async fn advance(
    tx: &mut dyn Session,
    keys: &[OrderingKey],
) -> Result<Vec<Destination>, Error> {
    let mut rows = Vec::new();
    for batch in keys.chunks(Statement::MAX_VALUES) {
        rows.extend(tx.fetch(for_keys(ADVANCE, batch)).await?);
    }
    rows.iter().map(Destination::read).collect()
}

fn for_keys(sql: &'static str, keys: &[OrderingKey]) -> Statement {
    let rows = keys.iter().map(|ordering_key| [ordering_key.0.clone().into()]);
    Statement::new(sql).with("{first}", FIRST).values(rows)
}
