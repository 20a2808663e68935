//! Storing messages.

use std::collections::HashMap;

use bytes::Bytes;

use super::db::{Arg, Session, Statement, one_row};
use super::ordering;
use super::schema::Identity;
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::model::{Accepted, Enqueued, Failure, MessageId};
use crate::util::origin;

/// The statement itself checks that it has reached the right outbox. In the user's transaction on
/// SQLite, a read before it would make the write fail if another write came between them.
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
    {on_conflict}
    RETURNING id, dedupe_key";

const SKIP_DUPLICATES: &str = "ON CONFLICT (dedupe_key) WHERE dedupe_key IS NOT NULL DO NOTHING";

const IS_RIGHT_OUTBOX: &str = "
    (coalesce((SELECT min(id) FROM resilience_outbox_identity), 0) = $1 AND {location} = $2)";

const FIND_DUPLICATES: &str =
    "SELECT id, dedupe_key, failure FROM resilience_outbox WHERE dedupe_key IN ({values})";

const DELETE: &str = "DELETE FROM resilience_outbox WHERE id IN ({values})";

/// Stores `messages` in their order. The session must be a transaction if there are several, or if
/// one is ordered. In a user's transaction, `expected` names the outbox that it must reach.
pub(crate) async fn insert(
    session: &mut dyn Session,
    messages: &[Accepted],
    expected: Option<&Identity>,
) -> Result<Vec<Enqueued>, Error> {
    ordering::request_wake_ups(session, messages.iter().filter_map(Accepted::ordering_key)).await?;
    let mut stored = vec![None; messages.len()];
    // The second pass is for a duplicate that is purged between the two statements.
    for _ in 0..2 {
        let mut missing =
            Vec::from_iter(messages.iter().zip(&mut stored).filter(|(_, result)| result.is_none()));
        insert_new(session, statement(INSERT, expected), &mut missing).await?;
        missing.retain(|(_, result)| result.is_none());
        if !missing.is_empty() && expected.is_some() {
            check_outbox(session, expected).await?;
        }
        if let Some((id, failure)) = find_duplicates(session, &mut missing).await? {
            // The user may still commit their transaction, so delete the rest of the batch.
            let new = stored.iter().flatten().filter(|enqueued| !enqueued.is_duplicate);
            let ids = new.map(|enqueued| [enqueued.id.into()]);
            session.fetch(Statement::new(DELETE).values(ids)).await?;
            let requeue = if failure == Failure::Abandoned { "" } else { "requeue it, or " };
            let text = format!(
                "nothing was stored: the dedupe key belongs to message {id}, which has failed as \
                 `{failure}` and will not be delivered; {requeue}purge it to free the key"
            );
            return Err(Error::new(ErrorKind::DuplicateOfFailed, text));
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
    let has_keys = pending.iter().any(|(message, _)| message.options.dedupe_key.is_some());
    let insert = insert.with("on_conflict", if has_keys { SKIP_DUPLICATES } else { "" });
    let insert = insert.values(pending.iter().map(|(message, _)| row(message)));
    let rows = session.fetch(insert.in_bulk()).await?;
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

/// Gives each pending message the id of the stored one with its dedupe key. If such a stored
/// message has failed, this returns it instead.
async fn find_duplicates(
    session: &mut dyn Session,
    pending: &mut [Pending<'_>],
) -> Result<Option<(MessageId, Failure)>, Error> {
    let keys = pending.iter().map(|(message, _)| [message.stored_dedupe_key().into()]);
    let mut ids = HashMap::<String, MessageId>::new();
    for row in session.fetch(Statement::new(FIND_DUPLICATES).values(keys)).await? {
        if let Some(failure) = row.optional("failure")? {
            return Ok(Some((row.get("id")?, failure)));
        }
        ids.insert(row.get("dedupe_key")?, row.get("id")?);
    }
    for (message, stored) in pending {
        let id = message.stored_dedupe_key().and_then(|key| ids.get(&key).copied());
        **stored = id.map(|id| Enqueued { id, is_duplicate: true });
    }
    Ok(None)
}

/// Fails if the insert stored nothing because it reached another outbox.
async fn check_outbox(session: &mut dyn Session, expected: Option<&Identity>) -> Result<(), Error> {
    let select = statement("SELECT {is_right_outbox} AS is_right", expected);
    if one_row(session, select).await?.get("is_right")? {
        return Ok(());
    }
    Err(Error::config(
        "the transaction reaches another outbox than the one that it was given to; \
         check its database and its `search_path`",
    ))
}

fn statement(sql: &'static str, expected: Option<&Identity>) -> Statement {
    let statement = Statement::new(sql);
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
        message.ordering_key().map(|key| key.0).into(),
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
