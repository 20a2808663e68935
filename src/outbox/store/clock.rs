//! Recovering from a step back of the database's clock.
//!
//! After such a step, every stored time is too late, and the backlog would stop for that long. If a
//! row's last write lies in the future, the clock has stepped back by at least that much. So the
//! row's waits are moved back as if it had been written now. That never moves them too far, and any
//! number of workers may do it at once.
//!
//! Expiry is not moved. The new time may be the wrong one, and then every message would expire when
//! the clock is corrected. A wait that was moved only ends early.

use std::time::{Duration, SystemTime};

use super::db::{Pool, Row, Statement, one_row};
use crate::outbox::error::Error;
use crate::outbox::model::Status;

const BATCH: usize = 1024;

const LAST_WRITE: &str = "
    SELECT coalesce(max(updated_at), 0) AS time FROM resilience_outbox
    WHERE status IN ('new', 'retry', 'processing')";

/// A live worker may have renewed a lease since the step, so no lease is cut below its length,
/// `$4`.
const REWIND_MESSAGES: &str = "
    WITH chosen AS (
        SELECT id FROM resilience_outbox WHERE status = $1 AND id > $2 AND updated_at > {now}
        ORDER BY id LIMIT $3 {skip_locked}
    )
    UPDATE resilience_outbox
    SET updated_at = {now}, due_at = due_at - {step}, not_before = not_before - {step},
        first_try_at = first_try_at - {step},
        lease_until = CASE WHEN lease_until - {step} > {now} + $4 THEN lease_until - {step}
            WHEN lease_until > {now} + $4 THEN {now} + $4 ELSE lease_until END
    WHERE {is_chosen}
    RETURNING id";

const REWIND_DESTINATIONS: &str = "
    UPDATE resilience_outbox_destinations
    SET updated_at = {now}, rest_until = rest_until - {step}, since = since - {step}
    WHERE updated_at > {now}";

pub(crate) async fn now(mut pool: &dyn Pool) -> Result<SystemTime, Error> {
    one_row(&mut pool, Statement::new("SELECT {now} AS time")).await?.get("time")
}

/// The latest time at which an unfinished message was written. This reads them all.
pub(crate) async fn last_write(mut pool: &dyn Pool) -> Result<SystemTime, Error> {
    one_row(&mut pool, Statement::new(LAST_WRITE)).await?.get("time")
}

/// Moves back the waits of all rows that were written in the future.
pub(crate) async fn rewind(pool: &dyn Pool, lease_length: Duration) -> Result<(), Error> {
    let statement = |sql| Statement::new(sql).with("step", "(updated_at - {now})");
    pool.run(statement(REWIND_DESTINATIONS)).await?;
    for status in [Status::Processing, Status::Retry, Status::New] {
        let mut after = Some(0);
        while let Some(id) = after {
            let rewind = statement(REWIND_MESSAGES).bind(status.as_str()).bind(id);
            let mut tx = pool.begin_for_worker().await?;
            let rows = tx.fetch(rewind.bind(BATCH as i64).bind(lease_length)).await?;
            tx.commit().await?;
            after = Row::column::<i64>(&rows, "id")?.into_iter().max();
        }
    }
    Ok(())
}
