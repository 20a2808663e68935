//! The limit on calls in flight, and its settings.
//!
//! [`slots`] counts the calls, and [`adaptive`] finds the limit if none is given.

mod adaptive;
mod slots;

pub(crate) use self::adaptive::Sample;
pub(crate) use self::slots::{Slot, Slots};
use super::{Limit, Rule};
use crate::report::{ConfigError, Validate, require};

/// Limits how many calls of each partition are in flight at once. Off by default.
///
/// A call holds a slot from the moment that it is sent until its response's body ends or is
/// dropped. So a streamed response holds its slot while you read it. A body that lies unread for a
/// read timeout gives its slot up. While all slots are held, other calls queue. Calls that a
/// refresher, a signer, a body factory or a later middleware makes need no slot.
///
/// ```
/// use reqwest_resilience::{Api, Concurrency, Resilience};
///
/// let resilience = Resilience::builder()
///     .concurrency(Concurrency::adaptive())
///     .api(Api::new("reports", "https://reports.example.com").concurrency(Concurrency::fixed(4)))
///     .build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// A call that cannot get a slot with time to finish fails unsent, as
/// [`RateLimited`](crate::ErrorKind::RateLimited). `build` fails if the limit is zero.
#[derive(Clone, Debug)]
pub struct Concurrency {
    pub(crate) max: u32,
    pub(crate) is_adaptive: bool,
    pub(crate) across_partitions: Option<bool>,
}

impl Concurrency {
    /// At most this many `calls`.
    pub fn fixed(calls: u32) -> Self {
        Self { max: calls, is_adaptive: false, across_partitions: None }
    }

    /// Finds the limit from timeouts, throttling and latency, between 1 and 10,000.
    ///
    /// It starts at 20, and doubles in each round trip while half its slots are in use. So the
    /// first burst to a very slow API may not fit. It drops to 70% when clearly more attempts than
    /// usual get a timeout, a 429, a 503 or a 504. It also drops when the latency passes a quarter
    /// of the timeout, but never before it has doubled, and always at 8 times the usual. Two cuts that
    /// do not help are undone, so an API that is merely slow or flaky is not throttled.
    pub fn adaptive() -> Self {
        Self::adaptive_up_to(10_000)
    }

    /// As [`adaptive`](Self::adaptive), but never above this many `calls`.
    pub fn adaptive_up_to(calls: u32) -> Self {
        Self { is_adaptive: true, ..Self::fixed(calls) }
    }

    /// Keeps one limit for all partitions of an [`Api`](crate::Api) or an origin. By
    /// default each partition has its own.
    #[must_use]
    pub fn across_partitions(mut self, across: bool) -> Self {
        self.across_partitions = Some(across);
        self
    }

    pub(crate) fn resolve(&self) -> Limit {
        let cap = if self.is_adaptive { Cap::UpTo(self.max) } else { Cap::Fixed(self.max) };
        Limit::new(Rule::Concurrency(cap), self.across_partitions, None)
    }
}

impl Validate for Concurrency {
    fn validate(&self) -> Result<(), ConfigError> {
        require(self.max > 0, "concurrency", self.max, "must be at least 1")
    }
}

/// How many slots there are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cap {
    Fixed(u32),
    /// The number is learned, up to this maximum.
    UpTo(u32),
}
