//! The limit on requests a second, and its settings.
//!
//! [`pacer`] decides when the next request may go. If no rate is given, [`learned`] combines the
//! server's headers ([`advertised`]) with what its 429s show ([`adaptive`]). [`buckets`] keeps
//! apart the quotas that the server names, and [`feedback`] passes each answer to the right one.

mod adaptive;
mod advertised;
mod buckets;
mod feedback;
mod learned;
mod pacer;

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;

pub(crate) use self::buckets::{Buckets, Resource};
pub(crate) use self::feedback::{RateFeedback, TakenPermit};
pub(crate) use self::pacer::{DEFAULT_PAUSE, Pacer, RatePermit, Signal};
use super::{Limit, Rule};
use crate::report::{ConfigError, Validate, require, require_above_zero};
use crate::retry::Outcome;
use crate::util::hook::Hook;

/// Paces the requests of each partition, first come first served. Off by default.
///
/// Retries and hedges take permits too. A 429 pauses the whole partition for its `Retry-After`, or
/// else until its quota has room, or else for 250 ms. An adaptive rate pauses longer while the
/// 429s go on. No pause is longer than `max_retry_after`, or lasts once another
/// [endpoint](crate::Api::endpoints) can take the calls. If the server names its quotas, as with
/// `X-RateLimit-Resource`, an empty one holds back only the paths that count in it.
///
/// ```
/// use reqwest_resilience::{RateLimit, Resilience};
///
/// let resilience = Resilience::builder()
///     .rate_limit(RateLimit::adaptive())
///     .rate_limit_for("https://api.example.com", RateLimit::per_minute(600).burst(10))
///     .build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// A call that cannot get its permit with time to finish fails unsent, as
/// [`RateLimited`](crate::ErrorKind::RateLimited). `build` fails if a number is zero.
#[derive(Clone, Debug)]
pub struct RateLimit {
    pub(crate) rate: Rate,
    pub(crate) burst: u32,
    pub(crate) across_partitions: Option<bool>,
    pub(crate) shared: Option<bool>,
    pub(crate) throttled_when: Option<Hook<ThrottledWhen>>,
}

pub(crate) type ThrottledWhen = dyn Fn(&Outcome<'_>) -> bool + Send + Sync;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rate {
    Fixed { requests: u32, period: Duration },
    Adaptive,
}

impl RateLimit {
    /// `requests` a second, evenly spaced.
    pub fn per_second(requests: u32) -> Self {
        Self::per_period(requests, Duration::from_secs(1))
    }

    /// `requests` a minute, evenly spaced.
    pub fn per_minute(requests: u32) -> Self {
        Self::per_period(requests, Duration::from_secs(60))
    }

    /// `requests` in each `period`, evenly spaced.
    pub fn per_period(requests: u32, period: Duration) -> Self {
        Self::new(Rate::Fixed { requests, period })
    }

    /// Learns the rate from 429s, and from the quota that the server's headers advertise.
    ///
    /// It starts at 20 a second and speeds up while calls are queued, to 1,000,000 at most. After a
    /// 429 that no quota explains, it drops to 95% of what got through and then grows slowly.
    ///
    /// A quota with a window of up to 2 s is paced at 95%. Calls may use what is left of a longer
    /// one, and then wait for it to refill. A header is trusted for `max_retry_after` at most, and
    /// the rate never falls below one request in that time, or in 1 s if that is longer.
    pub fn adaptive() -> Self {
        Self::new(Rate::Adaptive)
    }

    fn new(rate: Rate) -> Self {
        Self { rate, burst: 1, across_partitions: None, shared: None, throttled_when: None }
    }

    /// How many requests may go at once after a quiet time. The default is 1: no burst.
    ///
    /// A server that counts in fixed windows can then see the rate plus the burst in one window.
    #[must_use]
    pub fn burst(mut self, requests: u32) -> Self {
        self.burst = requests;
        self
    }

    /// Keeps one limit for all partitions of an [`Api`](crate::Api) or an origin. By
    /// default each partition has the whole rate.
    ///
    /// Use it when tenants have their own tokens, but the server counts them under one quota.
    #[must_use]
    pub fn across_partitions(mut self, across: bool) -> Self {
        self.across_partitions = Some(across);
        self
    }

    /// Keeps one limit for all replicas of your service. By default each has the whole rate.
    ///
    /// A busy replica can use what the others leave, a 429 pauses them all, and they learn an
    /// adaptive rate together. Replicas share a limit if it covers the same API URL, route and
    /// partition, even if their rates differ. Set it to about 95% of the server's quota.
    ///
    /// Below about ten calls a second, each call waits for a round trip to the store, and so no
    /// hedge is sent. `max_queue_wait` counts as at least 100 ms. If the store is silent for 500
    /// ms, each replica keeps to an even part of the limit.
    ///
    /// It needs the feature `valkey` and `ResilienceBuilder::shared_state`. Without them, `build`
    /// and `reload` fail.
    #[must_use]
    pub fn shared(mut self, shared: bool) -> Self {
        self.shared = Some(shared);
        self
    }

    /// Treats other answers as a 429 too, such as nginx's 503 or GitHub's 403.
    ///
    /// A limit without a predicate, such as one from a file, keeps the predicate of the limit that
    /// it replaces.
    ///
    /// ```
    /// use reqwest::StatusCode;
    /// use reqwest_resilience::RateLimit;
    ///
    /// let behind_nginx = RateLimit::adaptive()
    ///     .throttled_when(|outcome| outcome.status() == Some(StatusCode::SERVICE_UNAVAILABLE));
    /// ```
    #[must_use]
    pub fn throttled_when(
        mut self,
        predicate: impl Fn(&Outcome<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.throttled_when = Some(Hook(Arc::new(predicate)));
        self
    }

    /// Fills what this limit from a `Config` leaves unset from `code`, the builder's limit.
    pub(crate) fn replacing(self, code: Option<&Self>) -> Self {
        let Some(code) = code else { return self };
        Self {
            throttled_when: self.throttled_when.or_else(|| code.throttled_when.clone()),
            across_partitions: self.across_partitions.or(code.across_partitions),
            shared: self.shared.or(code.shared),
            ..self
        }
    }

    pub(crate) fn resolve(&self, max_pause: Duration) -> Limit {
        let interval = match self.rate {
            Rate::Fixed { requests, period } => Some(period / requests),
            Rate::Adaptive => None,
        };
        let pace = Pace { interval, burst: self.burst, max_pause, is_bucket: false };
        Limit::new(Rule::Rate(pace), self.across_partitions, self.shared)
    }
}

impl Validate for RateLimit {
    fn validate(&self) -> Result<(), ConfigError> {
        if let Rate::Fixed { requests, period } = self.rate {
            require(requests > 0, "rate_limit.requests", requests, "must be at least 1")?;
            require_above_zero("rate_limit.per", period)?;
        }
        require(self.burst > 0, "rate_limit.burst", self.burst, "must be at least 1")
    }
}

/// The numbers of a valid [`RateLimit`], as the pacer uses them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pace {
    /// The time between two requests. `None` if the rate is adaptive.
    pub(crate) interval: Option<Duration>,
    pub(crate) burst: u32,
    /// The longest that a server can make the partition wait.
    max_pause: Duration,
    pub(crate) is_bucket: bool,
}

impl Pace {
    /// The pace of a bucket within this limit. It holds calls back only when the server says so.
    pub(crate) fn for_bucket(&self) -> Self {
        let interval = self.interval.and(Some(Duration::ZERO));
        Self { interval, is_bucket: true, ..*self }
    }
}

/// Whether a rate limit counts `outcome` as a 429.
pub(crate) fn is_throttling(outcome: &Outcome<'_>, also: Option<&Hook<ThrottledWhen>>) -> bool {
    outcome.status() == Some(StatusCode::TOO_MANY_REQUESTS)
        || also.is_some_and(|Hook(holds)| holds(outcome))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::retry::with_outcome;

    #[test]
    fn a_predicate_adds_to_the_429() {
        let throttles = |limit: RateLimit| {
            let also = limit.throttled_when.as_ref();
            [200, 429, 503]
                .map(|status| with_outcome(Ok(status), |outcome| is_throttling(outcome, also)))
        };
        let behind_nginx = RateLimit::adaptive()
            .throttled_when(|outcome| outcome.status() == Some(StatusCode::SERVICE_UNAVAILABLE));
        assert_eq!(throttles(RateLimit::adaptive()), [false, true, false]);
        assert_eq!(throttles(behind_nginx), [false, true, true]);
    }
}
