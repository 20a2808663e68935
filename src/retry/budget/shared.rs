//! One partition's budgets as its calls share them, and the permit that a retry holds.

use std::pin::pin;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::RetryBudget;
use super::bucket::{Bucket, Credit};
use crate::retry::hedge::HedgeBudget;
use crate::state::{Fork, Retain};
use crate::util::sync::Lock;

#[derive(Debug)]
pub(crate) struct SharedBudget {
    bucket: Lock<Bucket>,
    pub(crate) hedges: Lock<HedgeBudget>,
    loan_ended: Notify,
}

impl SharedBudget {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            bucket: Lock::new(Bucket::new(now)),
            hedges: Lock::new(HedgeBudget::new()),
            loan_ended: Notify::new(),
        }
    }

    #[inline]
    pub(crate) fn earn(&self, budget: &RetryBudget) {
        self.bucket.lock().earn(budget);
    }

    pub(crate) fn is_spent(&self, budget: &RetryBudget, now: Instant) -> bool {
        self.bucket.lock().credit(budget, now) == Credit::Spent
    }

    /// Borrows a credit for a retry. If all are on loan, waits for one until `limit`.
    pub(crate) async fn borrow<'a>(
        &'a self,
        budget: &'a RetryBudget,
        limit: Instant,
    ) -> Option<RetryPermit<'a>> {
        loop {
            let mut ended = pin!(self.loan_ended.notified());
            ended.as_mut().enable();
            let credit = self.bucket.lock().borrow(budget, Instant::now());
            if credit == Credit::OnLoan {
                timeout_at(limit, ended).await.ok()?;
                continue;
            }
            // This call may have been the only one that was woken, so it passes the wake-up on.
            self.wake_waiters(budget);
            let permit = || RetryPermit { shared: self, budget, failed: false };
            return (credit == Credit::Available).then(permit);
        }
    }

    /// Wakes one waiter if a credit is free, and all of them if the budget is spent.
    fn wake_waiters(&self, budget: &RetryBudget) {
        let credit = self.bucket.lock().credit(budget, Instant::now());
        match credit {
            Credit::Available => self.loan_ended.notify_one(),
            Credit::OnLoan => {}
            Credit::Spent => self.loan_ended.notify_waiters(),
        }
    }
}

impl Retain for SharedBudget {}

impl Fork for SharedBudget {
    fn fork(&self, now: Instant) -> Option<Self> {
        Some(Self { bucket: Lock::new(self.bucket.lock().fork()?), ..Self::new(now) })
    }
}

/// The credit that a retry has borrowed. Dropping it returns the credit.
#[derive(Debug)]
pub(crate) struct RetryPermit<'a> {
    shared: &'a SharedBudget,
    budget: &'a RetryBudget,
    failed: bool,
}

impl RetryPermit<'_> {
    pub(crate) fn settle(mut self, failed: bool) {
        self.failed = failed;
    }
}

impl Drop for RetryPermit<'_> {
    fn drop(&mut self) {
        self.shared.bucket.lock().settle(self.budget, self.failed);
        self.shared.wake_waiters(self.budget);
    }
}
