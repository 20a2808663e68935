//! Delivering messages.
//!
//! A *delivery* is one try of one claimed message. Its *mark* is the commit that says that its
//! request may have left, and its *report* is the write of its result. Each row of this table uses
//! only the rows below it.
//!
//! | Files | Job |
//! | --- | --- |
//! | `run`, `send_now`, `maintenance` | The loop, a single immediate try, and the background tasks |
//! | `dispatch`, `fairness`, `deliveries` | Claim messages, start their deliveries, and write their marks |
//! | `deliver`, `call`, `middleware`, `spacing` | Make one try through the user's client |
//! | `checkpoint` | Hold the request back until its mark is committed |
//! | `rules`, `webhook`, `outcome`, `departures`, `redaction` | Decide what follows a try. No I/O |

mod call;
mod checkpoint;
mod deliver;
mod deliveries;
mod departures;
mod dispatch;
mod events;
mod fairness;
mod maintenance;
#[cfg(feature = "metrics")]
mod metrics;
mod middleware;
mod outcome;
mod redaction;
mod rules;
mod run;
mod send_now;
mod spacing;
mod webhook;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};

use self::checkpoint::ClientFacts;
use self::rules::{HOUR, Rules};
pub use self::send_now::Sent;
use self::spacing::Spacings;
use super::error::Error;
use super::handle::Outbox;
use crate::outbox::model::{DEFAULT_QUEUE, QUEUE_RULE, Record, is_queue_name};
use crate::outbox::store::db::Session;
use crate::outbox::store::report::{self, Report, Written};
use crate::report::{ConfigError, require, require_above_zero};
use crate::retry::Backoff;
use crate::util::hook::Hook;

type OnFinish = Hook<dyn Fn(Record) -> BoxFuture<'static, ()> + Send + Sync>;

/// Delivers an outbox's messages through your client. [`Outbox::worker`] makes one.
///
/// [`run`](Self::run) delivers whatever is due, and [`send_now`](Self::send_now) one new message.
/// Any number of workers may share a database.
///
/// ```
/// use std::time::Duration;
/// use reqwest_middleware::ClientWithMiddleware;
/// use reqwest_resilience::outbox::{Error, Outbox};
///
/// async fn deliver(outbox: Outbox, client: ClientWithMiddleware, shutdown: impl Future) -> Result<(), Error> {
///     outbox
///         .worker(client)
///         .lease(Duration::from_secs(30))
///         .on_finish(|record| async move { println!("{} is {}", record.id(), record.status()) })
///         .run(shutdown)
///         .await
/// }
/// # #[cfg(feature = "outbox-sqlite")]
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let folder = tempfile::tempdir().unwrap();
/// # std::env::set_current_dir(&folder).unwrap();
/// # let outbox = Outbox::connect("sqlite://outbox.db").await.unwrap();
/// # let client = reqwest_resilience::testing::FakeServer::script([200]).client(Default::default());
/// # deliver(outbox, client, async {}).await.unwrap();
/// # });
/// ```
///
/// # Errors
///
/// `run` and `send_now` fail at once on a setting that is out of its range. A delivery that fails
/// is no error: the message is tried again, or its [`Record`] gets a
/// [`Failure`](crate::outbox::Failure).
#[derive(Clone)]
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    outbox: Outbox,
    client: ClientWithMiddleware,
    client_facts: Arc<ClientFacts>,
    spacings: Arc<Spacings>,
    queues: Arc<[Arc<str>]>,
    retention: Option<Duration>,
    rules: Arc<Rules>,
    concurrency: usize,
    /// Room beyond `concurrency` for origins that hang, as [`fairness`] explains.
    spare_slots: usize,
    lease_length: Duration,
    poll_interval: Duration,
    try_timeout: Duration,
    is_try_timeout_set: bool,
    response_limit: usize,
    on_finish: Option<OnFinish>,
}

impl Outbox {
    /// A worker that delivers through `client`, which may be of any kind. If it has a
    /// [`Resilience`](crate::Resilience), its timeouts, tokens, limits and breaker apply, but not
    /// its retries or hedges. Deliveries in the background yield to the client's other calls. The
    /// `CallOptions` of the client's `with_init` apply where a message sets nothing else.
    pub fn worker(&self, client: ClientWithMiddleware) -> Worker {
        Worker {
            outbox: self.clone(),
            client: ClientBuilder::from_client(client).with(middleware::depart).build(),
            client_facts: Arc::default(),
            spacings: Arc::default(),
            queues: [DEFAULT_QUEUE.into()].into(),
            retention: None,
            rules: Arc::default(),
            concurrency: 32,
            // 32 + 480 is 512, which is half of the usual limit of 1,024 file descriptors.
            spare_slots: 480,
            lease_length: Duration::from_secs(60),
            poll_interval: Duration::from_millis(500),
            try_timeout: Duration::from_secs(5 * 60),
            is_try_timeout_set: false,
            response_limit: 64 * 1024,
            on_finish: None,
        }
    }
}

impl Worker {
    /// The [queues](crate::outbox::Message::queue) that it serves, from 1 to 100 of them. The
    /// default is only `default`, the queue of messages that name none.
    pub fn queues(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names = BTreeSet::from_iter(names.into_iter().map(Into::into));
        self.queues = names.into_iter().map(Arc::from).collect();
        self
    }

    /// Deletes the finished messages of its queues once they have been finished for `age`. The
    /// default is to keep them all.
    ///
    /// It spares a failed message until it is [settled](Outbox::settle). Deleting a message frees
    /// its dedupe key.
    pub fn retention(mut self, age: Duration) -> Self {
        self.retention = Some(age);
        self
    }

    /// The most deliveries that [`run`](Self::run) has in flight, from 1 to 10,000. The default
    /// is 32, and one more for each further origin that keeps the worker waiting, up to 512 in all.
    ///
    /// Destinations take turns. One may use three quarters of the deliveries, and so may all slow
    /// ones together. So APIs that hang leave room for those that answer. A number that you set is
    /// a hard limit, but [`send_now`](Self::send_now) does not count against it.
    pub fn concurrency(mut self, deliveries: usize) -> Self {
        (self.concurrency, self.spare_slots) = (deliveries, 0);
        self
    }

    /// How long a message stays claimed by a worker that has stopped responding, from 100 ms to a
    /// day. The default is 60 s.
    ///
    /// A live worker renews it each time that a third of it has passed, so a delivery may take
    /// longer. A result that comes after the lease has expired is still recorded, unless the message
    /// was sent again or settled.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease_length = lease;
        self
    }

    /// The most tries of one message, the first included. The default is 30, which take 10 to 19
    /// hours with the default backoff. With a [`Backoff::schedule`], the default is one more than
    /// the number of its waits. So a webhook gets 10.
    pub fn max_tries(mut self, tries: u32) -> Self {
        Arc::make_mut(&mut self.rules).max_tries = Some(tries);
        self
    }

    /// The waits between tries. The default is exponential, from 1 s up to an hour. A longer
    /// `Retry-After` is obeyed, with up to a tenth more as jitter (6 minutes at most). The first
    /// wait is also the first gap between the probes of a [resting](super::RestingDestination)
    /// destination.
    ///
    /// For a webhook, the default is the schedule of Standard Webhooks, from 5 s up to a day.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        Arc::make_mut(&mut self.rules).backoff = Some(backoff);
        self
    }

    /// How often to look for messages that have come due, from 1 ms to an hour. The default is
    /// 500 ms. [`Outbox::enqueue`] wakes a worker without it, in another process too.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.poll_interval = interval;
        self
    }

    /// The longest that a try, or a call of the hook, may take. The default is 5 minutes, or
    /// for a try twice its deadline if that is longer.
    ///
    /// It is a safety limit: the client's own deadline normally ends a try long before. But on a
    /// client without a `Resilience`, the worker adds no other timeout. It must be above zero.
    pub fn try_timeout(mut self, timeout: Duration) -> Self {
        (self.try_timeout, self.is_try_timeout_set) = (timeout, true);
        self
    }

    /// How many bytes of a response's body to store, up to 16 MiB. The default is 64 KiB.
    ///
    /// The worker waits up to 5 s for them. It overwrites the credentials that the try sent, but
    /// cannot see reqwest's `default_headers`. Set 0 for an API whose responses hold other secrets.
    pub fn response_limit(mut self, bytes: usize) -> Self {
        self.response_limit = bytes;
        self
    }

    /// Calls `hook` for each message that this worker brings to `success` or `failed`, once that is
    /// committed.
    ///
    /// A crash between the commit and the call skips the call, so only the table is a complete
    /// record. A running hook counts against [`concurrency`](Self::concurrency). A panic in the
    /// hook does not affect the worker.
    pub fn on_finish<F>(mut self, hook: impl Fn(Record) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.on_finish = Some(Hook(Arc::new(move |record| hook(record).boxed())));
        self
    }

    fn validate(&self) -> Result<(), ConfigError> {
        let Self { concurrency, lease_length, poll_interval, try_timeout, response_limit, .. } =
            self;
        let ms = Duration::from_millis;
        let holds = (1..=10_000).contains(concurrency);
        require(holds, "concurrency", concurrency, "must be from 1 to 10000")?;
        let holds = (ms(100)..=24 * HOUR).contains(lease_length);
        require(holds, "lease", lease_length, "must be from 100 ms to a day")?;
        let holds = (ms(1)..=HOUR).contains(poll_interval);
        require(holds, "poll_interval", poll_interval, "must be from 1 ms to an hour")?;
        require_above_zero("try_timeout", *try_timeout)?;
        let holds = *response_limit <= 16 * 1024 * 1024;
        require(holds, "response_limit", response_limit, "must be at most 16 MiB")?;
        let count = self.queues.len();
        require((1..=100).contains(&count), "queues", count, "must be from 1 to 100 names")?;
        for name in &*self.queues {
            require(is_queue_name(name), "queues", name, QUEUE_RULE)?;
        }
        self.rules.validate()
    }

    /// The pause after a write that failed: short enough for many tries within one lease.
    fn database_pause(&self) -> Duration {
        (self.lease_length / 20).min(Duration::from_millis(500))
    }

    async fn write_reports(
        &self,
        tx: &mut dyn Session,
        reports: &[Report],
    ) -> Result<Written, Error> {
        report::write(tx, reports, self.rules.first_wait(), self.on_finish.is_some()).await
    }

    async fn call_hook(self: Arc<Self>, record: Record) {
        let Some(Hook(hook)) = &self.on_finish else { return };
        let id = i64::from(record.id());
        if tokio::time::timeout(self.try_timeout, hook(record)).await.is_err() {
            tracing::warn!(outbox.id = id, "the outbox's `on_finish` hook timed out");
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("queues", &self.queues)
            .field("retention", &self.retention)
            .field("rules", &self.rules)
            .field("concurrency", &self.concurrency)
            .field("lease", &self.lease_length)
            .field("poll_interval", &self.poll_interval)
            .field("try_timeout", &self.try_timeout)
            .field("response_limit", &self.response_limit)
            .finish_non_exhaustive()
    }
}
