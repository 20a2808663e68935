//! Choosing messages.

use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use url::Url;

use super::status::{Failure, Status};
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::store::db::Statement;
use crate::util::origin;

/// Chooses the messages that meet all of its conditions. With none, it chooses every message.
///
/// ```
/// use reqwest_resilience::outbox::{Error, Failure, Filter, Outbox};
///
/// async fn after_the_outage(outbox: &Outbox) -> Result<(), Error> {
///     let crm = Filter::new().origin("https://crm.example.com");
///     let requeued = outbox.requeue_all(&crm.clone().failure(Failure::TriesExhausted)).await?;
///     let in_doubt = outbox.count(&crm.failure(Failure::OutcomeUnknown)).await?;
///     println!("{requeued} go again, and {in_doubt} need a person");
///     Ok(())
/// }
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # #[cfg(feature = "outbox-sqlite")] {
/// # let folder = tempfile::tempdir()?;
/// # std::env::set_current_dir(&folder)?;
/// # after_the_outage(&Outbox::connect("sqlite://outbox.db").await?).await?;
/// # }
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// A method that is given a filter fails as [`Config`](ErrorKind::Config) if the filter's origin
/// has a path, or is not a URL.
#[derive(Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(in crate::outbox) queue: Option<String>,
    origin: Option<String>,
    pub(in crate::outbox) partition: Option<String>,
    service: Option<String>,
    entity: Option<String>,
    pub(in crate::outbox) status: Option<Status>,
    failure: Option<Failure>,
    pub(in crate::outbox) may_have_acted: Option<bool>,
    enqueued_after: Option<SystemTime>,
    enqueued_before: Option<SystemTime>,
    unchanged_for: Option<Duration>,
}

impl Filter {
    /// A filter with no condition.
    pub fn new() -> Self {
        Self::default()
    }

    /// Messages in this [queue](crate::outbox::Message::queue). Those that name none are in
    /// `default`.
    pub fn queue(mut self, name: impl Into<String>) -> Self {
        self.queue = Some(name.into());
        self
    }

    /// Messages to this origin, such as `https://crm.example.com`.
    pub fn origin(mut self, origin: impl Into<String>) -> Self {
        self.origin = Some(origin.into());
        self
    }

    /// Messages with this [partition](crate::outbox::Message::partition).
    pub fn partition(mut self, name: impl Into<String>) -> Self {
        self.partition = Some(name.into());
        self
    }

    /// Messages with this [service](crate::outbox::Message::service).
    pub fn service(mut self, name: impl Into<String>) -> Self {
        self.service = Some(name.into());
        self
    }

    /// Messages about this [entity](crate::outbox::Message::entity).
    pub fn entity(mut self, id: impl Into<String>) -> Self {
        self.entity = Some(id.into());
        self
    }

    /// Messages with this status.
    pub fn status(mut self, status: Status) -> Self {
        self.status = Some(status);
        self
    }

    /// Messages that failed for this reason.
    pub fn failure(mut self, failure: Failure) -> Self {
        self.failure = Some(failure);
        self
    }

    /// Messages that the server [may have acted on](crate::outbox::Record::may_have_acted), or
    /// those that it has not.
    pub fn may_have_acted(mut self, may_have_acted: bool) -> Self {
        self.may_have_acted = Some(may_have_acted);
        self
    }

    /// Messages that were enqueued at this time or later.
    pub fn enqueued_after(mut self, time: SystemTime) -> Self {
        self.enqueued_after = Some(time);
        self
    }

    /// Messages that were enqueued before this time.
    pub fn enqueued_before(mut self, time: SystemTime) -> Self {
        self.enqueued_before = Some(time);
        self
    }

    /// Messages that have not been tried, or changed their status, for at least this long.
    pub fn unchanged_for(mut self, age: Duration) -> Self {
        self.unchanged_for = Some(age);
        self
    }

    /// Adds the conditions to the statement's `{conditions}`.
    pub(in crate::outbox) fn apply(&self, statement: Statement) -> Result<Statement, Error> {
        // No stored label contains a NUL, and PostgreSQL rejects one even in a query.
        let text =
            |text: &Option<String>| text.clone().map(|it| (!it.contains('\0')).then_some(it));
        let status = self.status.or(self.failure.map(|_| Status::Failed));
        Ok(statement
            .and("{queue} =", text(&self.queue))
            .and("lane =", self.stored_origin()?)
            .and("partition_name =", text(&self.partition))
            .and("service =", text(&self.service))
            .and("entity =", text(&self.entity))
            .and("status =", status.map(Status::as_str))
            .and("failure =", self.failure.map(Failure::as_str))
            .and("may_have_acted =", self.may_have_acted)
            .and("created_at >=", self.enqueued_after)
            .and("created_at <", self.enqueued_before)
            .and("updated_at <= {now} -", self.unchanged_for))
    }

    /// The origin as an enqueue writes it: in lower case, and without a default port.
    pub(in crate::outbox) fn stored_origin(&self) -> Result<Option<Bytes>, Error> {
        let Some(text) = &self.origin else { return Ok(None) };
        let is_origin = |url: &Url| origin::is_http(url) && origin::is_bare(url);
        match Url::parse(text).ok().filter(is_origin) {
            Some(url) => Ok(Some(origin::of(&url).into_owned().into())),
            None => Err(Error::new(
                ErrorKind::Config,
                "an origin is a scheme, a host and a port with no path, as in \
                 `https://api.example.com`",
            )),
        }
    }

    /// Whether it has no condition but on the queue, the origin and the partition.
    pub(in crate::outbox) fn names_only_a_place(&self) -> bool {
        Self { queue: None, origin: None, partition: None, ..self.clone() } == Self::new()
    }
}

/// Omits the partition, which may be secret, and the origin, which is unchecked text.
impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter")
            .field("queue", &self.queue)
            .field("service", &self.service)
            .field("entity", &self.entity)
            .field("status", &self.status)
            .field("failure", &self.failure)
            .finish_non_exhaustive()
    }
}
