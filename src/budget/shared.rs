//! One partition's budgets as its calls share them, and the permit that a retry holds.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::RetryBudget;
use super::credits::{Credit, Credits};
use crate::limit::{Queue, Waiter};
use crate::retry::HedgeBudget;
use crate::util::sync::Lock;

#[derive(Debug)]
pub(crate) struct SharedBudget {
    state: Lock<Account>,
    /// Whether any credit has ever been borrowed. Until then there is nothing to earn back, so an
    /// answer needs no lock.
    has_lent: AtomicBool,
    pub(crate) hedges: Lock<HedgeBudget>,
}

#[derive(Debug)]
struct Account {
    credits: Credits,
    /// The retries that wait for a credit. Every change to the credits wakes its head.
    queue: Queue,
}

impl SharedBudget {
    pub(crate) fn new(now: Instant) -> Self {
        Self::with(Credits::new(now), false)
    }

    /// A copy without the loans. `None` if nothing is spent.
    pub(crate) fn fork(&self) -> Option<Self> {
        self.state.lock().credits.fork().map(|credits| Self::with(credits, true))
    }

    fn with(credits: Credits, has_lent: bool) -> Self {
        let state = Lock::new(Account { credits, queue: Queue::default() });
        Self { state, has_lent: has_lent.into(), hedges: Lock::new(HedgeBudget::new()) }
    }

    pub(crate) fn earn(&self, budget: &RetryBudget) {
        if !self.has_lent.load(Relaxed) {
            return;
        }
        let Account { credits, queue } = &mut *self.state.lock();
        credits.earn(budget);
        queue.wake_head();
    }

    pub(crate) fn is_spent(&self, budget: &RetryBudget, now: Instant) -> bool {
        self.state.lock().credits.credit(budget, now) == Credit::Spent
    }

    /// Borrows a credit for a retry. If all are on loan, waits for one until the time that `limit`
    /// gives, which may change.
    pub(crate) async fn borrow<'a>(
        &'a self,
        budget: &'a RetryBudget,
        waiter: &Arc<Waiter>,
        limit: impl Fn(Instant) -> Instant,
    ) -> Option<RetryPermit<'a>> {
        self.has_lent.store(true, Relaxed);
        let _guard = QueueGuard { shared: self, waiter };
        let mut has_waited = false;
        loop {
            let now = Instant::now();
            let until = limit(now);
            if has_waited && now >= until {
                return None;
            }
            let wake_at = {
                let Account { credits, queue } = &mut *self.state.lock();
                if !has_waited && queue.is_full(waiter.demand.priority) {
                    return None;
                }
                queue.put(waiter, until, true);
                match queue.is_head(waiter).then(|| credits.borrow(budget, now)) {
                    Some(Credit::Available) => {
                        queue.serve(waiter);
                        return Some(RetryPermit { shared: self, budget, failed: false });
                    }
                    Some(Credit::Spent) => return None,
                    Some(Credit::OnLoan) => {
                        credits.refilled_by(budget).map_or(until, |at| at.min(until))
                    }
                    None => until,
                }
            };
            waiter.sleep_until(wake_at).await;
            has_waited = true;
        }
    }
}

/// A retry's place in the queue. Dropping it leaves the queue.
struct QueueGuard<'a> {
    shared: &'a SharedBudget,
    waiter: &'a Waiter,
}

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        self.shared.state.lock().queue.remove(self.waiter);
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
        let Account { credits, queue } = &mut *self.shared.state.lock();
        credits.settle(self.budget, self.failed);
        queue.wake_head();
    }
}
