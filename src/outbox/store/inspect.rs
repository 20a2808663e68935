//! Read-only queries about messages.

use std::time::Duration;

use reqwest::Request;

use super::columns::Damaged;
use super::db::{Pool, Statement, one_row};
use crate::outbox::error::Error;
use crate::outbox::model::{Counts, Filter, MessageId, Record, StoredRequest};

/// The `WHERE` clause lets PostgreSQL count from the status index.
const COUNT: &str = "
    SELECT status, count(*) AS count FROM resilience_outbox
    WHERE status IN ('new', 'processing', 'success', 'retry', 'failed') GROUP BY status";

const OLDEST: &str = "
    SELECT {now} - min(not_before) AS age FROM resilience_outbox
    WHERE status IN ('new', 'retry') AND not_before <= {now}";

#[cfg(feature = "metrics")]
const BACKLOG: &str = "
    SELECT count(*) AS count, {now} - min(CASE WHEN not_before <= {now} THEN not_before END) AS age
    FROM resilience_outbox WHERE status IN ('new', 'retry') AND {queue} = $1";

const GET: &str = "SELECT {columns} FROM resilience_outbox WHERE id = $1";

const LIST: &str = "
    SELECT {columns} FROM resilience_outbox WHERE id > $1 AND {conditions} ORDER BY id LIMIT $2";

const COUNT_MATCHES: &str = "SELECT count(*) AS count FROM resilience_outbox WHERE {conditions}";

pub(crate) async fn counts(pool: &dyn Pool) -> Result<Counts, Error> {
    let mut counts = Counts::default();
    for row in pool.run(Statement::new(COUNT)).await? {
        counts.set(row.get("status")?, row.get("count")?);
    }
    Ok(counts)
}

pub(crate) async fn oldest_waiting(mut pool: &dyn Pool) -> Result<Option<Duration>, Error> {
    one_row(&mut pool, Statement::new(OLDEST)).await?.optional("age")
}

/// Returns the number of waiting messages in `queue`, and the age of the oldest.
#[cfg(feature = "metrics")]
pub(crate) async fn backlog(mut pool: &dyn Pool, queue: &str) -> Result<(u64, Duration), Error> {
    let row = one_row(&mut pool, Statement::new(BACKLOG).bind(queue)).await?;
    Ok((row.get("count")?, row.optional("age")?.unwrap_or_default()))
}

pub(crate) async fn record(pool: &dyn Pool, id: MessageId) -> Result<Option<Record>, Error> {
    let rows = pool.run(Statement::new(GET).with("columns", Record::COLUMNS).bind(id)).await?;
    Ok(Record::read_all(&rows)?.pop())
}

pub(crate) async fn request(pool: &dyn Pool, id: MessageId) -> Result<Option<Request>, Error> {
    let get = Statement::new(GET).with("columns", StoredRequest::COLUMNS);
    let request = pool.run(get.bind(id)).await?.first().map(StoredRequest::restore);
    request.transpose().map_err(|Damaged(column)| Error::damaged(column))
}

pub(crate) async fn count(mut pool: &dyn Pool, filter: &Filter) -> Result<u64, Error> {
    one_row(&mut pool, Statement::new(COUNT_MATCHES).filter(filter)?).await?.get("count")
}

pub(crate) async fn list(
    pool: &dyn Pool,
    filter: &Filter,
    after: Option<MessageId>,
    limit: u32,
) -> Result<Vec<Record>, Error> {
    let list = Statement::new(LIST).with("columns", Record::COLUMNS);
    let list = list.bind(after.map_or(0, i64::from)).bind(limit).filter(filter)?;
    Record::read_all(&pool.run(list).await?)
}
