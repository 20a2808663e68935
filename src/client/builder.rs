use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use crate::auth::Auth;
use crate::breaker::settings::CircuitBreaker;
use crate::client::Resilience;
use crate::config::settings::Settings;
use crate::limit::settings::RateLimit;
use crate::report::ConfigError;
use crate::retry::backoff::Backoff;
use crate::retry::budget::RetryBudget;
use crate::retry::classify::{Outcome, Verdict};
use crate::retry::hedge::Hedge;
use crate::retry::repeat::Repeat;
use crate::util::hook::Hook;
use crate::util::origin::Origin;

/// Configures a [`Resilience`]. [`CallOptions`](crate::CallOptions) overrides it for one call.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::{CircuitBreaker, RateLimit, Resilience};
///
/// let resilience = Resilience::builder()
///     .deadline(Duration::from_secs(10))
///     .idempotency_keys(true)
///     .circuit_breaker(CircuitBreaker::default())
///     .rate_limit(RateLimit::per_second(50))
///     .build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ResilienceBuilder(Settings);

/// # Time
impl ResilienceBuilder {
    /// The limit on DNS, TCP and TLS together, for each attempt. The default is 3 s.
    ///
    /// For a request with a body in memory it needs a client from [`Resilience::prepare`].
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.0.options.connect_timeout = Some(timeout);
        self
    }

    /// The limit on the wait for the response's head, and on each silence in its body. The default
    /// is 10 s.
    ///
    /// A transfer that keeps moving is never cut by it: a streamed upload's progress resets it,
    /// and it is granted once more for every 512 KiB whose progress cannot be seen.
    pub fn read_timeout(mut self, timeout: Duration) -> Self {
        self.0.options.read_timeout = Some(timeout);
        self
    }

    /// The limit on everything until `send()` returns: queueing, token refresh, uploads, attempts
    /// and waits. The default is 30 s.
    ///
    /// reqwest's own `RequestBuilder::timeout` takes its place for that call, body included, and
    /// lifts a read timeout that was left at its default.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.0.options.deadline = Some(Some(deadline));
        self
    }

    /// Lifts the deadline. Every silence and every wait is still bounded.
    pub fn no_deadline(mut self) -> Self {
        self.0.options.deadline = Some(None);
        self
    }

    /// A limit on a call and the reading of its body together. There is none by default, so that a
    /// long download or an event stream can go on.
    pub fn total_timeout(mut self, timeout: Duration) -> Self {
        self.0.options.total_timeout = Some(timeout);
        self
    }
}

/// # Retries
impl ResilienceBuilder {
    /// The most attempts in a call, the first included. The default is 3.
    ///
    /// The resend after a 401 and hedges come on top.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.0.options.max_attempts = Some(attempts);
        self
    }

    /// How many of a call's retries may follow a 500. The default is 1, since a 500 may be a bug
    /// that fails every time.
    pub fn max_retries_on_500(mut self, retries: u32) -> Self {
        self.0.max_retries_on_500 = retries;
        self
    }

    /// The waits between attempts. The default is exponential, from 200 ms up to 10 s.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.0.options.backoff = Some(backoff);
        self
    }

    /// The longest that a server can make you wait. The default is 60 s.
    ///
    /// A response that asks for longer is returned at once. The rate limiter's pauses have the
    /// same limit.
    pub fn max_retry_after(mut self, wait: Duration) -> Self {
        self.0.max_retry_after = wait;
        self
    }

    /// Which requests may be sent more than once. The default is [`Repeat::IfIdempotent`].
    pub fn repeat(mut self, repeat: Repeat) -> Self {
        self.0.options.repeat = Some(repeat);
        self
    }

    /// States that every API that this client calls honours `Idempotency-Key`. Off by default.
    ///
    /// Each POST or PATCH without a key then gets a new UUID, the same on every attempt, and is
    /// retried. An API that ignores the header will apply such a write twice.
    pub fn idempotency_keys(mut self, honoured: bool) -> Self {
        self.0.idempotency_keys = honoured;
        self
    }

    /// States that the API at `origin` honours idempotency keys, in this header.
    ///
    /// ```
    /// use reqwest::header::HeaderName;
    ///
    /// let builder = reqwest_resilience::Resilience::builder()
    ///     .idempotency_keys_for("https://api-m.paypal.com", HeaderName::from_static("paypal-request-id"));
    /// ```
    pub fn idempotency_keys_for(mut self, origin: impl AsRef<str>, header: HeaderName) -> Self {
        self.0.key_headers.push((Origin::new(origin.as_ref()), header));
        self
    }

    /// Has the first word on whether an outcome is transient. `None` leaves it to the usual rules.
    ///
    /// It cannot make a resend safe: that is [`repeat`](Self::repeat).
    ///
    /// ```
    /// use reqwest_resilience::{Resilience, Verdict};
    ///
    /// let builder = Resilience::builder().classifier_peek(1024).classifier(|outcome| {
    ///     let body = String::from_utf8_lossy(outcome.body());
    ///     match outcome.status()?.as_u16() {
    ///         429 if body.contains("insufficient_quota") => Some(Verdict::Permanent),
    ///         200 if body.contains(r#""error":"try_again""#) => Some(Verdict::Transient),
    ///         _ => None,
    ///     }
    /// });
    /// ```
    pub fn classifier(
        mut self,
        classifier: impl Fn(&Outcome<'_>) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        self.0.classifier = Some(Hook(Arc::new(classifier)));
        self
    }

    /// Shows the classifier up to this many bytes of each body. The default is 0.
    ///
    /// The caller still gets the whole body. One of unknown length is waited for for 500 ms at
    /// most, and an event stream not at all.
    pub fn classifier_peek(mut self, bytes: usize) -> Self {
        self.0.classifier_peek = bytes;
        self
    }

    /// Adds tokens for one origin. Call it once for each.
    pub fn auth(mut self, auth: Auth) -> Self {
        self.0.auths.push(auth);
        self
    }
}

/// # Load
impl ResilienceBuilder {
    /// Stops retries while they keep failing. The default is [`RetryBudget::default`].
    pub fn retry_budget(mut self, budget: RetryBudget) -> Self {
        self.0.budget = budget;
        self
    }

    /// Refuses calls to a server that keeps failing. Off by default.
    pub fn circuit_breaker(mut self, breaker: CircuitBreaker) -> Self {
        self.0.breaker = Some(breaker);
        self
    }

    /// Paces the requests of each partition. Off by default.
    pub fn rate_limit(mut self, limit: RateLimit) -> Self {
        self.0.rate_limit = Some(limit);
        self
    }

    /// Paces the requests to one origin, in place of [`rate_limit`](Self::rate_limit).
    ///
    /// Like that, it is for each partition: calls that name one get the whole rate to themselves.
    pub fn rate_limit_for(mut self, origin: impl AsRef<str>, limit: RateLimit) -> Self {
        self.0.origin_rate_limits.push((Origin::new(origin.as_ref()), limit));
        self
    }

    /// Races a second request against a slow read. Off by default.
    pub fn hedge(mut self, hedge: Hedge) -> Self {
        self.0.options.hedge = Some(Some(hedge));
        self
    }

    /// Tells the service at `origin` each attempt's number and remaining time, in headers that
    /// `ScopeLayer::trust_peers` and Envoy use. Call it once for each service of your own.
    pub fn propagate_to(mut self, origin: impl AsRef<str>) -> Self {
        self.0.peers.push(Origin::new(origin.as_ref()));
        self
    }

    /// How many partitions keep their state and their tokens. The default is 10,000.
    ///
    /// The least recently used go first, but never one in use, with an open circuit or in a pause.
    pub fn max_partitions(mut self, partitions: usize) -> Self {
        self.0.max_partitions = partitions;
        self
    }
}

/// # Bodies and reports
impl ResilienceBuilder {
    /// The largest streamed or multipart request body that is kept for a retry. The default is
    /// 1 MiB. A larger one needs a [body factory](crate::RequestBuilderExt::body_factory).
    pub fn replay_limit(mut self, bytes: usize) -> Self {
        self.0.replay_limit = bytes;
        self
    }

    /// The largest response body, of a read or a keyed write, that is read before `send()` returns
    /// so that a break in it can be retried. The default is 256 KiB, and 0 turns it off.
    pub fn read_ahead_limit(mut self, bytes: usize) -> Self {
        self.0.read_ahead_limit = bytes;
        self
    }

    /// Names the API, in logs and metrics.
    pub fn service(mut self, service: impl AsRef<str>) -> Self {
        self.0.options.service = Some(service.as_ref().into());
        self
    }

    /// Leaves the whole URL in an error from `send()`. By default it is cut to its origin, since
    /// paths and queries hold secrets.
    pub fn full_urls_in_errors(mut self, full: bool) -> Self {
        self.0.full_urls_in_errors = full;
        self
    }

    /// Checks the settings and makes the middleware.
    ///
    /// # Errors
    ///
    /// If a setting cannot work. The error names it and its value.
    pub fn build(self) -> Result<Resilience, ConfigError> {
        self.0.validate()?;
        Ok(Resilience::new(self.0))
    }
}
