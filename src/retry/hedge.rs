//! When a slow read gets a second, racing request.

use std::time::Duration;

use crate::report::{ConfigError, Validate, require};

/// The most credits that the hedge budget can hold. A hedge costs one.
const MAX_SAVED: f64 = 10.0;

/// Sends a second request when a read is slow, and takes the first good answer. Off by default.
///
/// Only reads are hedged, such as a GET or a call marked
/// [`read_only`](crate::CallOptions::read_only), since even idempotent writes must not race. An
/// attempt gets one hedge at most, and none if its body is a stream. A hedge never waits: it is
/// skipped if its budget, a limit or the breaker refuses it. If the API has
/// [endpoints](crate::Api::endpoints), the hedge prefers another one.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::{Hedge, Resilience};
///
/// let resilience = Resilience::builder().hedge(Hedge::after(Duration::from_millis(50))).build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// `build` fails unless the percentile is at least 50 and below 100, and the budget is above 0 and
/// at most 1. A hedge that fails does not fail its call.
#[derive(Clone, Debug)]
pub struct Hedge {
    pub(crate) delay: HedgeDelay,
    pub(crate) share: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum HedgeDelay {
    Fixed(Duration),
    Percentile(f64),
}

impl Hedge {
    pub(crate) const BUDGET: f64 = 0.1;

    /// Hedges an attempt that has no answer after `delay`. The API's 95th percentile is a good
    /// delay.
    pub fn after(delay: Duration) -> Self {
        Self { delay: HedgeDelay::Fixed(delay), share: Self::BUDGET }
    }

    /// Hedges an attempt that is slower than this `percentile`, such as 95.0, of the last minute's
    /// successes on its route. Without a route, those of its API or origin count. Until there are
    /// 20, nothing is hedged.
    pub fn percentile(percentile: f64) -> Self {
        Self { delay: HedgeDelay::Percentile(percentile), share: Self::BUDGET }
    }

    /// The share of calls that may be hedged. The default is 0.1.
    ///
    /// It is the extra load that you put on a server when all its answers turn slow. Each partition
    /// can save up 10 hedges.
    #[must_use]
    pub fn budget(mut self, share: f64) -> Self {
        self.share = share;
        self
    }
}

impl Validate for Hedge {
    fn validate(&self) -> Result<(), ConfigError> {
        if let HedgeDelay::Percentile(percentile) = self.delay {
            let rule = "must be at least 50 and below 100, such as 95";
            require((50.0..100.0).contains(&percentile), "hedge.percentile", percentile, rule)?;
        }
        let in_range = self.share > 0.0 && self.share <= 1.0;
        require(in_range, "hedge.budget", self.share, "must be above 0 and at most 1")
    }
}

/// A partition's credits for hedges. Each eligible call adds the hedge's share, and a hedge costs
/// one.
#[derive(Debug)]
pub(crate) struct HedgeBudget(f64);

impl HedgeBudget {
    /// Starts with one credit, so that even the first call can be hedged.
    pub(crate) fn new() -> Self {
        Self(1.0)
    }

    pub(crate) fn earn(&mut self, hedge: &Hedge) {
        self.0 = (self.0 + hedge.share).min(MAX_SAVED);
    }

    pub(crate) fn try_spend(&mut self) -> bool {
        let affordable = self.0 >= 1.0;
        if affordable {
            self.0 -= 1.0;
        }
        affordable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hedges_are_a_share_of_calls_and_few_can_be_saved() {
        let hedge = Hedge::after(Duration::ZERO).budget(0.25);
        for (calls, hedges) in [(0, 1), (3, 1), (4, 2), (1000, 10)] {
            let mut budget = HedgeBudget::new();
            (0..calls).for_each(|_| budget.earn(&hedge));
            assert_eq!((0..100).filter(|_| budget.try_spend()).count(), hedges);
        }
    }
}
