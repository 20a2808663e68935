//! The bucket of credits.
//!
//! It counts the credits that are missing, not those that are left. A new budget is then
//! full whatever its capacity, and a change of capacity keeps what has been spent.
//!
//! A retry takes its credit out when it starts, and puts it back unless it fails. The bucket goes
//! on filling meanwhile, so a retry that is slow, or that nobody polls, holds up no other for long.

use std::time::Duration;

use tokio::time::Instant;

use super::RetryBudget;
use crate::util::time::{after, scale};

/// One credit is added this often, so that a client that gets no good answers can still retry.
const REFILL_INTERVAL: Duration = Duration::from_secs(2);

/// While the server answers and nothing fails, the retries that may start double this often. The
/// bucket alone lets only its capacity go in each round trip, and a slow API would never catch up.
const DOUBLE_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Credits {
    spent: f64,
    refilled_at: Instant,
    /// The first answer since the last failure.
    pub(crate) healthy_since: Option<Instant>,
    /// How many retries have gone without a credit since then.
    free_retries: u32,
}

impl Credits {
    pub(crate) fn new(now: Instant) -> Self {
        Self { spent: 0.0, refilled_at: now, healthy_since: None, free_retries: 0 }
    }

    /// A copy that has back the credits of the retries in flight. `None` if that bucket is full.
    pub(crate) fn fork(&self, in_flight: usize) -> Option<Self> {
        let spent = self.spent - in_flight as f64;
        (spent > 0.0).then(|| Self { spent, ..Self::new(self.refilled_at) })
    }

    pub(crate) fn left(&mut self, budget: &RetryBudget, now: Instant) -> f64 {
        // The capacity may have been lowered since the credits were spent.
        self.spent = self.spent.min(budget.capacity);
        self.add(now.duration_since(self.refilled_at).div_duration_f64(REFILL_INTERVAL));
        self.refilled_at = self.refilled_at.max(now);
        budget.capacity - self.spent
    }

    /// When a retry can go, if no attempt ends until then.
    pub(crate) fn due(&mut self, budget: &RetryBudget, now: Instant) -> Instant {
        let missing = 1.0 - self.left(budget, now);
        if missing <= 0.0 {
            return now;
        }
        let refilled = after(now, scale(REFILL_INTERVAL, missing).max(Duration::from_millis(1)));
        // After n doublings, 2^n - 1 times the capacity may have gone free.
        let doublings = (f64::from(self.free_retries + 1) / budget.capacity + 1.0).log2().ceil();
        let free = self.healthy_since.map(|since| after(since, scale(DOUBLE_EVERY, doublings)));
        free.map_or(refilled, |free| free.min(refilled))
    }

    /// Takes a credit for a retry that is [due](Self::due). Gives `false` if the retry goes free,
    /// because the bucket is empty but the server is healthy.
    pub(crate) fn take(&mut self, budget: &RetryBudget) -> bool {
        let has_credit = budget.capacity - self.spent >= 1.0;
        if !has_credit {
            self.free_retries += 1;
        } else if budget.is_limited() {
            self.spent += 1.0;
        }
        has_credit
    }

    pub(crate) fn give_back(&mut self) {
        self.add(1.0);
    }

    pub(crate) fn answered(&mut self, budget: &RetryBudget, now: Instant) {
        self.add(budget.earned_per_answer);
        self.healthy_since.get_or_insert(now);
    }

    /// With the default budget, this pays for one retry that fails.
    pub(crate) fn retry_worked(&mut self, budget: &RetryBudget) {
        self.add((10.0 * budget.earned_per_answer).min(1.0));
    }

    pub(crate) fn failed(&mut self) {
        (self.healthy_since, self.free_retries) = (None, 0);
    }

    fn add(&mut self, credits: f64) {
        self.spent = (self.spent - credits).max(0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;

    /// Starts as many retries as may go now, up to 1,000, and gives their number.
    fn take_all(credits: &mut Credits, budget: &RetryBudget, now: Instant) -> usize {
        let take = || (credits.due(budget, now) <= now).then(|| credits.take(budget));
        std::iter::from_fn(take).take(1000).count()
    }

    #[test]
    fn only_failed_retries_cost_a_credit() {
        let now = Instant::now();
        let (mut credits, budget) = (Credits::new(now), &RetryBudget::new(2, 0.5));
        assert_eq!(take_all(&mut credits, budget, now), 2);
        credits.give_back();
        assert_eq!(take_all(&mut credits, budget, now), 1);
    }

    #[test]
    fn an_unlimited_budget_is_never_spent() {
        let now = Instant::now();
        assert_eq!(take_all(&mut Credits::new(now), &RetryBudget::unlimited(), now), 1000);
    }

    #[test]
    fn answers_and_time_refill_the_bucket_up_to_its_capacity() {
        let start = Instant::now();
        let (mut credits, budget) = (Credits::new(start), &RetryBudget::new(1, 0.5));
        credits.answered(budget, start);
        credits.failed();
        assert_eq!(take_all(&mut credits, budget, start), 1);
        credits.answered(budget, start);
        credits.failed();
        assert_eq!(credits.due(budget, start + MS(500)), start + MS(1000));
        assert_eq!(take_all(&mut credits, budget, start + MS(9000)), 1);
    }

    #[test]
    fn the_retries_that_may_start_double_each_second_until_an_attempt_fails() {
        let start = Instant::now();
        let (mut credits, budget) = (Credits::new(start), &RetryBudget::new(30, 0.0));
        credits.answered(budget, start);
        let mut started = |at| take_all(&mut credits, budget, start + MS(at));
        // The refill adds one at 2 s.
        assert_eq!([0, 999, 1000, 2000, 3000].map(&mut started), [30, 0, 30, 61, 120]);
        credits.failed();
        assert_eq!(take_all(&mut credits, budget, start + MS(3900)), 0);
    }
}
