//! The methods that set settings, written once for all the types that have them.
//!
//! A type that uses these macros has a method `layer`, which gives its [`Layer`](super::Layer).

/// The settings that every level has.
macro_rules! route_setters {
    () => {
        /// The limit on DNS, TCP and TLS together, for each attempt. The default is 3 s.
        ///
        /// For a request with a body in memory it needs a client from
        /// [`client_builder`](crate::Resilience::client_builder). On another, the read timeout
        /// covers that connect.
        pub fn connect_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.layer().connect_timeout = Some(timeout);
            self
        }

        /// The limit on the wait for the response's head, and on each silence in its body. The
        /// default is 10 s.
        ///
        /// A transfer that keeps moving is never cut by it: a streamed upload's progress resets it,
        /// and it is granted once more for every 512 KiB whose progress cannot be seen.
        pub fn read_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.layer().read_timeout = Some(timeout);
            self
        }

        /// The limit on everything until `send()` returns: queueing, token refresh, uploads,
        /// attempts and waits. The default is 30 s.
        ///
        /// reqwest's own `RequestBuilder::timeout` takes its place for that call, body included,
        /// and removes a read timeout that was left at its default.
        pub fn deadline(mut self, deadline: std::time::Duration) -> Self {
            self.layer().deadline = Some(Some(deadline));
            self
        }

        /// Removes the deadline. Every silence and every wait is still bounded.
        pub fn no_deadline(mut self) -> Self {
            self.layer().deadline = Some(None);
            self
        }

        /// A limit on a call and the reading of its body together. There is none by default, so
        /// that a long download or an event stream can go on.
        pub fn total_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.layer().total_timeout = Some(Some(timeout));
            self
        }

        /// Removes a total timeout that is set elsewhere.
        pub fn no_total_timeout(mut self) -> Self {
            self.layer().total_timeout = Some(None);
            self
        }

        /// The most attempts in a call, the first included. The default is 3.
        ///
        /// Hedges and the resend after a 401 do not count.
        pub fn max_attempts(mut self, attempts: u32) -> Self {
            self.layer().max_attempts = Some(attempts);
            self
        }

        /// How many of a call's retries may follow a 500. The default is 1, since a 500 may be a
        /// bug that fails every time.
        pub fn max_retries_on_500(mut self, retries: u32) -> Self {
            self.layer().max_retries_on_500 = Some(retries);
            self
        }

        /// The waits between attempts. The default is exponential, from 200 ms up to 10 s.
        pub fn backoff(mut self, backoff: $crate::Backoff) -> Self {
            self.layer().backoff = Some(backoff);
            self
        }

        /// The longest that a server can make you wait. The default is 60 s.
        ///
        /// A response that asks for longer is returned at once. The rate limiter's pauses have the
        /// same limit.
        pub fn max_retry_after(mut self, wait: std::time::Duration) -> Self {
            self.layer().max_retry_after = Some(wait);
            self
        }

        /// Which requests may be sent more than once. The default is
        /// [`Repeat::IfIdempotent`](crate::Repeat::IfIdempotent).
        pub fn repeat(mut self, repeat: $crate::Repeat) -> Self {
            self.layer().repeat = Some(repeat);
            self
        }

        /// Counts a 503 or a 408 as an unknown outcome even if it shows a refusal, as with
        /// `Retry-After`. Off by default. Your classifier and `throttled_when` still count.
        ///
        /// On a client that is not from [`client_builder`](crate::Resilience::client_builder), it
        /// also keeps reqwest from resending a write without a key after a refused HTTP/2 stream.
        /// A later middleware then cannot read or clone that write's body.
        pub fn strict_rejections(mut self, strict: bool) -> Self {
            self.layer().strict_rejections = Some(strict);
            self
        }

        /// States that every request covered here goes to an API that honours
        /// `Idempotency-Key`. Off by default.
        ///
        /// Each POST or PATCH without a key then gets a new UUID, the same on every attempt, and is
        /// retried. So turn it on only for an [`Api`](crate::Api) that documents the header.
        ///
        /// An outbox message gets its key before its first try, and keeps it for all of them.
        pub fn idempotency_keys(mut self, honoured: bool) -> Self {
            self.layer().idempotency_keys = Some(honoured);
            self
        }

        /// The header in which the API reads idempotency keys. The default is `Idempotency-Key`.
        ///
        /// It does not turn on [`idempotency_keys`](Self::idempotency_keys).
        pub fn idempotency_header(mut self, header: http::HeaderName) -> Self {
            self.layer().idempotency_header = Some(header);
            self
        }

        /// Decides whether an outcome is transient. `None` leaves it to the usual rules.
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
        pub fn classifier(
            mut self,
            classifier: impl Fn(&$crate::Outcome<'_>) -> Option<$crate::Verdict> + Send + Sync + 'static,
        ) -> Self {
            self.layer().classifier =
                Some($crate::util::hook::Hook(std::sync::Arc::new(classifier)));
            self
        }

        /// Shows the classifier up to this many bytes of each body. The default is 0.
        ///
        /// The caller still gets the whole body. The wait for a body of unknown length is 500 ms at
        /// most, and an event stream is not read.
        pub fn classifier_peek(mut self, bytes: usize) -> Self {
            self.layer().classifier_peek = Some(bytes);
            self
        }

        /// Paces the requests of each partition. Off by default. A route's limit applies in
        /// addition to its API's.
        pub fn rate_limit(mut self, limit: $crate::RateLimit) -> Self {
            let layer = self.layer();
            layer.throttled_when = limit.throttled_when.clone().or(layer.throttled_when.take());
            layer.rate_limit = Some(Some(limit));
            self
        }

        /// Removes a rate limit that is set elsewhere. On a route, the API's limit still applies.
        pub fn no_rate_limit(mut self) -> Self {
            self.layer().rate_limit = Some(None);
            self
        }

        /// Limits the calls in flight, for each partition. Off by default. A route's limit applies
        /// in addition to its API's.
        pub fn concurrency(mut self, limit: $crate::Concurrency) -> Self {
            self.layer().concurrency = Some(Some(limit));
            self
        }

        /// Removes a concurrency limit that is set elsewhere. On a route, the API's still applies.
        pub fn no_concurrency(mut self) -> Self {
            self.layer().concurrency = Some(None);
            self
        }

        /// Limits what the calls of each partition [`cost`](Self::cost). Off by default. A route's
        /// limit applies in addition to its API's.
        pub fn cost_limit(mut self, limit: $crate::CostLimit) -> Self {
            self.layer().cost_limit = Some(Some(limit));
            self
        }

        /// Removes a cost limit that is set elsewhere. On a route, the API's still applies.
        pub fn no_cost_limit(mut self) -> Self {
            self.layer().cost_limit = Some(None);
            self
        }

        /// The units that each attempt reserves of the [`cost_limit`](Self::cost_limit), unless
        /// its call gives its own [`cost`](crate::CallOptions::cost). The default is 0.
        pub fn cost(mut self, units: u64) -> Self {
            self.layer().cost = Some(units);
            self
        }

        /// Makes calls yield to others in every queue, as
        /// [`CallOptions::background`](crate::CallOptions::background) does. Off by default.
        pub fn background(mut self, is_background: bool) -> Self {
            self.layer().background = Some(is_background);
            self
        }

        /// The longest that an attempt may queue for its limits on rate, concurrency and cost. By
        /// default it may queue for as long as its deadline leaves it time to finish.
        ///
        /// Under overload, queues grow to this length. So a shorter wait serves as many calls, and
        /// serves them sooner. With zero, a call that would have to queue is refused.
        pub fn max_queue_wait(mut self, wait: std::time::Duration) -> Self {
            self.layer().max_queue_wait = Some(Some(wait));
            self
        }

        /// Removes a limit on queueing that is set elsewhere.
        pub fn no_max_queue_wait(mut self) -> Self {
            self.layer().max_queue_wait = Some(None);
            self
        }

        /// Races a second request against a slow read. Off by default.
        pub fn hedge(mut self, hedge: $crate::Hedge) -> Self {
            self.layer().hedge = Some(Some(hedge));
            self
        }

        /// Turns off hedging that is set elsewhere.
        pub fn no_hedge(mut self) -> Self {
            self.layer().hedge = Some(None);
            self
        }

        /// Holds the circuit open, with or without a breaker, so that nothing is sent. Off by
        /// default.
        ///
        /// Calls are refused as [`CircuitOpen`](crate::ErrorKind::CircuitOpen). When a
        /// [`reload`](crate::Resilience::reload) turns it on, calls that wait in a queue or for a
        /// retry are refused too. Attempts in flight are not cut off.
        pub fn kill_switch(mut self, is_on: bool) -> Self {
            self.layer().kill_switch = Some(is_on);
            self
        }

        /// The largest streamed or multipart request body that is kept for a retry. The default is
        /// 1 MiB. A larger one needs a [body factory](crate::RequestBuilderExt::body_factory).
        pub fn replay_limit(mut self, bytes: usize) -> Self {
            self.layer().replay_limit = Some(bytes);
            self
        }

        /// The largest response body, of a read or a keyed write, that is read before `send()`
        /// returns so that a break in it can be retried. The default is 256 KiB, and 0 turns it
        /// off.
        pub fn read_ahead_limit(mut self, bytes: usize) -> Self {
            self.layer().read_ahead_limit = Some(bytes);
            self
        }

        /// Leaves the whole URL in an error from `send()`. By default it is cut to its origin,
        /// since paths and queries hold secrets.
        pub fn full_urls_in_errors(mut self, full: bool) -> Self {
            self.layer().full_urls_in_errors = Some(full);
            self
        }

        /// Stops an HTTP cache in the same middleware stack from giving one partition's response to
        /// another. On by default.
        ///
        /// If a GET or a HEAD carries a token or a signature of this middleware, its response gets
        /// `Cache-Control: no-store`. In a named partition, any credential causes that, and the
        /// request gets the header too. Turn this off if there is only one partition, or if the
        /// cache's key includes the partition.
        pub fn cache_isolation(mut self, is_on: bool) -> Self {
            self.layer().cache_isolation = Some(is_on);
            self
        }
    };
}

/// The settings that cover a whole API.
macro_rules! api_setters {
    () => {
        /// Stops retries while they keep failing. The default is
        /// [`RetryBudget::default`](crate::RetryBudget::default).
        pub fn retry_budget(mut self, budget: $crate::RetryBudget) -> Self {
            self.layer().retry_budget = Some(budget);
            self
        }

        /// Refuses calls to a server that keeps failing. Off by default.
        pub fn circuit_breaker(mut self, breaker: $crate::CircuitBreaker) -> Self {
            self.layer().on_circuit_change = breaker.on_change.clone();
            self.layer().circuit_breaker = Some(Some(breaker));
            self
        }

        /// Removes a circuit breaker that is set elsewhere.
        pub fn no_circuit_breaker(mut self) -> Self {
            self.layer().circuit_breaker = Some(None);
            self
        }

        /// The `service` label in logs and metrics. For an [`Api`](crate::Api) the default is its
        /// name.
        pub fn service(mut self, service: impl AsRef<str>) -> Self {
            self.layer().service = Some(service.as_ref().into());
            self
        }
    };
}

/// The settings of the client alone. They need a method `client`, which gives the `Config`.
macro_rules! client_setters {
    () => {
        /// States that the API at `origin` honours idempotency keys, in this header.
        ///
        /// ```
        /// use reqwest::header::HeaderName;
        ///
        /// let builder = reqwest_resilience::Resilience::builder()
        ///     .idempotency_keys_for("https://api-m.paypal.com", HeaderName::from_static("paypal-request-id"));
        /// ```
        pub fn idempotency_keys_for(
            mut self,
            origin: impl AsRef<str>,
            header: http::HeaderName,
        ) -> Self {
            self.client().idempotency_keys_for.push((origin.as_ref().into(), header));
            self
        }

        /// Paces the requests to one origin, in place of [`rate_limit`](Self::rate_limit).
        ///
        /// It is for each partition, and each [`Api`](crate::Api) at the origin has a limiter of
        /// its own.
        pub fn rate_limit_for(mut self, origin: impl AsRef<str>, limit: $crate::RateLimit) -> Self {
            self.client().rate_limit_for.push((origin.as_ref().into(), limit));
            self
        }

        /// Tells the service at `origin` each attempt's number and time limit, in headers that
        /// `ScopeLayer::trust_peers` and Envoy use. Call it once for each service of your own.
        pub fn propagate_to(mut self, origin: impl AsRef<str>) -> Self {
            self.client().propagate_to.get_or_insert_default().push(origin.as_ref().into());
            self
        }

        /// How many partitions keep their state and their tokens. The default is 10,000.
        ///
        /// The least recently used go first, but never one in use, with an open circuit or in a
        /// pause.
        pub fn max_partitions(mut self, partitions: usize) -> Self {
            self.client().max_partitions = Some(partitions);
            self
        }

        /// Adds a named API with settings of its own. Call it once for each.
        pub fn api(mut self, api: $crate::Api) -> Self {
            self.client().apis.push(api);
            self
        }
    };
}

pub(crate) use api_setters;
pub(crate) use client_setters;
pub(crate) use route_setters;
