//! Leases: a worker's exclusive, time-limited right to deliver the messages that it has claimed.
//!
//! Only the database's clock decides when a lease has expired. Every later write by the worker
//! checks the lease id, so a worker that has lost its lease changes nothing.

use std::time::Duration;

use crate::outbox::error::Error;
use crate::outbox::model::record::MessageId;
use crate::outbox::store::db::{Session, Statement, millis};

const RENEW: &str = "
    UPDATE resilience_outbox SET lease_until = {now} + $3
    WHERE id = $1 AND lease = $2 AND lease_until IS NOT NULL
    RETURNING id";

const RELEASE: &str = "
    UPDATE resilience_outbox
    SET status = CASE tries WHEN 0 THEN 'new' ELSE 'retry' END, updated_at = {now},
        due_at = not_before, lease = NULL, lease_until = NULL
    WHERE status = 'processing' AND lease = $1";

/// Nobody can tell whether the worker died before or after it sent the request, so this counts as
/// a try of unknown outcome. The next claim decides whether another is safe.
const EXPIRE: &str = "
    WITH chosen AS (
        SELECT id FROM resilience_outbox
        WHERE status = 'processing' AND coalesce(lease_until, 0) <= {now}
        LIMIT 1024 {skip_locked}
    )
    UPDATE resilience_outbox
    SET status = 'retry', updated_at = {now}, due_at = not_before, lease = NULL, lease_until = NULL,
        tries = tries + 1, may_have_acted = TRUE, last_error = 'lease_lost'
    WHERE {is_chosen}";

#[derive(Clone, Copy)]
pub(in crate::outbox) struct Lease {
    /// The worker chooses it, so that it can undo a claim whose commit was never confirmed.
    pub(super) id: i64,
    pub(in crate::outbox) length: Duration,
}

impl Lease {
    pub(in crate::outbox) fn new(length: Duration) -> Self {
        Self { id: rand::random(), length }
    }

    /// Extends the lease on one message, and says whether it was still held.
    pub(in crate::outbox) async fn renew(
        self,
        session: &mut dyn Session,
        id: MessageId,
    ) -> Result<bool, Error> {
        let renew = Statement::new(RENEW).bind(id).bind(self.id);
        let rows = session.fetch(renew.bind(millis(self.length))).await?;
        Ok(!rows.is_empty())
    }

    /// Returns every message claimed under this lease to the queue. Call it only if none was sent.
    pub(in crate::outbox) async fn release(self, tx: &mut dyn Session) -> Result<(), Error> {
        let release = Statement::new(RELEASE).bind(self.id);
        tx.fetch(release).await.map(drop)
    }
}

/// Requeues the messages whose leases have expired.
pub(in crate::outbox) async fn expire(tx: &mut dyn Session) -> Result<(), Error> {
    tx.fetch(Statement::new(EXPIRE)).await.map(drop)
}
