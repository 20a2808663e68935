//! The order in which waiting calls are served.
//!
//! Calls of one priority are served in the order in which they arrived. Only the *head* of the queue
//! watches the limit. The others sleep until they become the head or run out of time. So no
//! operation here visits or wakes a call that it does not concern.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// The most calls of one priority that may wait in one queue.
const MAX_CALLS: u64 = 100_000;

/// A background call goes first after this many others have passed it.
const MAX_PASSES: u64 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// A call that a refresher, a signer or a body factory makes. Other calls wait for it, and may
    /// hold every slot meanwhile.
    Hook,
    Normal,
    Background,
}

/// What a call asks of its limits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub(crate) priority: Priority,
    pub(crate) cost: u64,
}

impl Demand {
    #[inline]
    pub(super) fn needs_slot(self) -> bool {
        self.priority != Priority::Hook
    }
}

/// A call that waits, in one queue or in several.
#[derive(Debug)]
pub(crate) struct Waiter {
    /// Unique, and higher for a call that began to wait later.
    number: u64,
    pub(super) demand: Demand,
    pub(super) arrived: Instant,
    wake: Notify,
    is_late: AtomicBool,
}

type Key = (Priority, u64);

impl Waiter {
    pub(crate) fn new(number: u64, demand: Demand, arrived: Instant) -> Arc<Self> {
        Arc::new(Self { number, demand, arrived, wake: Notify::new(), is_late: false.into() })
    }

    /// Sleeps until `time`, or until a queue has news for this call.
    pub(crate) async fn sleep_until(&self, time: Instant) {
        let _ = timeout_at(time, self.wake.notified()).await;
    }

    /// Whether a queue has found that the call cannot be served in time.
    pub(super) fn is_late(&self) -> bool {
        self.is_late.load(Relaxed)
    }

    fn key(&self) -> Key {
        (self.demand.priority, self.number)
    }
}

/// Some waiting calls, and their total cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Backlog {
    pub(super) calls: u64,
    pub(super) cost: u128,
}

impl Backlog {
    pub(super) fn max(self, other: Self) -> Self {
        Self { calls: self.calls.max(other.calls), cost: self.cost.max(other.cost) }
    }

    fn plus(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, cost: self.cost + other.cost }
    }

    fn without(self, demand: Demand) -> Self {
        Self { calls: self.calls - 1, cost: self.cost - u128::from(demand.cost) }
    }

    /// So many calls, of the same mean cost.
    fn resized(self, calls: u64) -> Self {
        Self { calls, cost: self.cost / u128::from(self.calls.max(1)) * u128::from(calls) }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    entries: BTreeMap<Key, Entry>,
    /// The entries that can be the head. The others are still held up by another limit.
    contenders: BTreeSet<Key>,
    by_time_limit: BTreeSet<(Instant, Key)>,
    /// For each priority.
    backlogs: [Backlog; 3],
    /// How many calls have been served while the first background call waited.
    passes: u64,
    /// The recent mean of `passes`, for each background call that was served.
    mean_passes: f64,
    busy_since: Option<Instant>,
}

#[derive(Debug)]
struct Entry {
    waiter: Arc<Waiter>,
    /// The call gives up at this time.
    until: Instant,
}

impl Queue {
    /// Whether a new call may go without queueing.
    #[inline]
    pub(crate) fn is_clear(&self) -> bool {
        self.contenders.is_empty()
    }

    pub(super) fn is_full(&self, priority: Priority) -> bool {
        self.backlogs[priority as usize].calls >= MAX_CALLS
    }

    pub(crate) fn is_head(&self, waiter: &Waiter) -> bool {
        self.head() == Some(waiter.key())
    }

    pub(super) fn numbers(&self) -> Vec<u64> {
        self.entries.keys().map(|&(_, number)| number).collect()
    }

    /// How long the queue has not been empty.
    pub(super) fn age(&self, now: Instant) -> Duration {
        self.busy_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// Adds a call, or updates its entry.
    pub(crate) fn put(&mut self, waiter: &Arc<Waiter>, until: Instant, is_contender: bool) {
        let (key, was_head) = (waiter.key(), self.is_head(waiter));
        match self.entries.insert(key, Entry { waiter: Arc::clone(waiter), until }) {
            Some(old) => drop(self.by_time_limit.remove(&(old.until, key))),
            None => {
                let backlog = &mut self.backlogs[key.0 as usize];
                *backlog = backlog.plus(Backlog { calls: 1, cost: waiter.demand.cost.into() });
                self.busy_since.get_or_insert(waiter.arrived);
            }
        }
        self.by_time_limit.insert((until, key));
        if is_contender {
            self.contenders.insert(key);
        } else if self.contenders.remove(&key) && was_head {
            self.wake_head();
        }
    }

    /// Removes a call that has got what it waited for.
    pub(crate) fn serve(&mut self, waiter: &Waiter) {
        self.take_out(waiter.key());
        if waiter.demand.priority == Priority::Background {
            self.mean_passes += (self.passes as f64 - self.mean_passes) / 64.0;
            self.passes = 0;
        } else if self.first(Priority::Background).is_some() {
            self.passes += 1;
        }
        self.wake_head();
    }

    /// Removes a call that gives up, if it is here.
    pub(crate) fn remove(&mut self, waiter: &Waiter) {
        let was_head = self.is_head(waiter);
        self.take_out(waiter.key());
        if was_head {
            self.wake_head();
        }
    }

    #[inline]
    pub(crate) fn wake_head(&self) {
        if !self.is_clear()
            && let Some(head) = self.head()
        {
            self.entries[&head].waiter.wake.notify_one();
        }
    }

    /// The least and the most that will be served before a call that joins now.
    pub(super) fn ahead_of(&self, priority: Priority) -> [Backlog; 2] {
        let [hooks, normal, background] = self.backlogs;
        let up_to = |backlog: Backlog, calls: u64| backlog.resized(backlog.calls.min(calls));
        match priority {
            Priority::Hook => [hooks; 2],
            Priority::Normal => {
                [hooks.plus(normal).plus(up_to(background, normal.calls / MAX_PASSES)); 2]
            }
            Priority::Background => {
                let passing = up_to(normal, (background.calls + 1) * MAX_PASSES);
                let least = hooks.plus(background).plus(passing);
                // Calls that have yet to arrive will pass it too.
                let to_come = (background.calls as f64 * self.mean_passes) as u64;
                [least, least.plus(background.resized(to_come))]
            }
        }
    }

    /// Tells the calls that cannot be served in time to give up now. `earliest` gives the soonest
    /// that a call with this backlog before it can be served.
    ///
    /// It looks at those that give up first, and those that are served last, and stops at the first
    /// that may fit.
    pub(super) fn dismiss_late_calls(&mut self, earliest: impl Fn(Backlog, Demand) -> Instant) {
        let head = self.head();
        while let Some(&(until, key)) = self.by_time_limit.first()
            && earliest(Backlog::default(), self.entries[&key].waiter.demand) >= until
        {
            self.dismiss(key);
        }
        for priority in [Priority::Normal, Priority::Background] {
            while let Some((&key, last)) = self.entries.range(all_of(priority)).next_back()
                && let demand = last.waiter.demand
                && earliest(self.backlogs[priority as usize].without(demand), demand) >= last.until
            {
                self.dismiss(key);
            }
        }
        if self.head() != head {
            self.wake_head();
        }
    }

    fn dismiss(&mut self, key: Key) {
        if let Some(waiter) = self.take_out(key) {
            waiter.is_late.store(true, Relaxed);
            waiter.wake.notify_one();
        }
    }

    fn take_out(&mut self, key: Key) -> Option<Arc<Waiter>> {
        let Entry { waiter, until } = self.entries.remove(&key)?;
        self.contenders.remove(&key);
        self.by_time_limit.remove(&(until, key));
        let backlog = &mut self.backlogs[key.0 as usize];
        *backlog = backlog.without(waiter.demand);
        if self.entries.is_empty() {
            self.busy_since = None;
        }
        Some(waiter)
    }

    fn head(&self) -> Option<Key> {
        let first = *self.contenders.first()?;
        let must_yield = first.0 == Priority::Normal && self.passes >= MAX_PASSES;
        must_yield.then(|| self.first(Priority::Background)).flatten().or(Some(first))
    }

    fn first(&self, priority: Priority) -> Option<Key> {
        self.contenders.range(all_of(priority)).next().copied()
    }
}

fn all_of(priority: Priority) -> std::ops::RangeInclusive<Key> {
    (priority, 0)..=(priority, u64::MAX)
}

#[cfg(test)]
mod tests;
