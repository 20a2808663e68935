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

/// After this many retries in a row have worked, the server is taken to be well. If it failed half
/// of its requests, that would happen once in a thousand times.
const WELL_AFTER: u32 = 10;

#[derive(Debug)]
pub(crate) struct Credits {
    spent: f64,
    refilled_at: Instant,
    /// How many retries in a row have worked.
    streak: u32,
    /// Each lets a retry go without a credit. They make the retries in flight double with each
    /// round trip while the server is well. Otherwise a slow API could not clear a backlog in time.
    passes: usize,
}

/// What a retry was sent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ticket {
    Credit,
    Pass,
}

impl Credits {
    pub(crate) fn new(now: Instant) -> Self {
        Self { spent: 0.0, refilled_at: now, streak: 0, passes: 0 }
    }

    /// A copy in which the credits of these retries `in_flight` are back. `None` if it is full.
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

    /// When a retry can go, if only time adds credits.
    pub(crate) fn due(&mut self, budget: &RetryBudget, now: Instant) -> Instant {
        let missing = 1.0 - self.left(budget, now);
        if missing <= 0.0 || self.passes > 0 {
            return now;
        }
        after(now, scale(REFILL_INTERVAL, missing).max(Duration::from_millis(1)))
    }

    /// Pays for a retry that is [due](Self::due).
    pub(crate) fn take(&mut self, budget: &RetryBudget) -> Ticket {
        if self.passes > 0 {
            self.passes -= 1;
            return Ticket::Pass;
        }
        if budget.is_limited() {
            self.spent += 1.0;
        }
        Ticket::Credit
    }

    pub(crate) fn give_back(&mut self, ticket: Ticket) {
        if ticket == Ticket::Credit {
            self.add(1.0);
        }
    }

    /// A retry has worked, while this many others are `waiting`.
    pub(crate) fn retry_worked(&mut self, ticket: Ticket, waiting: usize) {
        self.give_back(ticket);
        self.streak = self.streak.saturating_add(1);
        if self.streak > WELL_AFTER {
            self.passes = (self.passes + 1 + usize::from(ticket == Ticket::Pass)).min(waiting);
        }
    }

    /// An attempt has failed, so the server is not known to be well.
    pub(crate) fn end_streak(&mut self) {
        (self.streak, self.passes) = (0, 0);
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

    const MS: fn(u64) -> Duration = Duration::from_millis;

    fn take_all(credits: &mut Credits, budget: &RetryBudget, now: Instant) -> Vec<Ticket> {
        std::iter::from_fn(|| (credits.due(budget, now) == now).then(|| credits.take(budget)))
            .take(1000)
            .collect()
    }

    #[test]
    fn only_failed_retries_cost_a_credit() {
        let now = Instant::now();
        let (mut credits, budget) = (Credits::new(now), &RetryBudget::new(2, 0.5));
        assert_eq!(take_all(&mut credits, budget, now).len(), 2);
        credits.retry_worked(Ticket::Credit, 9);
        assert_eq!(take_all(&mut credits, budget, now).len(), 1);
    }

    #[test]
    fn an_unlimited_budget_is_never_spent() {
        let now = Instant::now();
        assert_eq!(take_all(&mut Credits::new(now), &RetryBudget::unlimited(), now).len(), 1000);
    }

    #[test]
    fn answers_and_time_refill_the_bucket_up_to_its_capacity() {
        let start = Instant::now();
        let (mut credits, budget) = (Credits::new(start), &RetryBudget::new(1, 0.5));
        credits.earn(budget);
        assert_eq!(take_all(&mut credits, budget, start).len(), 1);
        credits.earn(budget);
        assert_eq!(credits.due(budget, start + MS(500)), start + MS(1000));
        assert_eq!(take_all(&mut credits, budget, start + MS(9000)).len(), 1);
    }

    #[test]
    fn retries_in_flight_double_while_all_of_them_work() {
        let now = Instant::now();
        let (mut credits, budget) = (Credits::new(now), &RetryBudget::default());
        let rounds = [(); 4].map(|()| {
            let tickets = take_all(&mut credits, budget, now);
            tickets.iter().for_each(|&ticket| credits.retry_worked(ticket, 150));
            tickets.len()
        });
        assert_eq!(rounds, [30, 50, 100, 180]);
        credits.end_streak();
        assert_eq!(take_all(&mut credits, budget, now).len(), 30);
    }
}
