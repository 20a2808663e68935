//! What is stuck in an outbox, and why.

use std::fmt;
use std::time::{Duration, SystemTime};

use http::StatusCode;

use super::health::Rest;
use super::status::{Failure, Status};

/// The state of a whole outbox, from [`Outbox::overview`](crate::outbox::Outbox::overview).
///
/// ```
/// use reqwest_resilience::outbox::{Error, Filter, Outbox};
///
/// async fn print_outages(outbox: &Outbox) -> Result<(), Error> {
///     for destination in outbox.overview(&Filter::new()).await?.resting() {
///         println!("{} messages wait for {}", destination.waiting(), destination.origin());
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Overview {
    pub(crate) tallies: Vec<Tally>,
    pub(crate) resting: Vec<RestingDestination>,
    pub(crate) pauses: Vec<Pause>,
}

impl Overview {
    /// The most resting destinations, and the most pauses, that an overview lists.
    pub const MAX_LISTED: usize = 1000;

    /// The numbers of messages, sorted by queue.
    pub fn tallies(&self) -> &[Tally] {
        &self.tallies
    }

    /// The destinations that rest. Those with the most waiting messages come first.
    pub fn resting(&self) -> &[RestingDestination] {
        &self.resting
    }

    /// The pauses. Those that hold back the most messages come first.
    pub fn pauses(&self) -> &[Pause] {
        &self.pauses
    }
}

/// The messages of one queue that have the same status and the same failure.
#[derive(Clone, Debug)]
pub struct Tally {
    pub(crate) queue: String,
    pub(crate) status: Status,
    pub(crate) failure: Option<Failure>,
    pub(crate) count: u64,
    pub(crate) ordered: u64,
    pub(crate) oldest: Option<Duration>,
}

impl Tally {
    /// The name of their queue.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// Their status.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Why they failed, if they did.
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// How many they are.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// How many of them hold a place in the [order](crate::outbox::Message::ordered) of an entity.
    /// A failed one blocks the messages behind it.
    pub fn ordered(&self) -> u64 {
        self.ordered
    }

    /// The age of the oldest. A delayed message counts only from the end of its delay.
    pub fn oldest(&self) -> Option<Duration> {
        self.oldest
    }
}

/// An origin and a partition that *rests*: it gets only one message at a time, as a probe.
///
/// A rest begins after a `Retry-After`, throttling, or transient failures of three messages in a
/// row, and all workers share it. The gap between probes doubles, up to 5 minutes, until one is
/// answered. The other messages lose no tries meanwhile.
#[derive(Clone)]
pub struct RestingDestination {
    pub(crate) origin: String,
    pub(crate) partition: Option<String>,
    pub(crate) waiting: u64,
    pub(crate) rest: Rest,
    pub(crate) since: Option<SystemTime>,
    pub(crate) last_error: Option<String>,
    pub(crate) response_status: Option<StatusCode>,
}

impl RestingDestination {
    /// Its origin, such as `https://crm.example.com`.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Its partition, if its messages name one.
    pub fn partition(&self) -> Option<&str> {
        self.partition.as_deref()
    }

    /// The number of messages that wait for it.
    pub fn waiting(&self) -> u64 {
        self.waiting
    }

    /// A label for why it rests: `failures`, `throttled` or `retry_after`.
    pub fn reason(&self) -> &str {
        self.rest.reason.as_str()
    }

    /// When the first of its failed requests was sent.
    pub fn since(&self) -> Option<SystemTime> {
        self.since
    }

    /// When the next probe may be sent.
    pub fn next_probe_at(&self) -> SystemTime {
        self.rest.until
    }

    /// The [`last_error`](crate::outbox::Record::last_error) of the message that failed last.
    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_deref()
    }

    /// The status of that message's last response.
    pub fn response_status(&self) -> Option<StatusCode> {
        self.response_status
    }
}

/// Omits the partition, which may be secret.
impl fmt::Debug for RestingDestination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RestingDestination")
            .field("origin", &self.origin)
            .field("waiting", &self.waiting)
            .finish_non_exhaustive()
    }
}

/// A [pause](crate::outbox::Outbox::pause) that is in force.
#[derive(Clone)]
pub struct Pause {
    pub(crate) queue: Option<String>,
    pub(crate) origin: Option<String>,
    pub(crate) partition: Option<String>,
    pub(crate) since: SystemTime,
    pub(crate) waiting: u64,
}

impl Pause {
    /// The queue that it covers, or `None` for all.
    pub fn queue(&self) -> Option<&str> {
        self.queue.as_deref()
    }

    /// The origin that it covers, or `None` for all.
    pub fn origin(&self) -> Option<&str> {
        self.origin.as_deref()
    }

    /// The partition that it covers, or `None` for all.
    pub fn partition(&self) -> Option<&str> {
        self.partition.as_deref()
    }

    /// When it began.
    pub fn since(&self) -> SystemTime {
        self.since
    }

    /// The number of messages that it holds back.
    pub fn waiting(&self) -> u64 {
        self.waiting
    }
}

/// Omits the partition, which may be secret.
impl fmt::Debug for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pause")
            .field("queue", &self.queue)
            .field("origin", &self.origin)
            .finish_non_exhaustive()
    }
}
