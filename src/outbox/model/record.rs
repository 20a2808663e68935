//! What the outbox knows about a message.

#[cfg(feature = "testing")]
mod fake;

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;
use std::time::SystemTime;

use bytes::Bytes;
use http::StatusCode;

use crate::outbox::error::Error;
use crate::outbox::model::destination::DEFAULT_QUEUE;
use crate::outbox::model::status::{Failure, Status};
use crate::outbox::model::try_log::{Try, TryLog};
use crate::outbox::store::db::{Decode, Row};

/// Identifies a message within its outbox. Ids increase, and none is used twice.
///
/// It converts to and from `i64` and text, to be kept in a table or put in a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId(i64);

impl From<i64> for MessageId {
    fn from(id: i64) -> Self {
        Self(id)
    }
}

impl From<MessageId> for i64 {
    fn from(id: MessageId) -> Self {
        id.0
    }
}

impl FromStr for MessageId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Decode for MessageId {
    fn decode(row: &Row, column: &str) -> Result<Option<Self>, Error> {
        Ok(row.optional(column)?.map(Self))
    }
}

impl Decode for Status {
    fn decode(row: &Row, column: &str) -> Result<Option<Self>, Error> {
        let name = row.optional::<String>(column)?;
        Ok(name.as_deref().and_then(Self::from_name))
    }
}

impl Decode for Failure {
    fn decode(row: &Row, column: &str) -> Result<Option<Self>, Error> {
        let name = row.optional::<String>(column)?;
        Ok(name.map(|name| Self::from_name(&name).unwrap_or(Self::Damaged)))
    }
}

/// The state of a message when it was looked up. Times are by the database's clock.
///
/// ```
/// use reqwest_resilience::outbox::{Error, MessageId, Outbox, Status};
///
/// async fn is_delivered(outbox: &Outbox, id: MessageId) -> Result<bool, Error> {
///     Ok(outbox.get(id).await?.is_some_and(|record| record.status() == Status::Success))
/// }
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # #[cfg(feature = "outbox-sqlite")] {
/// # let folder = tempfile::tempdir()?;
/// # std::env::set_current_dir(&folder)?;
/// # let outbox = Outbox::connect("sqlite://outbox.db").await?;
/// # assert!(!is_delivered(&outbox, 1.into()).await?);
/// # }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Record {
    id: MessageId,
    status: Status,
    failure: Option<Failure>,
    queue: Option<String>,
    origin: String,
    log: TryLog,
    expires_at: Option<SystemTime>,
    entity: Option<String>,
    service: Option<String>,
    operation: Option<String>,
    partition: Option<String>,
    key: Option<String>,
    tries: u32,
    may_have_acted: bool,
    created_at: SystemTime,
    updated_at: SystemTime,
    next_try_at: Option<SystemTime>,
    last_error: Option<String>,
    response_status: Option<StatusCode>,
    response_body: Option<Bytes>,
    response_truncated: bool,
}

impl Record {
    pub(in crate::outbox) const COLUMNS: &str = "id, status, failure, entity, service, operation,
        partition_name, idempotency_key, tries, may_have_acted, created_at, updated_at, due_at,
        last_error, response_status, response_body, response_truncated, queue, lane, try_log,
        expires_at";

    pub(in crate::outbox) fn read_all(rows: &[Row]) -> Result<Vec<Self>, Error> {
        rows.iter().map(Self::read).collect()
    }

    pub(in crate::outbox) fn status_in(row: &Row) -> Result<Option<StatusCode>, Error> {
        let code = row.optional::<i64>("response_status")?;
        Ok(code.and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok()))
    }

    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            id: row.get("id")?,
            status: row.get("status")?,
            failure: row.optional("failure")?,
            queue: row.optional("queue")?,
            origin: row.get("lane")?,
            log: row.optional("try_log")?.unwrap_or_default(),
            expires_at: row.optional("expires_at")?,
            entity: row.optional("entity")?,
            service: row.optional("service")?,
            operation: row.optional("operation")?,
            partition: row.optional("partition_name")?,
            key: row.optional("idempotency_key")?,
            tries: row.get("tries")?,
            may_have_acted: row.get("may_have_acted")?,
            created_at: row.get("created_at")?,
            updated_at: row.get("updated_at")?,
            next_try_at: row.optional("due_at")?,
            last_error: row.optional("last_error")?,
            response_status: Self::status_in(row)?,
            response_body: row.optional("response_body")?,
            response_truncated: row.optional("response_truncated")?.unwrap_or(false),
        })
    }

    /// The message's id.
    pub fn id(&self) -> MessageId {
        self.id
    }

    /// The message's status.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Why it failed, if its status is [`Status::Failed`].
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// The name of its [queue](crate::outbox::Message::queue).
    pub fn queue(&self) -> &str {
        self.queue.as_deref().unwrap_or(DEFAULT_QUEUE)
    }

    /// The origin that it goes to, such as `https://crm.example.com`.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// The id given to [`Message::entity`](crate::outbox::Message::entity).
    pub fn entity(&self) -> Option<&str> {
        self.entity.as_deref()
    }

    /// The label given to [`Message::service`](crate::outbox::Message::service).
    pub fn service(&self) -> Option<&str> {
        self.service.as_deref()
    }

    /// The label given to [`Message::operation`](crate::outbox::Message::operation).
    pub fn operation(&self) -> Option<&str> {
        self.operation.as_deref()
    }

    /// The name given to [`Message::partition`](crate::outbox::Message::partition).
    pub fn partition(&self) -> Option<&str> {
        self.partition.as_deref()
    }

    /// The idempotency key that every delivery carries.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// The tries that have ended since it was enqueued or last requeued.
    pub fn tries(&self) -> u32 {
        self.tries
    }

    /// Its last 100 tries, the oldest first, including those from before a requeue.
    pub fn try_log(&self) -> &[Try] {
        &self.log.0
    }

    /// Whether the server may have acted on any of those [`tries`](Self::tries). It is true after a
    /// success too.
    pub fn may_have_acted(&self) -> bool {
        self.may_have_acted
    }

    /// When it was enqueued.
    pub fn created_at(&self) -> SystemTime {
        self.created_at
    }

    /// When its status last changed.
    pub fn updated_at(&self) -> SystemTime {
        self.updated_at
    }

    /// When it is next due. `None` unless it is waiting, and while an
    /// [`ordered`](crate::outbox::Message::ordered) message waits for its turn. A rest or a pause
    /// can hold it back for longer.
    pub fn next_try_at(&self) -> Option<SystemTime> {
        self.next_try_at
    }

    /// When it [expires](crate::outbox::Message::expire_after), if it does.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.expires_at
    }

    /// A label for what went wrong, if the last try brought no response.
    ///
    /// It is the name of an [`ErrorKind`](crate::ErrorKind), or one of the worker's own, such as
    /// `lease_lost`, `try_timeout`, `unsafe_to_resend`, `spaced` or `panic`. It is for people and
    /// dashboards: code should decide by [`failure`](Self::failure).
    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_deref()
    }

    /// The status of the last response.
    pub fn response_status(&self) -> Option<StatusCode> {
        self.response_status
    }

    /// The last response's body, up to [`response_limit`](crate::outbox::Worker::response_limit).
    pub fn response_body(&self) -> Option<&[u8]> {
        self.response_body.as_deref()
    }

    /// Whether that body is incomplete: too long, too slow or cut off.
    pub fn response_truncated(&self) -> bool {
        self.response_truncated
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("id", &self.id)
            .field("status", &self.status)
            .field("failure", &self.failure)
            .field("queue", &self.queue())
            .field("entity", &self.entity)
            .field("service", &self.service)
            .field("operation", &self.operation)
            .field("tries", &self.tries)
            .field("may_have_acted", &self.may_have_acted)
            .field("last_error", &self.last_error)
            .field("response_status", &self.response_status)
            .finish_non_exhaustive()
    }
}
