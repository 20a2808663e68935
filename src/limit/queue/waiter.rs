//! A waiting call, as its queues see it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::{Demand, Rank};
use crate::limit::Limiter;
use crate::util::sync::Lock;

/// A call that waits, in one queue or in several.
#[derive(Debug)]
pub(crate) struct Waiter {
    /// Unique, and higher for a call that began to wait later.
    number: u64,
    pub(crate) demand: Demand,
    pub(crate) arrived: Instant,
    /// The limiters that it waits for. If one finds it absent, it must leave the others too.
    pub(crate) limiters: Lock<Vec<Weak<Limiter>>>,
    wake: Notify,
    is_dismissed: AtomicBool,
    absent_since: Lock<Option<Instant>>,
}

impl Waiter {
    pub(crate) fn new(number: u64, demand: Demand, arrived: Instant) -> Arc<Self> {
        Arc::new(Self {
            number,
            demand,
            arrived,
            limiters: Lock::default(),
            wake: Notify::new(),
            is_dismissed: false.into(),
            absent_since: Lock::default(),
        })
    }

    /// Sleeps until `time`, or until a queue wakes this call.
    pub(crate) async fn sleep_until(&self, time: Instant) {
        let _ = timeout_at(time, self.wake.notified()).await;
    }

    /// Whether a queue has found that the call cannot be served in time. Asking clears it.
    pub(crate) fn take_dismissal(&self) -> bool {
        self.is_dismissed.swap(false, Relaxed)
    }

    /// For how long the call has been absent, or zero. Asking clears it.
    pub(crate) fn take_absence(&self, now: Instant) -> Duration {
        self.absent_since.lock().take().map_or(Duration::ZERO, |since| now - since)
    }

    pub(super) fn dismiss(&self) {
        self.is_dismissed.store(true, Relaxed);
        self.wake();
    }

    /// This also wakes the call. It may have run just now, and must then put itself back.
    pub(super) fn mark_absent(&self, now: Instant) {
        self.absent_since.lock().get_or_insert(now);
        self.wake();
    }

    pub(super) fn wake(&self) {
        self.wake.notify_one();
    }

    pub(crate) fn rank(&self) -> Rank {
        (self.demand.priority, self.number)
    }
}
