//! Choosing messages.

use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::status::{Failure, Status};
use crate::outbox::error::Error;
use crate::util::origin::Origin;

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
/// # #[cfg(feature = "outbox-sqlite")]
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let folder = tempfile::tempdir().unwrap();
/// # std::env::set_current_dir(&folder).unwrap();
/// # after_the_outage(&Outbox::connect("sqlite://outbox.db").await.unwrap()).await.unwrap();
/// # });
/// ```
///
/// # Errors
///
/// A method that is given a filter fails as [`Config`](crate::outbox::ErrorKind::Config) if the
/// filter's origin has a path, or is not a URL.
#[derive(Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(crate) queue: Option<String>,
    origin: Option<String>,
    pub(crate) partition: Option<String>,
    pub(crate) service: Option<String>,
    pub(crate) entity: Option<String>,
    pub(crate) status: Option<Status>,
    pub(crate) failure: Option<Failure>,
    pub(crate) may_have_acted: Option<bool>,
    pub(crate) enqueued_after: Option<SystemTime>,
    pub(crate) enqueued_before: Option<SystemTime>,
    pub(crate) unchanged_for: Option<Duration>,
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

    /// The origin as an enqueue writes it: in lower case, and without a default port.
    pub(crate) fn stored_origin(&self) -> Result<Option<Bytes>, Error> {
        match self.origin.as_deref().map(Origin::from) {
            Some(Origin::Invalid(_)) => Err(Error::config(
                "an origin is a scheme, a host and a port with no path, as in \
                 `https://api.example.com`",
            )),
            origin => Ok(origin.map(|origin| origin.as_str().to_owned().into())),
        }
    }

    /// Whether it has no condition but on the queue, the origin and the partition.
    pub(crate) fn names_only_a_place(&self) -> bool {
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
