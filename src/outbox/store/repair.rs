//! What an operator does to messages: requeue, settle and purge.

use std::time::Duration;

use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::handle::{Hint, Outbox};
use crate::outbox::model::record::MessageId;
use crate::outbox::model::status::{Failure, Settlement, Status};
use crate::outbox::store::db::{Statement, millis};
use crate::outbox::store::ordering::{self, OrderingKey};
use crate::outbox::store::{Destination, schema};
use crate::report::require;

/// Rows deleted in one transaction, so that a purge never holds SQLite's lock for long.
const PURGE_BATCH: u32 = 1000;

const REQUEUE: &str = "
    UPDATE resilience_outbox
    SET status = 'new', updated_at = {now}, due_at = {now}, lease = NULL,
        failure = NULL, tries = 0, may_have_acted = FALSE
    WHERE id = $1 AND failure <> 'abandoned'
    RETURNING lane";

const FIND_ORDERING_KEY: &str =
    "SELECT line FROM resilience_outbox WHERE id = $1 AND line IS NOT NULL";

const SETTLE: &str = "
    UPDATE resilience_outbox
    SET status = $2, updated_at = {now}, due_at = NULL, lease = NULL, line = NULL,
        failure = $3, may_have_acted = may_have_acted OR $4
    WHERE id = $1 AND status NOT IN ('processing', 'success')
    RETURNING id";

const PURGE: &str = "
    WITH chosen AS (
        SELECT id FROM resilience_outbox
        WHERE status = $1 AND id > $2 AND updated_at <= {now} - $3 AND line IS NULL
        ORDER BY id LIMIT $4 {skip_locked}
    )
    DELETE FROM resilience_outbox WHERE {is_chosen}
    RETURNING id";

/// # Dealing with messages
impl Outbox {
    /// Restarts a failed message, with its count of tries reset and the same idempotency key.
    ///
    /// By calling this you confirm that it may be sent again. After [`Failure::OutcomeUnknown`],
    /// first make sure that the API does not have it. The key's lifetime does not start again, and
    /// an abandoned message cannot be requeued.
    pub async fn requeue(&self, id: MessageId) -> Result<(), Error> {
        let mut tx = schema::begin(&*self.pools.writer).await?;
        let rows = tx.fetch(Statement::new(REQUEUE).bind(id)).await?;
        tx.commit().await?;
        let Some(row) = rows.first() else {
            let rule = "only a failed message that was not abandoned can be requeued";
            return Err(self.refusal(id, rule).await);
        };
        self.hint(Hint::Due(Destination::read(row)?));
        Ok(())
    }

    /// Closes a failed message, or cancels a waiting one, without sending it. If it is
    /// [`ordered`](crate::outbox::Message::ordered), the next of its entity gets its turn.
    ///
    /// A message that is `processing` or `success` cannot be settled.
    pub async fn settle(&self, id: MessageId, settlement: Settlement) -> Result<(), Error> {
        let (status, failure) = match settlement {
            Settlement::Delivered => (Status::Success, None),
            Settlement::Abandoned => (Status::Failed, Some(Failure::Abandoned)),
        };
        let mut tx = schema::begin(&*self.pools.writer).await?;
        if let Some(row) = tx.fetch(Statement::new(FIND_ORDERING_KEY).bind(id)).await?.pop() {
            ordering::request_wake_up(&mut *tx, OrderingKey(row.get("line")?)).await?;
        }
        let settle = Statement::new(SETTLE)
            .bind(id)
            .bind(status.as_str())
            .bind(failure.map(Failure::as_str))
            .bind(status == Status::Success);
        let rows = tx.fetch(settle).await?;
        tx.commit().await?;
        if rows.is_empty() {
            let rule = "only a waiting or failed message can be settled";
            return Err(self.refusal(id, rule).await);
        }
        self.hint(Hint::WakeUp);
        Ok(())
    }

    /// Deletes the messages that have been [`Status::Success`], or [`Status::Failed`], for at least
    /// `age`, and returns their number. Nothing else ever deletes a message.
    ///
    /// That frees their dedupe keys. A failed [`ordered`](crate::outbox::Message::ordered) message
    /// is kept until it is settled, since others may be waiting behind it.
    pub async fn purge(&self, status: Status, age: Duration) -> Result<u64, Error> {
        let rule = "must be `Success` or `Failed`; `settle` cancels a waiting message";
        require(status.is_final(), "status", status, rule).map_err(Error::config)?;
        let (mut purged, mut after) = (0, 0_i64);
        loop {
            let purge = Statement::new(PURGE)
                .bind(status.as_str())
                .bind(after)
                .bind(millis(age))
                .bind(PURGE_BATCH);
            let mut tx = schema::begin(&*self.pools.writer).await?;
            let rows = tx.fetch(purge).await?;
            tx.commit().await?;
            purged += rows.len() as u64;
            if rows.len() < PURGE_BATCH as usize {
                return Ok(purged);
            }
            for row in &rows {
                after = after.max(row.get("id")?);
            }
        }
    }

    /// Explains why a statement on `id` matched no row.
    async fn refusal(&self, id: MessageId, rule: &str) -> Error {
        match self.get(id).await {
            Ok(Some(record)) => {
                let message = format!("message {id} is `{}`, and {rule}", record.status());
                Error::new(ErrorKind::WrongStatus, message)
            }
            Ok(None) => Error::new(ErrorKind::NotFound, format!("there is no message {id}")),
            Err(error) => error,
        }
    }
}
