//! Finding the backlogs that have a message due.

use std::sync::Arc;

use super::db::{Session, Statement, one_row};
use super::health::IS_PAUSED;
use crate::outbox::error::Error;
use crate::outbox::model::{Backlog, Destination, MessageId};

/// A loose index scan: it hops from each destination to the next in the index, so its cost does not
/// depend on how many messages a destination has. Each hop lands on the message that is due first.
///
/// But a hop costs as much as reading a few hundred entries of the index. So after half a page, when
/// the destinations have turned out to be many, a hop reads on until it finds a message that is due.
const SCAN: &str = "
    WITH RECURSIVE w (w_queue, w_origin, w_partition, w_due_at, n) AS (
        SELECT $1 {bytewise}, $2, $3 {bytewise}, CAST(NULL AS BIGINT), 0
        UNION ALL
        SELECT w_queue, {origin}, {partition}, due_at, n + 1
        FROM w CROSS JOIN resilience_outbox
        WHERE n < $4 AND id = coalesce(
            (SELECT id FROM resilience_outbox
             WHERE due_at <= {horizon} AND {queue} = w_queue
                AND {origin} = w_origin AND {partition} > w_partition
             ORDER BY {partition}, due_at LIMIT 1),
            (SELECT id FROM resilience_outbox
             WHERE due_at <= {horizon} AND {queue} = w_queue AND {origin} > w_origin
             ORDER BY {origin}, {partition}, due_at LIMIT 1)
        )
    )
    SELECT w_origin AS lane, w_partition AS partition_name, n = $4 AS is_last, is_due FROM (
        SELECT w.*, w_due_at <= {now} AND NOT EXISTS (
            SELECT 1 FROM resilience_outbox_destinations
            WHERE lane = w_origin AND partition_name = w_partition AND rest_until > {now}
        ) AND NOT {is_paused} AS is_due
        FROM w WHERE n > 0
    ) AS hops
    WHERE is_due OR n = $4";

const HORIZON: &str = "CASE WHEN 2 * n < $4 THEN 9223372036854775807 ELSE {now} END";

const NEWEST: &str = "SELECT coalesce(max(id), 0) AS id FROM resilience_outbox";

const ARRIVALS: &str = "
    SELECT id, {backlog}, line IS NOT NULL AS is_ordered FROM resilience_outbox
    WHERE id > $1 ORDER BY id DESC LIMIT $2";

/// The backlogs that have a message due and may be sent to, among those that one scan looked at.
pub(crate) struct Scan {
    pub(crate) due: Vec<Backlog>,
    /// Where the next scan starts, unless this one reached the end.
    pub(crate) next: Option<Destination>,
}

/// Looks at up to `limit` destinations of `queue`, starting after the given one.
pub(crate) async fn scan(
    tx: &mut dyn Session,
    queue: &Arc<str>,
    after: &Destination,
    limit: usize,
) -> Result<Scan, Error> {
    let [origin, partition] = after.args();
    let select = Statement::new(SCAN).with("is_paused", IS_PAUSED).with("horizon", HORIZON);
    let select = select.bind(&**queue).bind(origin).bind(partition).bind(limit as i64);
    let mut scan = Scan { due: Vec::new(), next: None };
    for row in tx.fetch(select).await? {
        let destination = Destination::read(&row)?;
        if row.get("is_last")? {
            scan.next = Some(destination.clone());
        }
        if row.get("is_due")? {
            scan.due.push(Backlog { queue: queue.clone(), destination });
        }
    }
    Ok(scan)
}

pub(crate) async fn newest(session: &mut dyn Session) -> Result<MessageId, Error> {
    one_row(session, Statement::new(NEWEST)).await?.get("id")
}

pub(crate) struct Arrival {
    pub(crate) id: MessageId,
    pub(crate) backlog: Backlog,
    pub(crate) is_ordered: bool,
}

/// Up to `limit` of the messages that came after `id`, the newest first.
pub(crate) async fn arrivals(
    session: &mut dyn Session,
    id: MessageId,
    limit: usize,
) -> Result<Vec<Arrival>, Error> {
    let select = Statement::new(ARRIVALS).with("backlog", Backlog::COLUMNS);
    let rows = session.fetch(select.bind(id).bind(limit as i64)).await?;
    let arrivals = rows.iter().map(|row| {
        let backlog = Backlog::read(row)?;
        Ok(Arrival { id: row.get("id")?, backlog, is_ordered: row.get("is_ordered")? })
    });
    arrivals.collect()
}
