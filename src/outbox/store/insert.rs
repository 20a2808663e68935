//! Storing a message.

use super::ordering::{self, Line};
use super::{Lane, repeat_name, schema};
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::model::message::Accepted;
use crate::outbox::model::record::MessageId;
use crate::outbox::store::db::{Session, Statement, millis};

/// Checks the format by itself, which spares an enqueue a transaction.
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
    if let Some(line) = Line::of(message) {
        ordering::ring(session, line).await?;
    }
    // The second pass is for a duplicate that is purged between the two statements.
    for _ in 0..2 {
        if let Some(row) = session.fetch(statement(message)).await?.first() {
            return row.get("id").map(Inserted::New);
        }
        schema::check(session).await?;
        let find = Statement::new(FIND_DUPLICATE).bind(message.terms.dedupe_key.as_deref());
        if let Some(row) = session.fetch(find).await?.first() {
            return row.get("id").map(Inserted::Duplicate);
        }
    }
    Err(Error::new(ErrorKind::Database, "the database accepted the message but did not keep it"))
}

fn statement(message: &Accepted) -> Statement {
    let Accepted { request, terms } = message;
    let delay = millis(terms.delay);
    Statement::new(INSERT)
        .bind(delay)
        .bind((!terms.ordered).then_some(delay))
        .bind(Lane::of(&request.url).0)
        .bind(Line::of(message).map(|line| line.0))
        .bind(terms.labels.entity.as_deref())
        .bind(terms.labels.service.as_deref())
        .bind(terms.labels.operation.as_deref())
        .bind(terms.labels.partition.as_deref())
        .bind(terms.dedupe_key.as_deref())
        .bind(millis(terms.key_lifetime))
        .bind(repeat_name(terms.repeat))
        .bind(request.method.as_str())
        .bind(request.url.as_str())
        .bind(request.headers.clone())
        .bind(request.key.as_deref())
        .bind(request.body.clone())
        .bind(request.timeout.map(millis))
        .bind(schema::FORMAT)
}
