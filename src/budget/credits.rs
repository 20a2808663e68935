//! The budget's state machine.
//!
//! It counts the credits that are missing, not those that are left. A new budget is then
//! full whatever its capacity, and a change of capacity keeps what has been spent.

use std::time::Duration;

use tokio::time::Instant;

use super::RetryBudget;
use crate::util::time::{after, scale};

/// One credit is added this often, so that a client that gets no good answers can still retry.
const REFILL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Credits {
    spent: f64,
    on_loan: u32,
    refilled_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Credit {
    Available,
    /// What is left is on loan to other retries, and may come back.
    OnLoan,
    Spent,
}

impl Credits {
    pub(crate) fn new(now: Instant) -> Self {
        Self { spent: 0.0, on_loan: 0, refilled_at: now }
    }

    /// A copy without the loans. `None` if nothing is spent.
    pub(crate) fn fork(&self) -> Option<Self> {
        (self.spent > 0.0).then_some(Self { on_loan: 0, ..*self })
    }

    pub(crate) fn credit(&mut self, budget: &RetryBudget, now: Instant) -> Credit {
        // The capacity may have been lowered since the credits were spent.
        self.spent = self.spent.min(budget.capacity);
        self.add(now.duration_since(self.refilled_at).div_duration_f64(REFILL_INTERVAL));
        self.refilled_at = self.refilled_at.max(now);

        let left = budget.capacity - self.spent;
        if left < 1.0 {
            Credit::Spent
        } else if left - f64::from(self.on_loan) < 1.0 {
            Credit::OnLoan
        } else {
            Credit::Available
        }
    }

    /// Lends a credit if one is available, and returns the state before the loan.
    pub(crate) fn borrow(&mut self, budget: &RetryBudget, now: Instant) -> Credit {
        let credit = self.credit(budget, now);
        self.on_loan += u32::from(credit == Credit::Available);
        credit
    }

    /// When the refill alone will make a credit available, if it ever will. This is for use while
    /// all credits are on loan.
    pub(crate) fn refilled_by(&self, budget: &RetryBudget) -> Option<Instant> {
        let missing = f64::from(self.on_loan) + 1.0 - (budget.capacity - self.spent);
        let wait = scale(REFILL_INTERVAL, missing).max(Duration::from_millis(1));
        (missing <= self.spent).then(|| after(self.refilled_at, wait))
    }

    /// Ends a loan. The credit is lost if the retry failed.
    pub(crate) fn settle(&mut self, budget: &RetryBudget, failed: bool) {
        self.on_loan -= 1;
        if failed && budget.capacity.is_finite() {
            self.spent += 1.0;
        }
    }

    pub(crate) fn earn(&mut self, budget: &RetryBudget) {
        self.add(budget.earned_per_answer);
    }

    fn add(&mut self, credits: f64) {
        self.spent = (self.spent - credits).max(0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failed_retries_cost_a_credit() {
        let now = Instant::now();
        let (mut credits, budget) = (Credits::new(now), &RetryBudget::new(2, 0.5));
        let found = [(); 3].map(|()| credits.borrow(budget, now));
        assert_eq!(found, [Credit::Available, Credit::Available, Credit::OnLoan]);
        credits.settle(budget, true);
        assert_eq!(credits.credit(budget, now), Credit::OnLoan);
        credits.settle(budget, false);
        assert_eq!(credits.borrow(budget, now), Credit::Available);
        credits.settle(budget, true);
        assert_eq!(credits.borrow(budget, now), Credit::Spent);
    }

    #[test]
    fn an_unlimited_budget_is_never_spent() {
        let now = Instant::now();
        let (mut credits, budget) = (Credits::new(now), &RetryBudget::unlimited());
        for _ in 0..1000 {
            assert_eq!(credits.borrow(budget, now), Credit::Available);
            credits.settle(budget, true);
        }
    }

    #[test]
    fn answers_and_time_refill_the_bucket_up_to_its_capacity() {
        let start = Instant::now();
        let (mut credits, budget) = (Credits::new(start), &RetryBudget::new(1, 0.5));
        credits.earn(budget);
        credits.borrow(budget, start);
        credits.settle(budget, true);
        credits.earn(budget);
        assert_eq!(credits.credit(budget, start + Duration::from_millis(500)), Credit::Spent);
        assert_eq!(credits.credit(budget, start + Duration::from_millis(750)), Credit::Spent);
        assert_eq!(credits.credit(budget, start + Duration::from_millis(1000)), Credit::Available);
    }
}
