//! Order within an entity.
//!
//! The ordered messages of an entity stand in a *line*, and leave it by succeeding or being
//! settled. Only the first has a `due_at`, so the rest cost claims nothing however many they are.
//! The hard part is to wake the next one while transactions that cannot see each other add to the
//! line and take from it.
//!
//! An enqueue never judges whether it is first, since it may run in the user's transaction, on an
//! old snapshot. It rings the line's *bell*: a row that it holds locked until it commits, so that
//! ids within a line are in commit order. Workers answer the bells that are not locked, and so
//! never wait for a user's transaction.
//!
//! A worker that reports a success advances that line itself, but cannot see a message that commits
//! meanwhile. That message's bell covers the gap: a bell stays for as long as the first in its line
//! is `processing`, which is how a success looks to others until it is committed.

use bytes::Bytes;

use super::Lane;
use crate::outbox::error::Error;
use crate::outbox::model::message::Accepted;
use crate::outbox::store::db::{Session, Statement};

/// The first message of the line `b.line`. A range in place of `=` leaves only the line's index
/// able to give this order, where PostgreSQL might otherwise walk the whole primary key.
const FIRST: &str = "
    FROM resilience_outbox AS m WHERE m.line BETWEEN b.line AND b.line
    ORDER BY m.line, m.id LIMIT 1";

const RING: &str = "
    INSERT INTO resilience_outbox_bells (line) VALUES ($1)
    ON CONFLICT (line) DO UPDATE SET line = excluded.line";

const LOCK_BELLS: &str = "
    SELECT line FROM resilience_outbox_bells AS b
    WHERE (SELECT status {first}) IS DISTINCT FROM 'processing'
    LIMIT $1 {skip_locked}";

/// Repeats the condition, because only a statement that starts after the lock is sure to see every
/// message that rang.
const CLEAR_BELLS: &str = "
    DELETE FROM resilience_outbox_bells AS b
    WHERE line IN ({values}) AND (SELECT status {first}) IS DISTINCT FROM 'processing'";

/// The first may be settled while this waits for its row, so the status is checked again. It is
/// worded so that the index of statuses is no candidate for it.
const ADVANCE: &str = "
    WITH b (line) AS ({values}), chosen (id) AS (SELECT (SELECT id {first}) FROM b)
    UPDATE resilience_outbox SET due_at = not_before
    WHERE {is_chosen} AND due_at IS NULL AND coalesce(status = 'new', FALSE)
    RETURNING lane";

/// An entity id, as bytes for the same reason as a [`Lane`].
#[derive(Clone)]
pub(in crate::outbox) struct Line(pub(in crate::outbox) Bytes);

impl Line {
    pub(in crate::outbox) fn of(message: &Accepted) -> Option<Self> {
        let entity = message.terms.labels.entity.as_ref();
        let entity = entity.filter(|_| message.terms.ordered)?;
        Some(Self(entity.clone().into()))
    }
}

/// Asks the workers to look at `line` once `tx` has committed. Call it before changing the line.
pub(in crate::outbox) async fn ring(tx: &mut dyn Session, line: Line) -> Result<(), Error> {
    tx.fetch(Statement::new(RING).bind(line.0)).await.map(drop)
}

pub(in crate::outbox) struct Answered {
    /// The lanes in which a message has had its turn come.
    pub(in crate::outbox) lanes: Vec<Lane>,
    pub(in crate::outbox) more: bool,
}

/// Answers one batch of bells.
pub(in crate::outbox) async fn answer(tx: &mut dyn Session) -> Result<Answered, Error> {
    let lock = Statement::new(LOCK_BELLS).with("{first}", FIRST);
    let rows = tx.fetch(lock.bind(Statement::MAX_VALUES as i64)).await?;
    let lines = rows.iter().map(|row| row.get("line").map(Line));
    let lines = lines.collect::<Result<Vec<_>, _>>()?;
    if !lines.is_empty() {
        tx.fetch(for_lines(CLEAR_BELLS, &lines)).await?;
    }
    Ok(Answered { lanes: advance(tx, &lines).await?, more: lines.len() == Statement::MAX_VALUES })
}

/// Makes the first message of each line due if it was waiting for its turn, and returns its lane.
pub(in crate::outbox) async fn advance(
    tx: &mut dyn Session,
    lines: &[Line],
) -> Result<Vec<Lane>, Error> {
    let mut rows = Vec::new();
    for batch in lines.chunks(Statement::MAX_VALUES) {
        rows.extend(tx.fetch(for_lines(ADVANCE, batch)).await?);
    }
    rows.iter().map(Lane::read).collect()
}

fn for_lines(sql: &'static str, lines: &[Line]) -> Statement {
    let rows = lines.iter().map(|line| [line.0.clone().into()]);
    Statement::new(sql).with("{first}", FIRST).values(rows)
}
