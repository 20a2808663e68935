//! The table of settings. A new setting needs one row here, and no other declaration.
//!
//! ```text
//! /// The setter's documentation.
//! name(argument: Given): Stored = default, check rule,
//! /// The documentation of a setter that turns it off.
//! off no_name;
//! ```
//!
//! A row gives a field of [`Layer`] and of [`Settings`], a setter and a key in a file. Its group
//! says which levels have the setter and the key. `check` and `off` are optional. So are `as`,
//! which converts the argument, and `then`, which names a method to run on the layer afterwards.

// The setters are expanded in other modules, which take these names from here.
pub(crate) use std::sync::Arc;
pub(crate) use std::time::Duration;

pub(crate) use http::HeaderName;

use super::times::{DEADLINE, Given};
pub(crate) use crate::breaker::CircuitBreaker;
use crate::breaker::OnChange;
pub(crate) use crate::budget::RetryBudget;
pub(crate) use crate::idempotency::Repeat;
use crate::idempotency::key::IDEMPOTENCY_KEY;
use crate::limit::ThrottledWhen;
pub(crate) use crate::limit::{Concurrency, CostLimit, RateLimit};
use crate::report::{ConfigError, Validate, require, require_above_zero};
pub(crate) use crate::report::{FailedAttempt, OnRetry};
use crate::retry::MAX_RETRY_AFTER;
pub(crate) use crate::retry::{Backoff, Classifier, Hedge, Outcome, Verdict};
use crate::transport::{CONNECT_TIMEOUT, READ_TIMEOUT};
pub(crate) use crate::util::hook::Hook;

super::expand::settings! {
    // A call, a route, an API and the client.
    call_settings {
        /// The limit on DNS, TCP and TLS together, for each attempt. The default is 3 s, and
        /// doubles with each retry up to 60 s. One that you set stays the same.
        ///
        /// If the request's body is in memory, this limit needs a client from
        /// [`client_builder`](crate::Resilience::client_builder). On another client, the read
        /// timeout covers that connect.
        connect_timeout(timeout: Duration): Duration = CONNECT_TIMEOUT, check above_zero;

        /// The limit on the wait for the response's head. The default is 10 s.
        ///
        /// It never cuts an upload that keeps moving. It starts again whenever a streamed body
        /// moves, and does not run while that stream waits for its own source. A body in memory
        /// shows no progress, so it gets one more read timeout for each 512 KiB.
        read_timeout(timeout: Duration): Option<Duration> = Some(READ_TIMEOUT), check above_zero,
        /// Removes the read timeout, and with it the default idle timeout. The deadline still holds.
        off no_read_timeout;

        /// The limit on each silence in the response's body. The default is the read timeout.
        ///
        /// If you set neither, a body without a length gets 5 minutes if its media type is that of
        /// a stream, such as `text/event-stream`, NDJSON or gRPC.
        idle_timeout(timeout: Duration): Option<Duration> = Some(READ_TIMEOUT), check above_zero,
        /// Lets a response's body be silent for any time.
        off no_idle_timeout;

        /// The limit on everything until `send()` returns: queueing, token refresh, uploads,
        /// attempts and waits.
        ///
        /// A deadline that you set is exact. The default is 30 s, or the sum of the timeouts and
        /// waits of all attempts if your other settings make that longer. So a read timeout of
        /// 120 s gives about 6 minutes. The default also lets an upload go on while it moves.
        ///
        /// reqwest's own `RequestBuilder::timeout` takes its place for that call, body included,
        /// and removes a read timeout that was left at its default.
        deadline(deadline: Duration): Option<Duration> = Some(DEADLINE),
        /// Removes the deadline. The timeouts and a scope's deadline still hold. A wait for a
        /// token, a body or a signature ends after 5 minutes. So does a wait in a queue, unless
        /// twice `max_queue_wait`, or else twice `max_retry_after`, is longer.
        off no_deadline;

        /// A limit on a call and the reading of its body together. There is none by default, so
        /// that a long download or an event stream can go on.
        total_timeout(timeout: Duration): Option<Duration> = None,
        /// Removes a total timeout that is set elsewhere.
        off no_total_timeout;

        /// The most attempts in a call, the first included. The default is 3, or what a
        /// [schedule](Backoff::schedule) implies.
        ///
        /// Hedges, the resend after a 401, and two resends of a refused HTTP/2 stream do not count.
        max_attempts(attempts: u32): u32 = 3, check at_least_one;

        /// The waits between attempts. The default is exponential, from 200 ms up to 10 s.
        backoff(backoff: Backoff): Backoff = Backoff::default(), check valid;

        /// Which requests may be sent more than once. The default is
        /// [`Repeat::IfIdempotent`]. A [`Scope`](crate::Scope) can lower it.
        repeat(repeat: Repeat): Repeat = Repeat::IfIdempotent;

        /// Counts a 503 or a 408 as an unknown outcome even if it shows a refusal, as with
        /// `Retry-After`. Off by default. Your classifier and `throttled_when` can still call it a
        /// rejection.
        ///
        /// On a client that is not from [`client_builder`](crate::Resilience::client_builder), it
        /// also keeps reqwest from resending a write without a key after a refused HTTP/2 stream.
        /// A later middleware then cannot read or clone that write's body.
        strict_rejections(strict: bool): bool = false;

        /// States that every request covered here goes to an API that honours
        /// `Idempotency-Key`. Off by default.
        ///
        /// Each POST or PATCH without a key then gets a new UUID v4, without quotes and the same on
        /// every attempt, and is retried. So turn it on only for an API that documents the header.
        ///
        /// An outbox message gets its key before its first try, and keeps it for all of them.
        idempotency_keys(honoured: bool): bool = false;

        /// The units that each attempt reserves of the [`CostLimit`]. The default is 0.
        ///
        /// It can be an estimate, which you [settle](crate::Cost::settle) afterwards.
        cost(units: u64): u64 = 0;

        /// Makes calls yield to others in every queue, as bulk work should. Off by default.
        ///
        /// While both kinds wait for a limit, background calls get one permit in ten.
        background(is_background: bool): bool = false;

        /// The longest that an attempt may queue for its limits on rate, concurrency and cost. By
        /// default it may queue for as long as its deadline leaves it time to finish.
        ///
        /// Under overload, every call waits about this long. A shorter limit then serves as many
        /// calls, and serves them sooner. With zero, a call that would have to queue is refused.
        max_queue_wait(wait: Duration): Option<Duration> = None,
        /// Removes a limit on queueing that is set elsewhere.
        off no_max_queue_wait;

        /// Races a second request against a slow read. Off by default.
        hedge(hedge: Hedge): Option<Hedge> = None, check valid,
        /// Turns off hedging that is set elsewhere.
        off no_hedge;
    }

    // A route, an API and the client.
    route_settings {
        /// How many of a call's retries may follow a 500. The default is 1, since a 500 may be a
        /// bug that fails every time. An unknown 5xx, or an answer that is not HTTP, counts as a
        /// 500.
        max_retries_on_500(retries: u32): u32 = 1;

        /// The longest that a server can make you wait. The default is 60 s.
        ///
        /// A response that asks for longer is returned at once, and its history has the wait. The
        /// rate limiter's pauses have the same limit.
        max_retry_after(wait: Duration): Duration = MAX_RETRY_AFTER;

        /// The header in which the API reads idempotency keys. The default is `Idempotency-Key`.
        ///
        /// It does not turn on [`idempotency_keys`](Self::idempotency_keys).
        idempotency_header(header: HeaderName): HeaderName = IDEMPOTENCY_KEY;

        /// Shows the classifier up to this many bytes of each body. The default is 0.
        ///
        /// The caller still gets the whole body. The call waits up to the read timeout for the first
        /// event of an event stream, or the first line of a stream of JSON lines. For any other body
        /// of unknown length it waits 500 ms. [`Verdict::ReadMore`] makes it wait for more.
        classifier_peek(bytes: usize): usize = 0;

        /// Paces the requests of each partition. Off by default. A route's limit applies in
        /// addition to its API's.
        rate_limit(limit: RateLimit): Option<RateLimit> = None, check valid, then keep_hooks,
        /// Removes a rate limit that is set elsewhere. On a route, the API's limit still applies.
        off no_rate_limit;

        /// Limits the calls in flight, for each partition. Off by default. A route's limit applies
        /// in addition to its API's.
        concurrency(limit: Concurrency): Option<Concurrency> = None, check valid,
        /// Removes a concurrency limit that is set elsewhere. On a route, the API's still applies.
        off no_concurrency;

        /// Limits what the calls of each partition [`cost`](Self::cost). Off by default. A route's
        /// limit applies in addition to its API's.
        cost_limit(limit: CostLimit): Option<CostLimit> = None, check valid,
        /// Removes a cost limit that is set elsewhere. On a route, the API's still applies.
        off no_cost_limit;

        /// Holds the circuit open, with or without a breaker, so that nothing is sent. Off by
        /// default.
        ///
        /// Calls are refused as [`CircuitOpen`](crate::ErrorKind::CircuitOpen), and told to wait
        /// 5 s. When a [`reload`](crate::Resilience::reload) turns it on, calls that wait in a
        /// queue or for a retry are refused too. Attempts in flight are not cut off. A more
        /// specific level can set it to `false`, as for a health check.
        kill_switch(is_on: bool): bool = false;

        /// The largest streamed or multipart request body that is kept for a retry. The default is
        /// 1 MiB. A larger one needs a [body factory](crate::RequestBuilderExt::body_factory).
        replay_limit(bytes: usize): usize = 1024 * 1024;

        /// The largest response body that is read before `send()` returns, so that a break in it
        /// can be retried. The default is 256 KiB, and 0 turns it off.
        ///
        /// It applies to reads and keyed writes. A body of unknown length is awaited for 500 ms.
        read_ahead_limit(bytes: usize): usize = 256 * 1024;

        /// Leaves the whole URL in an error from `send()`. By default it is cut to its origin,
        /// since a path or a query may hold a secret.
        full_urls_in_errors(full: bool): bool = false;

        /// Stops an HTTP cache in the same middleware stack from giving one partition's response to
        /// another. On by default.
        ///
        /// If a GET or a HEAD carries a token or a signature of this middleware, its response gets
        /// `Cache-Control: no-store`. In a named partition, any credential causes that, and the
        /// request gets the header too. Turn this off if there is only one partition, or if the
        /// cache's key includes the partition.
        cache_isolation(is_on: bool): bool = true;
    }

    // The same levels, but a file has no key for these.
    code_settings {
        /// Decides whether an outcome is transient. `None` leaves it to the usual rules: the header
        /// `x-should-retry`, `stripe-should-retry` or `transient-error`, and then the status or the
        /// error.
        ///
        /// It can also say that the server did not act, or that the token needs a refresh. It
        /// cannot allow a resend that [`repeat`](Self::repeat) forbids.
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
        classifier(
            classifier: impl Fn(&Outcome<'_>) -> Option<Verdict> + Send + Sync + 'static
                as Hook::<Classifier>(Arc::new(classifier))
        ): Option<Hook<Classifier>> = None;
    }

    // The levels of `call_settings`, but a file has no key for these.
    hook_settings {
        /// Calls `hook` with each failed attempt that is to be retried, before the wait. That
        /// includes the retries of an [`Operation`](crate::Operation) and the resumes of a
        /// [`Download`](crate::Download). It runs inside the call, so keep it short. Only the hook
        /// of the most specific level runs.
        ///
        /// ```
        /// let builder = reqwest_resilience::Resilience::builder().on_retry(|failed| {
        ///     eprintln!("{}: {}; trying again", failed.url().path(), failed.cause());
        /// });
        /// ```
        on_retry(
            hook: impl Fn(&FailedAttempt<'_>) + Send + Sync + 'static as Hook::<OnRetry>(Arc::new(hook))
        ): Option<Hook<OnRetry>> = None;
    }

    // A route and an API.
    path_settings {
        /// States that these requests change nothing, whatever their method, as with
        /// [`CallOptions::read_only`](crate::CallOptions::read_only). Off by default.
        read_only(read_only: bool): bool = false;
    }

    // An API and the client. An API's routes share these.
    api_settings {
        /// Stops retries while they keep failing. The default is
        /// [`RetryBudget::default`].
        retry_budget(budget: RetryBudget): RetryBudget = RetryBudget::default(), check valid;

        /// Refuses calls to a server that keeps failing. Off by default.
        circuit_breaker(breaker: CircuitBreaker): Option<CircuitBreaker> = None,
            check valid, then keep_hooks,
        /// Removes a circuit breaker that is set elsewhere.
        off no_circuit_breaker;

        /// The `service` label in logs and metrics. For an [`Api`](crate::Api) the default is its
        /// name.
        service(service: impl AsRef<str> as Arc::<str>::from(service.as_ref())): Option<Arc<str>> = None;
    }

    // The client alone.
    client_settings {
        /// How many partitions keep their state and their tokens. The default is 10,000.
        ///
        /// The client, each API and each `Auth` have this many. A new one evicts one that has been
        /// idle. One that is in use stays, and so do up to this many that are paused or have an
        /// open circuit. If evicted ones keep coming back, a warning is logged.
        max_partitions(partitions: usize): usize = 10_000, check at_least_one;
    }

    // These have no setter. Each hook is kept apart from the value that brought it, so that a level
    // can replace that value and keep the hook.
    [
        throttled_when: Hook<ThrottledWhen>,
        on_circuit_change: Hook<OnChange>,
        // A webhook client has a default of its own.
        default_read_timeout: Duration,
        // The longest `refresh_timeout` of any `Auth`.
        refresh_timeout: Duration
    ]
}

fn above_zero<T>(setting: &'static str, value: &T) -> Result<(), ConfigError>
where
    T: Copy + Into<Option<Duration>>,
{
    require_above_zero(setting, (*value).into())
}

fn at_least_one<T: From<u8> + Ord>(setting: &'static str, value: &T) -> Result<(), ConfigError> {
    require(*value >= T::from(1), setting, 0, "must be at least 1")
}

/// For a value with parts of its own, whose errors name the part.
fn valid(_: &'static str, value: &impl Validate) -> Result<(), ConfigError> {
    value.validate()
}
