//! Storing the [`DestinationHealth`] of destinations. One that is healthy has no row.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::db::{Arg, Row, Session, Statement};
use crate::outbox::error::Error;
use crate::outbox::model::{
    Backlog, Destination, DestinationHealth, MessageId, Observation, Reason, Rest, Streak,
};

/// A destination that nothing has been sent to for this long is forgotten.
const MEMORY: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) const COLUMNS: &str =
    "failures, since, last_message, repeats, reason, rest_until, gap, probe, ramp, {now} AS now";

/// True if a pause covers the backlog `w`. An empty value in a pause stands for any.
pub(crate) const IS_PAUSED: &str = "EXISTS (
    SELECT 1 FROM resilience_outbox_pauses AS p
    WHERE p.queue IN ('', w_queue) AND p.lane IN (substr(w_origin, 1, 0), w_origin)
        AND p.partition_name IN ('', w_partition))";

/// True if the backlog `w` has no [`Restriction`].
pub(crate) const IS_HEALTHY: &str = "NOT {is_paused} AND NOT EXISTS (
    SELECT 1 FROM resilience_outbox_destinations WHERE lane = w_origin AND partition_name = w_partition)";

const READ: &str = "
    WITH w (w_queue, w_origin, w_partition) AS ({values})
    SELECT w_queue AS queue, w_origin AS lane, w_partition AS partition_name, {columns},
        {is_paused} AS is_paused,
        EXISTS (SELECT 1 FROM resilience_outbox WHERE id = probe AND lease_until > {now}) AS is_probed
    FROM w LEFT JOIN resilience_outbox_destinations ON lane = w_origin AND partition_name = w_partition
    WHERE w_queue IS NOT NULL AND (failures IS NOT NULL OR {is_paused})";

/// Makes the rows that are missing, and locks them all.
const LOCK: &str = "
    WITH r (r_origin, r_partition) AS ({values})
    INSERT INTO resilience_outbox_destinations (lane, partition_name, updated_at, failures)
    SELECT r_origin, r_partition, {now}, 0 FROM r WHERE r_origin IS NOT NULL
    ON CONFLICT (lane, partition_name) DO UPDATE SET updated_at = excluded.updated_at
    RETURNING lane, partition_name, {columns}";

const WRITE: &str = "
    WITH r (r_origin, r_partition, a, b, c, d, e, f, g, h, i) AS ({values})
    UPDATE resilience_outbox_destinations
    SET (failures, since, last_message, repeats, reason, rest_until, gap, probe, ramp)
        = (a, b, c, d, e, f, g, h, i)
    FROM r WHERE lane = r_origin AND partition_name = r_partition";

const DELETE: &str =
    "DELETE FROM resilience_outbox_destinations WHERE (lane, partition_name) IN ({values})";

const FORGET: &str = "
    DELETE FROM resilience_outbox_destinations
    WHERE updated_at < {now} - $1 AND coalesce(rest_until, 0) < {now} - $1";

/// Limits what may be sent from a backlog that is paused, or whose destination is not healthy.
#[derive(Clone, Copy)]
pub(crate) struct Restriction {
    pub(crate) health: DestinationHealth,
    is_paused: bool,
    /// Its destination rests, the gap is over, and no probe is under way.
    pub(crate) needs_probe: bool,
}

impl Restriction {
    /// Whether nothing but a probe may be sent.
    pub(crate) fn is_closed(&self) -> bool {
        self.is_paused || self.health.rest.is_some()
    }

    /// Whether a message that has been claimed must not be sent after all.
    pub(crate) fn forbids(&self, message: MessageId) -> bool {
        self.is_paused || self.health.rest.is_some_and(|rest| rest.probe != Some(message))
    }
}

/// Returns the restrictions of those `backlogs` that have one.
pub(crate) async fn restrictions(
    tx: &mut dyn Session,
    backlogs: &[&Backlog],
) -> Result<HashMap<Backlog, Restriction>, Error> {
    let select = Statement::new(READ).with("columns", COLUMNS).with("is_paused", IS_PAUSED);
    let mut restrictions = HashMap::new();
    for row in tx.fetch(select.values(backlogs.iter().map(|backlog| backlog.args()))).await? {
        let (health, now) = (read(&row)?, row.get::<SystemTime>("now")?);
        let (is_paused, is_probed): (bool, bool) = (row.get("is_paused")?, row.get("is_probed")?);
        let is_gap_over = health.rest.is_some_and(|rest| rest.until <= now);
        let needs_probe = is_gap_over && !is_paused && !is_probed;
        restrictions.insert(Backlog::read(&row)?, Restriction { health, is_paused, needs_probe });
    }
    Ok(restrictions)
}

/// A destination has begun to rest for this reason, or with `None`, its rest has ended.
pub(crate) type RestChange = (Destination, Option<Reason>);

/// Updates the health of the destinations with what their tries have shown.
pub(crate) async fn observe(
    tx: &mut dyn Session,
    observations: &[(&Destination, Observation)],
    first_gap: Duration,
) -> Result<Vec<RestChange>, Error> {
    // Every worker locks them in the same order.
    let mut destinations = BTreeMap::<_, Vec<_>>::new();
    for &(destination, observation) in observations {
        destinations.entry(destination).or_default().push(observation);
    }
    let lock = Statement::new(LOCK).with("columns", COLUMNS);
    let (mut healthy, mut unhealthy, mut changes) = (Vec::new(), Vec::new(), Vec::new());
    for locked in tx.fetch(lock.values(destinations.keys().copied().map(Destination::args))).await?
    {
        let destination = Destination::read(&locked)?;
        let before = read(&locked)?;
        let now = locked.get("now")?;
        let mut health = before;
        for observation in destinations.get(&destination).into_iter().flatten() {
            health.observe(*observation, first_gap, now);
        }
        if health == DestinationHealth::default() {
            healthy.push(destination.args());
        } else {
            unhealthy.push(row(&destination, health));
        }
        if health.rest.is_some() != before.rest.is_some() {
            changes.push((destination, health.rest.map(|rest| rest.reason)));
        }
    }
    tx.fetch(Statement::new(DELETE).values(healthy)).await?;
    tx.fetch(Statement::new(WRITE).values(unhealthy)).await?;
    Ok(changes)
}

/// Deletes the rows of destinations that get no more messages.
pub(crate) async fn forget_idle(session: &mut dyn Session) -> Result<(), Error> {
    session.fetch(Statement::new(FORGET).bind(MEMORY)).await.map(drop)
}

pub(crate) fn read(row: &Row) -> Result<DestinationHealth, Error> {
    let streak = Streak {
        failures: row.optional("failures")?.unwrap_or(0),
        since: row.optional("since")?.unwrap_or(UNIX_EPOCH),
        last_message: row.optional("last_message")?.unwrap_or(0.into()),
        repeats: row.optional("repeats")?.unwrap_or(0),
    };
    let rest = match row.optional("rest_until")? {
        Some(until) => Some(Rest {
            reason: row.optional("reason")?.unwrap_or(Reason::Failures),
            until,
            gap: row.optional("gap")?.unwrap_or_default(),
            probe: row.optional("probe")?,
        }),
        None => None,
    };
    let streak = (streak.failures > 0).then_some(streak);
    Ok(DestinationHealth { streak, rest, ramp: row.optional("ramp")? })
}

fn row(destination: &Destination, health: DestinationHealth) -> [Arg; 11] {
    let DestinationHealth { streak, rest, ramp } = health;
    let [origin, partition] = destination.args();
    [
        origin,
        partition,
        streak.map_or(0, |streak| streak.failures).into(),
        streak.map(|streak| streak.since).into(),
        streak.map(|streak| streak.last_message).into(),
        streak.map(|streak| streak.repeats).into(),
        rest.map(|rest| rest.reason.as_str()).into(),
        rest.map(|rest| rest.until).into(),
        rest.map(|rest| rest.gap).into(),
        rest.and_then(|rest| rest.probe).into(),
        ramp.into(),
    ]
}
