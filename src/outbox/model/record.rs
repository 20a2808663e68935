//! What the outbox knows about a message.

#[cfg(feature = "testing")]
mod fake;

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;
use std::time::SystemTime;

use bytes::Bytes;
use http::StatusCode;

use super::destination::DEFAULT_QUEUE;
use super::status::{Failure, Status};
use super::try_log::{Try, TryLog};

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

/// The names that the user has given to a message.
#[derive(Clone, Default)]
pub(crate) struct Labels {
    pub(crate) entity: Option<String>,
    pub(crate) service: Option<String>,
    pub(crate) operation: Option<String>,
    pub(crate) partition: Option<String>,
}

/// The state of a message when it was looked up. Times are by the database's clock.
///
/// ```
/// use reqwest_resilience::outbox::{Error, MessageId, Outbox, Status};
///
/// async fn is_delivered(outbox: &Outbox, id: MessageId) -> Result<bool, Error> {
///     Ok(outbox.get(id).await?.is_some_and(|record| record.status() == Status::Success))
/// }
/// # #[cfg(feature = "outbox-sqlite")]
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let folder = tempfile::tempdir().unwrap();
/// # std::env::set_current_dir(&folder).unwrap();
/// # let outbox = Outbox::connect("sqlite://outbox.db").await.unwrap();
/// # assert!(!is_delivered(&outbox, 1.into()).await.unwrap());
/// # });
/// ```
#[derive(Clone)]
pub struct Record {
    pub(crate) id: MessageId,
    pub(crate) status: Status,
    pub(crate) failure: Option<Failure>,
    pub(crate) queue: Option<String>,
    pub(crate) origin: String,
    pub(crate) log: TryLog,
    pub(crate) expires_at: Option<SystemTime>,
    pub(crate) labels: Labels,
    pub(crate) key: Option<String>,
    pub(crate) tries: u32,
    pub(crate) may_have_acted: bool,
    pub(crate) created_at: SystemTime,
    pub(crate) updated_at: SystemTime,
    pub(crate) next_try_at: Option<SystemTime>,
    pub(crate) last_error: Option<String>,
    pub(crate) response_status: Option<StatusCode>,
    pub(crate) response_body: Option<Bytes>,
    pub(crate) response_truncated: bool,
}

impl Record {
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
        self.labels.entity.as_deref()
    }

    /// The label given to [`Message::service`](crate::outbox::Message::service).
    pub fn service(&self) -> Option<&str> {
        self.labels.service.as_deref()
    }

    /// The label given to [`Message::operation`](crate::outbox::Message::operation).
    pub fn operation(&self) -> Option<&str> {
        self.labels.operation.as_deref()
    }

    /// The name given to [`Message::partition`](crate::outbox::Message::partition).
    pub fn partition(&self) -> Option<&str> {
        self.labels.partition.as_deref()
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

    /// When it was last tried, or its status last changed.
    pub fn updated_at(&self) -> SystemTime {
        self.updated_at
    }

    /// When it is next due. It is `None` if the message is not waiting, or is
    /// [`ordered`](crate::outbox::Message::ordered) and waits for its turn. A rest or a pause can
    /// hold it back for longer.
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
    /// `lease_lost`, `try_timeout` or `unsigned_webhook`. It is for people and dashboards: code
    /// should decide by [`failure`](Self::failure).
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
            .field("entity", &self.labels.entity)
            .field("service", &self.labels.service)
            .field("operation", &self.labels.operation)
            .field("tries", &self.tries)
            .field("may_have_acted", &self.may_have_acted)
            .field("last_error", &self.last_error)
            .field("response_status", &self.response_status)
            .finish_non_exhaustive()
    }
}
