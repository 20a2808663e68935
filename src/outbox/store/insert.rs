//! Storing messages.

use std::collections::HashMap;

use bytes::Bytes;

use super::ordering::{self, OrderingKey};
use super::schema::{self, Identity};
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::model::message::{Accepted, Enqueued};
use crate::outbox::model::record::MessageId;
use crate::outbox::model::status::Failure;
use crate::outbox::store::db::{Arg, Session, Statement, one_row};
use crate::util::origin;

/// The statement checks the format itself, so that an enqueue needs no transaction. In the user's
/// transaction on SQLite, a check before it would also make the write fail if another came between.
const INSERT: &str = "
    WITH r (delay, due_in, expires_in, queue, lane, line, entity, service, operation, partition_name,
            dedupe_key, key_lifetime, repeat, method, url, headers, idempotency_key, body, timeout,
            is_webhook)
        AS ({values})
    INSERT INTO resilience_outbox (
        created_at, updated_at, not_before, due_at, expires_at,
        queue, lane, line, entity, service, operation, partition_name,
        dedupe_key, key_lifetime, repeat, method, url, headers, idempotency_key, body, timeout,
        is_webhook
    )
    SELECT
        {now}, {now}, {now} + delay, {now} + due_in, {now} + expires_in,
        queue, lane, line, entity, service, operation, partition_name,
        dedupe_key, key_lifetime, repeat, method, url, headers, idempotency_key, body, timeout,
        is_webhook
    FROM r
    WHERE url IS NOT NULL AND {is_right_outbox}
        AND coalesce((SELECT max(version) FROM resilience_outbox_format), 1) BETWEEN $1 AND $2
    {on_conflict}
    RETURNING id, dedupe_key";

const SKIP_DUPLICATES: &str = "ON CONFLICT (dedupe_key) WHERE dedupe_key IS NOT NULL DO NOTHING";

const IS_RIGHT_OUTBOX: &str = "
    (coalesce((SELECT min(id) FROM resilience_outbox_identity), 0) = $3 AND {location} = $4)";

const FIND_DUPLICATES: &str =
    "SELECT id, dedupe_key, failure FROM resilience_outbox WHERE dedupe_key IN ({values})";

const TAKE_BACK: &str = "DELETE FROM resilience_outbox WHERE id IN ({values})";

/// Stores `messages` in their order. For several, or an ordered one, `session` must be a
/// transaction. If it is the user's, `expected` is the outbox that it must reach.
pub(in crate::outbox) async fn insert(
    session: &mut dyn Session,
    messages: &[Accepted],
    expected: Option<&Identity>,
) -> Result<Vec<Enqueued>, Error> {
    ordering::request_wake_ups(session, messages.iter().filter_map(OrderingKey::of)).await?;
    let feature = messages.iter().find_map(Accepted::feature_of_format_2);
    let mut stored = vec![None; messages.len()];
    // The second pass is for a duplicate that is purged between the two statements.
    for _ in 0..2 {
        let mut missing =
            Vec::from_iter(messages.iter().zip(&mut stored).filter(|it| it.1.is_none()));
        let insert = statement(INSERT, feature, expected);
        insert_new(session, insert, &mut missing).await?;
        missing.retain(|it| it.1.is_none());
        if !missing.is_empty() {
            check_outbox(session, feature, expected).await?;
            if let Some(error) = find_duplicates(session, &mut missing).await? {
                // The user may go on with their transaction.
                let new = stored.iter().flatten().filter(|it| !it.is_duplicate);
                session
                    .fetch(Statement::new(TAKE_BACK).values(new.map(|it| [it.id.into()])))
                    .await?;
                return Err(error);
            }
        }
        if let Some(all) = stored.iter().copied().collect() {
            return Ok(all);
        }
    }
    Err(Error::new(ErrorKind::Database, "the database accepted the message but did not keep it"))
}

/// A message, and the place for what became of it.
type Pending<'a> = (&'a Accepted, &'a mut Option<Enqueued>);

async fn insert_new(
    session: &mut dyn Session,
    insert: Statement,
    pending: &mut [Pending<'_>],
) -> Result<(), Error> {
    let has_keys = pending.iter().any(|it| it.0.options.dedupe_key.is_some());
    let insert = insert.with("on_conflict", if has_keys { SKIP_DUPLICATES } else { "" });
    let rows = session.fetch(insert.values(pending.iter().map(|it| row(it.0))).in_bulk()).await?;
    let rows = rows.iter().map(|row| Ok((row.get("id")?, row.optional("dedupe_key")?)));
    let mut rows = rows.collect::<Result<Vec<(MessageId, Option<String>)>, Error>>()?;
    // Ids increase in the order of the messages, and only duplicates are left out.
    rows.sort();
    let mut rows = rows.into_iter().peekable();
    for (message, stored) in pending {
        let row = rows.next_if(|(_, key)| *key == message.stored_dedupe_key());
        **stored = row.map(|(id, _)| Enqueued { id, is_duplicate: false });
    }
    Ok(())
}

/// Gives the refusal, if one of the keys belongs to a message that has failed.
async fn find_duplicates(
    session: &mut dyn Session,
    pending: &mut [Pending<'_>],
) -> Result<Option<Error>, Error> {
    let keys = pending.iter().map(|it| [it.0.stored_dedupe_key().into()]);
    let rows = session.fetch(Statement::new(FIND_DUPLICATES).values(keys)).await?;
    for row in &rows {
        if let Some(failure) = row.optional::<Failure>("failure")? {
            let id: MessageId = row.get("id")?;
            let text = format!(
                "nothing was stored: the dedupe key belongs to message {id}, which has failed as \
                 `{failure}` and will not be delivered; requeue it, or purge it to free the key"
            );
            return Ok(Some(Error::new(ErrorKind::DuplicateOfFailed, text)));
        }
    }
    let ids = rows.iter().map(|row| Ok((row.get("dedupe_key")?, row.get("id")?)));
    let ids = ids.collect::<Result<HashMap<String, MessageId>, Error>>()?;
    for (message, stored) in pending {
        let id = message.stored_dedupe_key().and_then(|key| ids.get(&key).copied());
        **stored = id.map(|id| Enqueued { id, is_duplicate: true });
    }
    Ok(None)
}

/// Gives the error, if one of the statement's own checks is why it stored nothing.
async fn check_outbox(
    session: &mut dyn Session,
    feature: Option<&str>,
    expected: Option<&Identity>,
) -> Result<(), Error> {
    let select = statement("SELECT $1 + $2, {is_right_outbox} AS is_right", feature, expected);
    if !one_row(session, select).await?.get::<bool>("is_right")? {
        return Err(Error::new(
            ErrorKind::Config,
            "the transaction reaches another outbox than the one that it was given to; \
             check its database and its `search_path`",
        ));
    }
    schema::check_for(session, feature).await
}

fn statement(sql: &'static str, feature: Option<&str>, expected: Option<&Identity>) -> Statement {
    let oldest_format = if feature.is_some() { schema::FORMAT } else { 1 };
    let statement = Statement::new(sql).bind(oldest_format).bind(schema::FORMAT);
    match expected {
        Some(Identity { id, location }) => {
            statement.with("is_right_outbox", IS_RIGHT_OUTBOX).bind(*id).bind(location.as_str())
        }
        None => statement.with("is_right_outbox", "TRUE"),
    }
}

fn row(message: &Accepted) -> [Arg; 20] {
    let Accepted { request, options } = message;
    [
        options.delay.into(),
        (!options.ordered).then_some(options.delay).into(),
        options.expire_after.into(),
        options.queue.as_deref().into(),
        Bytes::from(origin::of(&request.url).into_owned()).into(),
        OrderingKey::of(message).map(|ordering_key| ordering_key.0).into(),
        options.labels.entity.as_deref().into(),
        options.labels.service.as_deref().into(),
        options.labels.operation.as_deref().into(),
        options.labels.partition.as_deref().into(),
        message.stored_dedupe_key().into(),
        options.key_lifetime.into(),
        options.repeat().as_str().into(),
        request.method.as_str().into(),
        request.url.as_str().into(),
        request.headers.clone().into(),
        request.key.as_deref().into(),
        request.body.clone().into(),
        request.timeout.into(),
        options.is_webhook.then_some(true).into(),
    ]
}
