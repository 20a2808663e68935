//! Leases: a worker's exclusive, time-limited right to deliver the messages that it has claimed.
//!
//! A lease has two stages. A *reserved* message keeps its status, and other workers only step over
//! it. If its worker dies, it is simply claimed again. A *marked* message is `processing`: its
//! request may have left. The mark is committed after the client has admitted the request, and
//! before the request is sent.
//!
//! Only the database's clock decides when a lease has expired. Every later write by the worker
//! checks the lease id, so a worker that has lost its lease sends nothing.

use std::collections::HashSet;
use std::time::Duration;

use super::db::{Row, Session, Statement};
use crate::outbox::error::Error;
use crate::outbox::model::MessageId;

/// The status of a message that goes back to waiting, as it was before its claim.
pub(crate) const WAITING_STATUS: &str = "
    CASE WHEN status IN ('new', 'retry') THEN status WHEN tries = 0 THEN 'new' ELSE 'retry' END";

/// The `due_at` of such a message. It was claimed, so its delay is over, whatever the clock says
/// now.
pub(crate) const DUE_AGAIN: &str = "coalesce(due_at, {least}(not_before, {now}))";

/// True if the lease `token` is gone, but nobody has sent or settled the message since.
/// `sent_under` shows a later mark, and the count of tries shows any other try.
pub(crate) const IS_STILL_OPEN: &str = "(
    sent_under = token AND status NOT IN ('processing', 'success')
    AND failure IS DISTINCT FROM 'abandoned'
    AND tries <= new_tries + CASE last_error WHEN 'lease_lost' THEN 1 ELSE 0 END)";

/// A new claim is void if a late result, in the same transaction, has finished its message.
const WRITE: &str = "
    WITH r (message, token, is_first, is_marked, sent_to, new_key) AS ({values}),
         chosen (id) AS (SELECT message FROM r)
    UPDATE resilience_outbox
    SET lease = token, lease_until = {now} + $1, endpoint = sent_to,
        idempotency_key = coalesce(idempotency_key, new_key),
        status = CASE WHEN is_marked THEN 'processing' ELSE {waiting_status} END,
        updated_at = CASE WHEN is_marked OR status = 'processing' THEN {now} ELSE updated_at END,
        due_at = CASE WHEN NOT is_marked THEN {due_again} END,
        sent_under = CASE WHEN is_marked THEN token ELSE sent_under END,
        first_try_at = coalesce(first_try_at, CASE WHEN is_marked THEN {now} END)
    FROM r WHERE {is_chosen} AND id = message
        AND CASE WHEN is_first THEN due_at IS NOT NULL
            ELSE lease = token AND lease_until IS NOT NULL END
    RETURNING id, lease";

const RENEW: &str = "
    WITH r (token, new_tries) AS (SELECT $2, $3)
    UPDATE resilience_outbox
    SET lease_until = CASE WHEN lease = token AND lease_until IS NOT NULL THEN {now} + $4
                      ELSE lease_until END
    FROM r WHERE id = $1 AND ((lease = token AND lease_until IS NOT NULL) OR {is_still_open})
    RETURNING id";

/// Nobody can tell whether the worker died before or after it sent the request, so this counts as
/// a try of unknown outcome. The next claim decides whether another is safe. Only a report trims
/// the log, so this stops adding to one that is far too long.
const EXPIRE: &str = "
    WITH chosen AS (
        SELECT id FROM resilience_outbox
        WHERE status = 'processing' AND coalesce(lease_until, 0) <= {now}
        LIMIT 1024 {skip_locked}
    )
    UPDATE resilience_outbox
    SET status = 'retry', updated_at = {now}, due_at = {due_again},
        lease = NULL, lease_until = NULL,
        tries = tries + 1, may_have_acted = TRUE, last_error = 'lease_lost',
        try_log = CASE WHEN length(try_log) > 16384 THEN try_log
            ELSE coalesce(try_log, '') || (tries + 1) || ' ' || updated_at || ' '
                || abs(coalesce(lease_until, updated_at) - updated_at) || $1 END
    WHERE {is_chosen}";

#[derive(Clone, Copy)]
pub(crate) struct Lease {
    /// The worker chooses the id, so that it can undo a claim whose commit was never confirmed.
    pub(crate) id: i64,
    pub(crate) length: Duration,
}

impl Lease {
    pub(crate) fn new(length: Duration) -> Self {
        Self { id: rand::random(), length }
    }
}

/// One lease on one message.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct MessageLease {
    pub(crate) message: MessageId,
    pub(crate) lease_id: i64,
}

impl MessageLease {
    pub(crate) fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self { message: row.get("id")?, lease_id: row.get("lease")? })
    }
}

/// Reserves a message, marks it, or takes its mark back.
pub(crate) struct LeaseUpdate {
    pub(crate) message_lease: MessageLease,
    /// This transaction has claimed the message, and the lease is not yet written.
    pub(crate) is_first: bool,
    pub(crate) is_marked: bool,
    /// The endpoint that the request is about to go to. Without a mark, it is the endpoint that an
    /// earlier try has tied the message to.
    pub(crate) endpoint: Option<String>,
    /// The idempotency key that the client has given to a message without one.
    pub(crate) key: Option<String>,
}

/// Writes the updates. Returns the leases that were still held, and so were updated.
pub(crate) async fn write(
    tx: &mut dyn Session,
    updates: Vec<LeaseUpdate>,
    length: Duration,
) -> Result<HashSet<MessageLease>, Error> {
    let write = Statement::new(WRITE).with("waiting_status", WAITING_STATUS);
    let write = write.with("due_again", DUE_AGAIN).bind(length);
    let row = |LeaseUpdate { message_lease, is_first, is_marked, endpoint, key }| {
        let (id, lease) = (message_lease.message.into(), message_lease.lease_id.into());
        [id, lease, is_first.into(), is_marked.into(), endpoint.into(), key.into()]
    };
    tx.fetch(write.values(updates.into_iter().map(row)))
        .await?
        .iter()
        .map(MessageLease::read)
        .collect()
}

/// Extends the lease on a message that had `tries` tries when it was claimed. Returns whether a
/// result would still be recorded.
pub(crate) async fn renew(
    session: &mut dyn Session,
    id: MessageId,
    lease: Lease,
    tries: u32,
) -> Result<bool, Error> {
    let renew = Statement::new(RENEW).with("is_still_open", IS_STILL_OPEN);
    let renew = renew.bind(id).bind(lease.id).bind(i64::from(tries) + 1).bind(lease.length);
    Ok(!session.fetch(renew).await?.is_empty())
}

/// Makes the marked messages whose leases have expired wait for another try.
pub(crate) async fn expire(tx: &mut dyn Session) -> Result<(), Error> {
    let expire = Statement::new(EXPIRE).with("due_again", DUE_AGAIN);
    tx.fetch(expire.bind(" maybe lease_lost\n")).await.map(drop)
}
