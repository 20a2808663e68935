//! Failing the messages that are still waiting at their expiry, even behind a rest or a pause.

use super::db::{Session, Statement};
use crate::outbox::error::Error;
use crate::outbox::model::Record;

/// A worker that has only reserved the message loses its lease, and so cannot send it.
const EXPIRE: &str = "
    WITH chosen AS (
        SELECT id FROM resilience_outbox
        WHERE {queue} = $1 AND expires_at <= {now}
            AND status NOT IN ('processing', 'success', 'failed')
        ORDER BY expires_at LIMIT $2 {skip_locked}
    )
    UPDATE resilience_outbox
    SET status = 'failed', failure = 'expired', updated_at = {now},
        due_at = NULL, lease = NULL, lease_until = NULL
    WHERE {is_chosen}
    RETURNING {columns}";

/// Fails up to `limit` messages of `queue`, and returns their records.
pub(crate) async fn expire(
    tx: &mut dyn Session,
    queue: &str,
    limit: usize,
) -> Result<Vec<Record>, Error> {
    let expire = Statement::new(EXPIRE).with("columns", Record::COLUMNS);
    Record::read_all(&tx.fetch(expire.bind(queue).bind(limit as i64)).await?)
}
