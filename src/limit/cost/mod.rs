//! The limit in units of cost, and its settings.
//!
//! [`units`] is the state machine, and [`reservation`] corrects an estimate afterwards.

mod reservation;
mod units;

use std::time::Duration;

pub use self::reservation::Cost;
pub(crate) use self::reservation::{Reservation, Reserved};
pub(crate) use self::units::Units;
use super::{Limit, Rule};
use crate::report::{ConfigError, Validate, require, require_above_zero};

/// Limits what the calls of each partition cost, in units such as an LLM's tokens or a GraphQL
/// API's points. Off by default.
///
/// Each attempt reserves the call's [`cost`](crate::CallOptions::cost) before it is sent, and
/// queues if too few units are left. Units come back evenly over the period. A call without a cost
/// passes freely. An attempt that the server rejects gets its units back, and a 429 pauses the
/// limit. When you know the true cost, [settle](Cost::settle) it.
///
/// ```
/// use reqwest_resilience::{Api, CostLimit, RateLimit, Resilience};
///
/// let llm = Api::new("llm", "https://llm.example.com/v1")
///     .rate_limit(RateLimit::per_minute(500))
///     .cost_limit(CostLimit::per_minute(200_000));
/// let resilience = Resilience::builder().api(llm).build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// A call that cannot get its units with time to finish fails unsent, as
/// [`RateLimited`](crate::ErrorKind::RateLimited). A call that costs more than a whole period's
/// units, and more than the burst, fails at once as
/// [`InvalidRequest`](crate::ErrorKind::InvalidRequest). `build` fails if a number is zero.
#[derive(Clone, Debug)]
pub struct CostLimit {
    pub(crate) units: u64,
    pub(crate) period: Duration,
    pub(crate) burst: Option<u64>,
    pub(crate) across_partitions: Option<bool>,
    pub(crate) shared: Option<bool>,
}

impl CostLimit {
    /// `units` a minute.
    pub fn per_minute(units: u64) -> Self {
        Self::per_period(units, Duration::from_secs(60))
    }

    /// `units` in each `period`.
    pub fn per_period(units: u64, period: Duration) -> Self {
        Self { units, period, burst: None, across_partitions: None, shared: None }
    }

    /// How many units may be used at once after a quiet time. The default is a tenth of a period's.
    ///
    /// A call that costs more goes when the whole burst is free, and later calls wait for the rest.
    #[must_use]
    pub fn burst(mut self, units: u64) -> Self {
        self.burst = Some(units);
        self
    }

    /// Keeps one limit for all partitions of an [`Api`](crate::Api) or an origin. By
    /// default each partition has its own.
    #[must_use]
    pub fn across_partitions(mut self, across: bool) -> Self {
        self.across_partitions = Some(across);
        self
    }

    /// Keeps one limit for all replicas of your service, as
    /// [`RateLimit::shared`](crate::RateLimit::shared) does. By default each has all the units.
    #[must_use]
    pub fn shared(mut self, shared: bool) -> Self {
        self.shared = Some(shared);
        self
    }

    pub(crate) fn resolve(&self, max_pause: Duration) -> Limit {
        let burst = self.burst.unwrap_or(self.units.div_ceil(10));
        let refill = Refill {
            per_second: self.units as f64 / self.period.as_secs_f64(),
            burst: burst as f64,
            max_cost: self.units.max(burst),
            max_pause,
        };
        Limit::new(Rule::Cost(refill), self.across_partitions, self.shared)
    }
}

impl Validate for CostLimit {
    fn validate(&self) -> Result<(), ConfigError> {
        require(self.units > 0, "cost_limit.units", self.units, "must be at least 1")?;
        require_above_zero("cost_limit.per", self.period)?;
        require(self.burst != Some(0), "cost_limit.burst", 0, "must be at least 1")
    }
}

/// The numbers of a valid [`CostLimit`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Refill {
    pub(crate) per_second: f64,
    pub(crate) burst: f64,
    pub(crate) max_cost: u64,
    /// The longest that a server can make the partition wait.
    max_pause: Duration,
}
