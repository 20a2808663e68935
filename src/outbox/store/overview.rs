//! The queries behind an [`Overview`].

use super::db::{Pool, Row, Statement};
use super::health;
use crate::outbox::error::Error;
use crate::outbox::model::{Destination, Filter, Overview, Pause, RestingDestination, Tally};

const TALLIES: &str = "
    SELECT {queue} AS name, status, failure, count(*) AS count, count(line) AS ordered,
        {now} - min(CASE WHEN not_before <= {now} THEN not_before END) AS age
    FROM resilience_outbox WHERE {conditions} GROUP BY 1, 2, 3 ORDER BY 1, 2, 3";

const WAITING: &str = "w (w_queue, w_origin, w_partition, waiting) AS (
    SELECT {queue}, {origin}, {partition}, count(*) FROM resilience_outbox
    WHERE status IN ('new', 'retry') AND {conditions} GROUP BY 1, 2, 3)";

const RESTS: &str = "
    WITH {waiting}
    SELECT lane, partition_name, {columns}, CAST(coalesce(total, 0) AS BIGINT) AS waiting,
        (SELECT last_error FROM resilience_outbox WHERE id = last_message) AS last_error,
        (SELECT response_status FROM resilience_outbox WHERE id = last_message) AS response_status
    FROM resilience_outbox_destinations LEFT JOIN (
        SELECT w_origin, w_partition, sum(waiting) AS total FROM w GROUP BY 1, 2
    ) AS totals ON lane = w_origin AND partition_name = w_partition
    WHERE rest_until IS NOT NULL ORDER BY waiting DESC, 1, 2 LIMIT $1";

const PAUSES: &str = "
    WITH {waiting}
    SELECT queue, lane, partition_name, paused_at, CAST((
        SELECT coalesce(sum(waiting), 0) FROM w
        WHERE queue IN ('', w_queue) AND (length(lane) = 0 OR lane = w_origin)
            AND partition_name IN ('', w_partition)
    ) AS BIGINT) AS waiting
    FROM resilience_outbox_pauses ORDER BY waiting DESC, 1, 2, 3 LIMIT $1";

pub(crate) async fn read(pool: &dyn Pool, filter: &Filter) -> Result<Overview, Error> {
    let tallies = pool.run(Statement::new(TALLIES).filter(filter)?).await?;
    let list = |sql| {
        let select = Statement::new(sql).with("waiting", WAITING).with("columns", health::COLUMNS);
        select.bind(Overview::MAX_LISTED as i64).filter(filter)
    };
    let resting = pool.run(list(RESTS)?).await?;
    let pauses = pool.run(list(PAUSES)?).await?;
    Ok(Overview {
        tallies: tallies.iter().map(tally).collect::<Result<_, _>>()?,
        resting: resting.iter().map(resting_destination).collect::<Result<_, _>>()?,
        pauses: pauses.iter().map(pause).collect::<Result<_, _>>()?,
    })
}

fn tally(row: &Row) -> Result<Tally, Error> {
    Ok(Tally {
        queue: row.get("name")?,
        status: row.get("status")?,
        failure: row.optional("failure")?,
        count: row.get("count")?,
        ordered: row.get("ordered")?,
        oldest: row.optional("age")?,
    })
}

fn resting_destination(row: &Row) -> Result<RestingDestination, Error> {
    let (destination, health) = (Destination::read(row)?, health::read(row)?);
    Ok(RestingDestination {
        origin: destination.origin().into(),
        partition: non_empty(&destination.partition),
        waiting: row.get("waiting")?,
        rest: health.rest.ok_or_else(|| Error::damaged("rest_until"))?,
        since: health.streak.map(|streak| streak.since),
        last_error: row.optional("last_error")?,
        response_status: row.optional("response_status")?,
    })
}

fn pause(row: &Row) -> Result<Pause, Error> {
    let destination = Destination::read(row)?;
    Ok(Pause {
        queue: non_empty(&row.get::<String>("queue")?),
        origin: non_empty(&destination.origin()),
        partition: non_empty(&destination.partition),
        since: row.get("paused_at")?,
        waiting: row.get("waiting")?,
    })
}

fn non_empty(name: &str) -> Option<String> {
    (!name.is_empty()).then(|| name.into())
}
