//! What is stuck, and why: the queries behind the command's `status`.

use std::time::{Duration, SystemTime};

use http::StatusCode;

use super::db::{Row, Statement};
use super::{health, schema};
use crate::outbox::error::Error;
use crate::outbox::handle::Outbox;
use crate::outbox::model::destination::Destination;
use crate::outbox::model::filter::Filter;
use crate::outbox::model::health::DestinationHealth;
use crate::outbox::model::record::Record;
use crate::outbox::model::status::{Failure, Status};

/// The most rests, and the most pauses, that are listed. Those that hold back the most come first.
pub(in crate::outbox) const MAX_LISTED: u32 = 1000;

const TALLIES: &str = "
    SELECT {queue} AS name, status, failure, count(*) AS count, count(line) AS ordered,
        {now} - min(CASE WHEN not_before <= {now} THEN not_before END) AS age
    FROM {messages} WHERE {conditions} GROUP BY 1, 2, 3 ORDER BY 1, 2, 3";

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

pub(in crate::outbox) struct Overview {
    pub(in crate::outbox) format: u32,
    pub(in crate::outbox) tallies: Vec<Tally>,
    pub(in crate::outbox) rests: Vec<Resting>,
    pub(in crate::outbox) pauses: Vec<Paused>,
}

/// The messages of one queue that have one status, and one failure.
pub(in crate::outbox) struct Tally {
    pub(in crate::outbox) queue: String,
    pub(in crate::outbox) status: Status,
    pub(in crate::outbox) failure: Option<Failure>,
    pub(in crate::outbox) count: u64,
    /// How many of them have a place in an entity's order.
    pub(in crate::outbox) ordered: u64,
    pub(in crate::outbox) oldest: Option<Duration>,
}

pub(in crate::outbox) struct Resting {
    pub(in crate::outbox) destination: Destination,
    pub(in crate::outbox) health: DestinationHealth,
    pub(in crate::outbox) waiting: u64,
    pub(in crate::outbox) last_error: Option<String>,
    pub(in crate::outbox) last_status: Option<StatusCode>,
}

/// An empty name stands for any.
pub(in crate::outbox) struct Paused {
    pub(in crate::outbox) queue: String,
    pub(in crate::outbox) destination: Destination,
    pub(in crate::outbox) since: SystemTime,
    pub(in crate::outbox) waiting: u64,
}

impl Outbox {
    /// Only the messages that `filter` chooses are counted.
    pub(in crate::outbox) async fn overview(&self, filter: &Filter) -> Result<Overview, Error> {
        let format = schema::check(&mut &*self.pools.reader).await?;
        let tallies = self.read(filter.apply(Statement::new(TALLIES))?).await?;
        let list = async |sql| match self.identity {
            Some(_) => {
                let select =
                    Statement::new(sql).with("waiting", WAITING).with("columns", health::COLUMNS);
                self.read(filter.apply(select.bind(MAX_LISTED))?).await
            }
            None => Ok(Vec::new()),
        };
        Ok(Overview {
            format,
            tallies: tallies.iter().map(tally).collect::<Result<_, _>>()?,
            rests: list(RESTS).await?.iter().map(resting).collect::<Result<_, _>>()?,
            pauses: list(PAUSES).await?.iter().map(paused).collect::<Result<_, _>>()?,
        })
    }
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

fn resting(row: &Row) -> Result<Resting, Error> {
    Ok(Resting {
        destination: Destination::read(row)?,
        health: health::read(row)?,
        waiting: row.get("waiting")?,
        last_error: row.optional("last_error")?,
        last_status: Record::status_in(row)?,
    })
}

fn paused(row: &Row) -> Result<Paused, Error> {
    Ok(Paused {
        queue: row.get("queue")?,
        destination: Destination::read(row)?,
        since: row.get("paused_at")?,
        waiting: row.get("waiting")?,
    })
}
