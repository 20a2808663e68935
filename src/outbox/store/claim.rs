//! Choosing due messages to deliver.
//!
//! This only reads and locks them. The same transaction must then give each a
//! [lease](super::lease).

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use reqwest::{Request, StatusCode};
use tokio::time::Instant;

use super::columns::{Damaged, parse};
use super::db::{Row, Session, Statement};
use super::health;
use super::lease::{Lease, MessageLease};
use crate::idempotency::Repeat;
use crate::outbox::error::Error;
use crate::outbox::model::{Backlog, Labels, MessageId, OrderingKey, StoredRequest, TryLog};

const COLUMNS: &str = "
    id, due_at, queue, lane, partition_name, line, tries, may_have_acted, response_status, try_log,
    repeat, key_lifetime, first_try_at, expires_at, entity, service, operation, endpoint, is_webhook,
    {now} AS now, {request}";

const DUE: &str = "
    WITH asked (w_queue, w_origin, w_partition, w_due_at, w_id) AS ({values}),
         w AS (SELECT * FROM asked WHERE {is_wanted})
    {for_each}";
/// The due messages of one backlog, oldest first. It steps over those that a worker has reserved.
const DUE_LONGEST: &str = "
    {queue} = w_queue AND {origin} = w_origin AND {partition} = w_partition
    AND (due_at, id) > (w_due_at, w_id) AND due_at <= {now} AND coalesce(lease_until, 0) <= {now}
    ORDER BY due_at, id LIMIT $1";

/// `coalesce` stops the planner from choosing an index of due messages.
const BY_ID: &str = "
    SELECT {columns} FROM resilience_outbox
    WHERE id = $1 AND coalesce(due_at <= {now}, FALSE) AND coalesce(lease_until, 0) <= {now}
    {skip_locked}";

/// A place in the order of a backlog's due messages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    due_at: i64,
    id: i64,
}

impl Position {
    pub(crate) const START: Self = Self { due_at: i64::MIN, id: i64::MIN };
}

#[derive(Clone, Copy)]
pub(crate) enum Among {
    /// The backlogs that have no [`Restriction`](super::health::Restriction).
    Healthy,
    All,
}

/// Chooses from each backlog the first `limit` due messages after its position.
pub(crate) async fn due(
    tx: &mut dyn Session,
    lease: Lease,
    backlogs: &[(&Backlog, Position)],
    among: Among,
    limit: usize,
) -> Result<Vec<Claim>, Error> {
    let is_wanted = match among {
        Among::Healthy => health::IS_HEALTHY,
        Among::All => "TRUE",
    };
    let select = Statement::new(DUE).with("which", DUE_LONGEST).with("is_wanted", is_wanted);
    let select = select.with("is_paused", health::IS_PAUSED).bind(limit as i64);
    let rows = backlogs.iter().map(|(backlog, after)| {
        let [queue, origin, partition] = backlog.args();
        [queue, origin, partition, after.due_at.into(), after.id.into()]
    });
    read(tx, lease, select.values(rows)).await
}

/// Chooses one message, if it is due.
pub(crate) async fn by_id(
    tx: &mut dyn Session,
    lease: Lease,
    id: MessageId,
) -> Result<Option<Claim>, Error> {
    Ok(read(tx, lease, Statement::new(BY_ID).bind(id)).await?.pop())
}

async fn read(tx: &mut dyn Session, lease: Lease, select: Statement) -> Result<Vec<Claim>, Error> {
    let at = Instant::now();
    let select = select.with("columns", COLUMNS).with("request", StoredRequest::COLUMNS);
    tx.fetch(select).await?.iter().map(|row| Claim::read(row, lease, at)).collect()
}

/// A message that this worker has claimed.
pub(crate) struct Claim {
    pub(crate) claimed: ClaimedRow,
    pub(crate) position: Position,
    pub(crate) may_have_acted: bool,
    pub(crate) last_status: Option<StatusCode>,
    pub(crate) log: TryLog,
    pub(crate) has_key: bool,
    /// What was left of a key's lifetime at [`ClaimedRow::taken_at`].
    pub(crate) key_left: Duration,
    /// The time from then until the message expires.
    pub(crate) time_left: Option<Duration>,
    pub(crate) contents: Result<(Request, Repeat), Damaged>,
}

/// What a delivery and its report need to know about a claimed message and its lease.
pub(crate) struct ClaimedRow {
    pub(crate) id: MessageId,
    pub(crate) backlog: Backlog,
    pub(crate) labels: Labels,
    pub(crate) ordering_key: Option<OrderingKey>,
    /// The endpoint where an earlier try may have acted. `None` if that was at the request's own
    /// URL, or if no try may have acted.
    pub(crate) endpoint: Option<String>,
    pub(crate) is_webhook: bool,
    /// An earlier try may have acted, so the lifetime of its key has begun.
    pub(crate) has_first_try: bool,
    /// The number of earlier tries.
    pub(crate) tries: u32,
    pub(crate) lease: Lease,
    /// Measured before the claim, so the worker's view of the lease never outlasts the database's.
    pub(crate) taken_at: Instant,
    /// The same moment, by the database's clock.
    pub(crate) taken_at_db: SystemTime,
}

impl ClaimedRow {
    pub(crate) fn message_lease(&self) -> MessageLease {
        MessageLease { message: self.id, lease_id: self.lease.id }
    }
}

impl Claim {
    fn read(row: &Row, lease: Lease, taken_at: Instant) -> Result<Self, Error> {
        let now: SystemTime = row.get("now")?;
        let first_try_at = row.optional("first_try_at")?;
        let claimed = ClaimedRow {
            id: row.get("id")?,
            backlog: Backlog::read(row)?,
            labels: Labels::read(row)?,
            ordering_key: row.optional("line")?,
            endpoint: row.optional("endpoint")?,
            is_webhook: row.optional("is_webhook")?.unwrap_or(false),
            has_first_try: first_try_at.is_some(),
            tries: row.get("tries")?,
            lease,
            taken_at,
            taken_at_db: now,
        };
        let key_age = now.duration_since(first_try_at.unwrap_or(now)).unwrap_or_default();
        let expires_at = row.optional::<SystemTime>("expires_at")?;
        Ok(Self {
            position: Position { due_at: row.get("due_at")?, id: claimed.id.into() },
            claimed,
            may_have_acted: row.get("may_have_acted")?,
            last_status: row.optional("response_status")?,
            log: row.optional("try_log")?.unwrap_or_default(),
            has_key: row.optional::<Bytes>("idempotency_key")?.is_some(),
            key_left: row.get::<Duration>("key_lifetime")?.saturating_sub(key_age),
            time_left: expires_at.map(|time| time.duration_since(now).unwrap_or_default()),
            contents: read_contents(row),
        })
    }
}

fn read_contents(row: &Row) -> Result<(Request, Repeat), Damaged> {
    let repeat = |name: Bytes| Repeat::ALL.into_iter().find(|repeat| repeat.as_str() == name);
    Ok((StoredRequest::restore(row)?, parse(row, "repeat", repeat)?))
}
