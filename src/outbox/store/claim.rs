//! Finding due messages and claiming them.

use std::time::Duration;

use bytes::Bytes;
use reqwest::{Request, StatusCode};
use tokio::time::Instant;

use super::lease::Lease;
use super::ordering::OrderingKey;
use super::{Destination, repeat_from_name};
use crate::Repeat;
use crate::outbox::error::Error;
use crate::outbox::model::message::Labels;
use crate::outbox::model::record::{MessageId, Record};
use crate::outbox::model::request::{Damaged, StoredRequest, parse};
use crate::outbox::store::db::{Row, Session, Statement, millis};

/// A loose index scan: it skips from each destination to the next in the index, so its cost does
/// not depend on how many messages a destination has.
const SCAN: &str = "
    WITH RECURSIVE hops (lane, n) AS (
        SELECT $1, 0
        UNION ALL
        SELECT (SELECT m.lane FROM resilience_outbox AS m
                WHERE m.due_at IS NOT NULL AND m.lane > hops.lane ORDER BY m.lane LIMIT 1), n + 1
        FROM hops WHERE hops.lane IS NOT NULL AND n < $2
    )
    SELECT lane, (SELECT m.due_at FROM resilience_outbox AS m
                  WHERE m.due_at IS NOT NULL AND m.lane = hops.lane
                  ORDER BY m.due_at LIMIT 1) <= {now} AS is_due
    FROM hops WHERE n > 0 AND lane IS NOT NULL";

const CLAIM: &str = "
    WITH chosen AS (SELECT id FROM resilience_outbox WHERE {which} {skip_locked})
    UPDATE resilience_outbox
    SET status = 'processing', updated_at = {now}, due_at = NULL,
        lease = $1, lease_until = {now} + $2,
        first_try_at = coalesce(first_try_at, {now})
    WHERE {is_chosen}
    RETURNING id, lane, line, tries, may_have_acted, response_status, repeat, key_lifetime,
        {now} - first_try_at AS key_age, entity, service, operation, partition_name, {request}";

/// The destinations that have a message due, among those that one scan looked at.
pub(in crate::outbox) struct Scan {
    pub(in crate::outbox) due: Vec<Destination>,
    /// Where the next scan starts. It is the empty destination if this scan reached the end.
    pub(in crate::outbox) next: Destination,
}

/// Looks at up to `limit` destinations that come after `after`.
pub(in crate::outbox) async fn scan(
    tx: &mut dyn Session,
    after: Destination,
    limit: usize,
) -> Result<Scan, Error> {
    let hop = Statement::new(SCAN).bind(after.0).bind(limit as i64);
    let rows = tx.fetch(hop).await?;
    let mut due = Vec::new();
    for row in &rows {
        if row.get("is_due")? {
            due.push(Destination::read(row)?);
        }
    }
    let last = rows.last().filter(|_| rows.len() == limit);
    let next = last.map(Destination::read).transpose()?.unwrap_or_default();
    Ok(Scan { due, next })
}

/// Claims up to `limit` of the messages for `destination` that have been due longest.
pub(in crate::outbox) async fn from_destination(
    tx: &mut dyn Session,
    lease: Lease,
    destination: &Destination,
    limit: usize,
) -> Result<Vec<Claim>, Error> {
    let claim = statement(lease, "lane = $3 AND due_at <= {now} ORDER BY due_at, id LIMIT $4");
    take(tx, lease, claim.bind(destination.0.clone()).bind(limit as i64)).await
}

/// Claims one message, if it is due.
pub(in crate::outbox) async fn by_id(
    tx: &mut dyn Session,
    lease: Lease,
    id: MessageId,
) -> Result<Option<Claim>, Error> {
    // `coalesce` stops the planner from choosing the index of due messages.
    let claim = statement(lease, "id = $3 AND coalesce(due_at <= {now}, FALSE)").bind(id);
    Ok(take(tx, lease, claim).await?.pop())
}

fn statement(lease: Lease, which: &'static str) -> Statement {
    Statement::new(CLAIM)
        .with("{which}", which)
        .with("{request}", StoredRequest::COLUMNS)
        .bind(lease.id)
        .bind(millis(lease.length))
}

async fn take(tx: &mut dyn Session, lease: Lease, claim: Statement) -> Result<Vec<Claim>, Error> {
    let at = Instant::now();
    let rows = tx.fetch(claim).await?;
    rows.iter().map(|row| Claim::read(row, lease, at)).collect()
}

/// A message that this worker has claimed.
pub(in crate::outbox) struct Claim {
    pub(in crate::outbox) claimed: ClaimedRow,
    pub(in crate::outbox) labels: Labels,
    pub(in crate::outbox) tries: u32,
    pub(in crate::outbox) may_have_acted: bool,
    pub(in crate::outbox) last_status: Option<StatusCode>,
    /// What was left of the key's lifetime at [`ClaimedRow::taken_at`]. Zero if there is no key.
    pub(in crate::outbox) key_left: Duration,
    pub(in crate::outbox) contents: Result<(Request, Repeat), Damaged>,
}

/// Identifies a claimed message and the lease on it.
pub(in crate::outbox) struct ClaimedRow {
    pub(in crate::outbox) id: MessageId,
    pub(in crate::outbox) destination: Destination,
    pub(super) ordering_key: Option<OrderingKey>,
    pub(in crate::outbox) lease: Lease,
    /// Measured before the claim, so the worker's view of the lease never outlasts the database's.
    pub(in crate::outbox) taken_at: Instant,
}

impl Claim {
    fn read(row: &Row, lease: Lease, taken_at: Instant) -> Result<Self, Error> {
        let claimed = ClaimedRow {
            id: row.get("id")?,
            destination: Destination::read(row)?,
            ordering_key: row.optional("line")?.map(OrderingKey),
            lease,
            taken_at,
        };
        let labels = Labels {
            entity: row.optional("entity")?,
            service: row.optional("service")?,
            operation: row.optional("operation")?,
            partition: row.optional("partition_name")?,
        };
        let has_key = row.optional::<Bytes>("idempotency_key")?.is_some();
        let key_age = row.optional("key_age")?.filter(|_| has_key).unwrap_or(Duration::MAX);
        Ok(Self {
            claimed,
            labels,
            tries: row.get("tries")?,
            may_have_acted: row.get("may_have_acted")?,
            last_status: Record::status_in(row)?,
            key_left: row.get::<Duration>("key_lifetime")?.saturating_sub(key_age),
            contents: StoredRequest::restore(row)
                .and_then(|request| Ok((request, parse(row, "repeat", repeat_from_name)?))),
        })
    }
}
