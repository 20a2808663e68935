//! Choosing the one message that tests whether a resting destination is back.

use std::time::{Duration, SystemTime};

use super::claim::{self, Claim};
use super::db::{Session, Statement};
use super::lease::Lease;
use crate::idempotency::method;
use crate::outbox::error::Error;
use crate::outbox::model::{Backlog, DestinationHealth, MessageId};

/// A probe is chosen among this many of the messages that have been due longest.
const CANDIDATES: u32 = 10_000;

/// A probe is likely to fail, and that may put its message in doubt. So the best probe is safe to
/// send again, even if we must wait up to one more gap (`$2`) for it. The suspect (`$4`) comes
/// last, and among equals the least tried comes first.
const CHOOSE: &str = "
    SELECT id, due_at, {now} AS now FROM (
        SELECT id, due_at, tries, repeat = 'always' OR (repeat <> 'never' AND (
            {position}($1, ' ' || method || ' ') > 0
            OR (idempotency_key IS NOT NULL AND coalesce(first_try_at, {now}) + key_lifetime > {now})
        )) AS is_safe
        FROM resilience_outbox
        WHERE {queue} = $5 AND {origin} = $6 AND {partition} = $7 AND due_at <= {now} + $2
            AND coalesce(lease_until, 0) <= {now}
        ORDER BY due_at LIMIT $3
    ) AS candidates
    WHERE due_at <= {now} OR (is_safe AND tries > 0)
    ORDER BY id = $4, NOT (is_safe AND tries < $8), due_at > {now}, tries, due_at, id LIMIT 1";

/// Several workers may see the same gap end. Only one of them changes the row, and so gets the
/// probe. No worker waits for the row's lock: it may hold those of other destinations, and could
/// deadlock.
const TAKE: &str = "
    UPDATE resilience_outbox_destinations SET rest_until = $4, probe = $5, updated_at = {now}
    WHERE lane = $1 AND partition_name = $2 AND rest_until = (
        SELECT rest_until FROM resilience_outbox_destinations
        WHERE lane = $1 AND partition_name = $2 AND rest_until = $3 {skip_locked}
    )
    RETURNING probe";

/// Claims the probe for a backlog that needs one. If `only` names a message, the claim succeeds
/// only if that message is the best probe.
pub(crate) async fn claim(
    tx: &mut dyn Session,
    lease: Lease,
    backlog: &Backlog,
    health: DestinationHealth,
    only: Option<MessageId>,
) -> Result<Option<Claim>, Error> {
    let Some(rest) = health.rest else { return Ok(None) };
    let [queue, origin, partition] = backlog.args();
    let choose = Statement::new(CHOOSE)
        .bind(method::idempotent_names())
        .bind(rest.gap)
        .bind(CANDIDATES)
        .bind(health.suspect().map_or(0, i64::from))
        .bind(queue)
        .bind(origin.clone())
        .bind(partition.clone())
        .bind(health.safe_probe_try_limit());
    let Some(row) = tx.fetch(choose).await?.pop() else { return Ok(None) };
    let (id, due_at, now): (_, SystemTime, _) =
        (row.get("id")?, row.get("due_at")?, row.get("now")?);
    if only.is_some_and(|only| only != id) {
        return Ok(None);
    }
    let claim = claim::by_id(tx, lease, id).await?;
    // The time must change, since that is how other workers see that the probe is taken.
    let until = due_at.max(now).max(rest.until + Duration::from_millis(1));
    let take = Statement::new(TAKE).bind(origin).bind(partition).bind(rest.until).bind(until);
    let is_taken = !tx.fetch(take.bind(claim.as_ref().map(|_| id))).await?.is_empty();
    Ok(claim.filter(|_| is_taken))
}
