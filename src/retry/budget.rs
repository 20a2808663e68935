//! The retry budget.
//!
//! A budget that charges for every retry cannot tell an outage from a flaky server: it must be
//! either too generous for the first or too mean for the second. This one charges only for retries
//! that fail. A retry borrows a token and gives it back if it helped, so retries that work are
//! nearly free, and an outage costs one bucket of them.

use std::time::Duration;

use tokio::time::Instant;

use crate::report::{ConfigError, require};

/// Lets a client that gets no good answers at all retry now and then.
const REFILL_INTERVAL: Duration = Duration::from_secs(2);

/// Stops retries, for one partition, while they keep failing. On by default.
///
/// The bucket starts with 30 tokens. A retry that fails transiently costs one, every other answer
/// earns 0.1, and one trickles in every 2 s. With less than one left, calls make a single attempt.
///
/// ```
/// use reqwest_resilience::{Resilience, RetryBudget};
///
/// let resilience = Resilience::builder().retry_budget(RetryBudget::new(100, 0.2)).build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct RetryBudget {
    capacity: f64,
    earned_per_answer: f64,
}

impl RetryBudget {
    /// A bucket of `capacity` tokens, to which each answer that is no transient failure adds
    /// `earned_per_answer`. The capacity also bounds the retries in flight.
    pub fn new(capacity: u32, earned_per_answer: f64) -> Self {
        Self { capacity: capacity.into(), earned_per_answer }
    }

    /// No budget. An outage then multiplies your traffic by `max_attempts`.
    pub fn unlimited() -> Self {
        Self { capacity: f64::INFINITY, earned_per_answer: 0.0 }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let Self { capacity, earned_per_answer: earned } = *self;
        require(capacity >= 1.0, "retry_budget.capacity", capacity, "must be at least 1")?;
        let in_range = (0.0..=capacity).contains(&earned);
        require(
            in_range,
            "retry_budget.earned_per_answer",
            earned,
            "must be from 0 to the capacity",
        )
    }
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self::new(30, 0.1)
    }
}

#[derive(Debug)]
pub(crate) struct Bucket {
    settings: RetryBudget,
    /// Those on loan included.
    tokens: f64,
    on_loan: u32,
    trickled_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Credit {
    Available,
    /// What is left is on loan to other retries, and may come back.
    OnLoan,
    Spent,
}

impl Bucket {
    pub(crate) fn new(settings: RetryBudget, now: Instant) -> Self {
        Self { tokens: settings.capacity, on_loan: 0, trickled_at: now, settings }
    }

    pub(crate) fn credit(&mut self, now: Instant) -> Credit {
        self.add(now.duration_since(self.trickled_at).div_duration_f64(REFILL_INTERVAL));
        self.trickled_at = self.trickled_at.max(now);
        if self.tokens < 1.0 {
            Credit::Spent
        } else if self.tokens - f64::from(self.on_loan) < 1.0 {
            Credit::OnLoan
        } else {
            Credit::Available
        }
    }

    /// Lends a token if one is available, and says what it found.
    pub(crate) fn borrow(&mut self, now: Instant) -> Credit {
        let credit = self.credit(now);
        self.on_loan += u32::from(credit == Credit::Available);
        credit
    }

    /// Ends a loan. The token is lost if the retry `failed`.
    pub(crate) fn settle(&mut self, failed: bool) {
        self.on_loan -= 1;
        if failed {
            self.tokens -= 1.0;
        }
    }

    pub(crate) fn earn(&mut self) {
        self.add(self.settings.earned_per_answer);
    }

    fn add(&mut self, tokens: f64) {
        self.tokens = (self.tokens + tokens).min(self.settings.capacity);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failed_retries_cost_a_token() {
        let now = Instant::now();
        let mut bucket = Bucket::new(RetryBudget::new(2, 0.5), now);
        let credits = [(); 3].map(|()| bucket.borrow(now));
        assert_eq!(credits, [Credit::Available, Credit::Available, Credit::OnLoan]);
        bucket.settle(true);
        assert_eq!(bucket.credit(now), Credit::OnLoan);
        bucket.settle(false);
        assert_eq!(bucket.borrow(now), Credit::Available);
        bucket.settle(true);
        assert_eq!(bucket.borrow(now), Credit::Spent);
    }

    #[test]
    fn an_unlimited_budget_is_never_spent() {
        let now = Instant::now();
        let mut bucket = Bucket::new(RetryBudget::unlimited(), now);
        for _ in 0..1000 {
            assert_eq!(bucket.borrow(now), Credit::Available);
            bucket.settle(true);
        }
    }

    #[test]
    fn answers_and_time_refill_the_bucket_up_to_its_capacity() {
        let start = Instant::now();
        let mut bucket = Bucket::new(RetryBudget::new(1, 0.5), start);
        bucket.earn();
        bucket.borrow(start);
        bucket.settle(true);
        bucket.earn();
        assert_eq!(bucket.credit(start + Duration::from_millis(500)), Credit::Spent);
        assert_eq!(bucket.credit(start + Duration::from_millis(750)), Credit::Spent);
        assert_eq!(bucket.credit(start + Duration::from_millis(1000)), Credit::Available);
    }
}
