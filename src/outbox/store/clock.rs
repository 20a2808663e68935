//! Recovering from a step back of the database's clock.
//!
//! Every stored time is then too late by the size of the step, and the backlog would stop for that
//! long. A row that was last written in the future proves such a step, of at least that size. So
//! its waits are moved back as if it had been written now. That moves them by the step at most, and
//! any number of workers may do it at once.
//!
//! Expiry stays as it is. The new time may be the wrong one, and when the clock is put right, every
//! message would expire. A wait then only ends early, as after any step forward.

use std::time::{Duration, SystemTime};

use super::db::{Pool, Statement, one_row};
use crate::outbox::error::Error;
use crate::outbox::model::Status;

const BATCH: usize = 1024;

const LAST_WRITE: &str = "
    SELECT coalesce(max(updated_at), 0) AS time FROM resilience_outbox
    WHERE status IN ('new', 'retry', 'processing')";

/// A live worker may have renewed a lease since the step, so each keeps a whole length.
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
            let ids = rows.iter().map(|row| row.get("id")).collect::<Result<Vec<i64>, _>>()?;
            after = ids.into_iter().max();
        }
    }
    Ok(())
}
