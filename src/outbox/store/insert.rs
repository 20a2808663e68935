//! Storing a message.

use super::ordering::{self, OrderingKey};
use super::{Destination, schema};
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::model::message::Accepted;
use crate::outbox::model::record::MessageId;
use crate::outbox::store::db::{Session, Statement, millis};

/// The statement checks the format version itself, so that an enqueue needs no transaction.
const INSERT: &str = "
    INSERT INTO resilience_outbox (
        created_at, updated_at, not_before, due_at, lane, line,
        entity, service, operation, partition_name, dedupe_key, key_lifetime, repeat,
        method, url, headers, idempotency_key, body, timeout
    )
    SELECT
        {now}, {now}, {now} + $1, {now} + $2, $3, $4,
        $5, $6, $7, $8, $9, $10, $11,
        $12, $13, $14, $15, $16, $17
    WHERE NOT EXISTS (SELECT 1 FROM resilience_outbox_format WHERE version > $18)
    ON CONFLICT (dedupe_key) WHERE dedupe_key IS NOT NULL DO NOTHING
    RETURNING id";

const FIND_DUPLICATE: &str = "SELECT id FROM resilience_outbox WHERE dedupe_key = $1";

#[derive(Clone, Copy)]
pub(in crate::outbox) enum Inserted {
    New(MessageId),
    Duplicate(MessageId),
}

impl Inserted {
    pub(in crate::outbox) fn id(self) -> MessageId {
        let (Self::New(id) | Self::Duplicate(id)) = self;
        id
    }
}

/// For an ordered message, `session` must be a transaction.
pub(in crate::outbox) async fn insert(
    session: &mut dyn Session,
    message: &Accepted,
) -> Result<Inserted, Error> {
    if let Some(ordering_key) = OrderingKey::of(message) {
        ordering::request_wake_up(session, ordering_key).await?;
    }
    // The second pass is for a duplicate that is purged between the two statements.
    for _ in 0..2 {
        if let Some(row) = session.fetch(statement(message)).await?.first() {
            return row.get("id").map(Inserted::New);
        }
        schema::check(session).await?;
        let find = Statement::new(FIND_DUPLICATE).bind(message.options.dedupe_key.as_deref());
        if let Some(row) = session.fetch(find).await?.first() {
            return row.get("id").map(Inserted::Duplicate);
        }
    }
    Err(Error::new(ErrorKind::Database, "the database accepted the message but did not keep it"))
}

fn statement(message: &Accepted) -> Statement {
    let Accepted { request, options } = message;
    let delay = millis(options.delay);
    Statement::new(INSERT)
        .bind(delay)
        .bind((!options.ordered).then_some(delay))
        .bind(Destination::of(&request.url).0)
        .bind(OrderingKey::of(message).map(|ordering_key| ordering_key.0))
        .bind(options.labels.entity.as_deref())
        .bind(options.labels.service.as_deref())
        .bind(options.labels.operation.as_deref())
        .bind(options.labels.partition.as_deref())
        .bind(options.dedupe_key.as_deref())
        .bind(millis(options.key_lifetime))
        .bind(options.repeat.as_str())
        .bind(request.method.as_str())
        .bind(request.url.as_str())
        .bind(request.headers.clone())
        .bind(request.key.as_deref())
        .bind(request.body.clone())
        .bind(request.timeout.map(millis))
        .bind(schema::FORMAT)
}
