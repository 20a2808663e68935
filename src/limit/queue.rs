//! The order in which waiting calls are served.
//!
//! Calls of one priority are served in the order in which they arrived. Only the *head* of the
//! queue watches the limit. The others sleep until they become the head or run out of time. So no
//! operation here visits or wakes a call that it does not concern. A call that is not being polled
//! would hold up the rest, so [`roll_call`] finds it and takes it out.

mod roll_call;
mod waiter;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

pub(crate) use self::roll_call::ABSENT_AFTER;
pub(crate) use self::waiter::Waiter;
use super::forecast::{Ahead, QueueLoad};
use super::watchdog::Watchdogs;

/// A new call is refused if this many of its priority wait already. This bounds a queue's memory.
const MAX_CALLS: u64 = 100_000;
/// A background call goes first after this many others have passed it, so it cannot starve.
const MAX_PASSES: u64 = 9;
/// A limit that has had room for this long is idle. A busy one also has room for a moment.
const IDLE_AFTER: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// A call that a refresher, a signer, a body factory or a later middleware makes. Other calls
    /// wait for it, and may hold every slot meanwhile.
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
    pub(crate) fn needs_slot(self) -> bool {
        self.priority != Priority::Hook
    }
}

/// A call's priority and its number. The lowest rank is served first.
type Rank = (Priority, u64);

#[derive(Debug, Default)]
pub(crate) struct Queue {
    entries: BTreeMap<Rank, Entry>,
    /// The entries that can be the head. The others are still held up by another limit.
    contenders: BTreeSet<Rank>,
    by_time_limit: BTreeSet<(Instant, Rank)>,
    /// The load for each priority: `backlogs` counts all entries, and `contending` the contenders.
    backlogs: [QueueLoad; 3],
    contending: [QueueLoad; 3],
    /// How many calls have been served while the first background call waited.
    passes: u64,
    /// The recent mean of `passes`, for each background call that was served.
    mean_passes: f64,
    saturation: Option<Saturation>,
    /// The entries that should be polled at a known time, by that time.
    expected: BTreeSet<(Instant, Rank)>,
    last_absence: Option<Instant>,
    last_roll_call: Option<Instant>,
    pub(super) watchdogs: Watchdogs,
}

/// A period in which no call has found this limit idle.
#[derive(Clone, Copy, Debug)]
struct Saturation {
    since: Instant,
    /// When the limit last got room for a call that it had held back. `None` while it has none.
    relieved_at: Option<Instant>,
}

#[derive(Debug)]
struct Entry {
    waiter: Arc<Waiter>,
    /// The call gives up at this time.
    until: Instant,
    /// When the call was woken, or when the timer that it has set as the head will fire.
    expected: Option<Instant>,
}

impl Queue {
    /// Whether a new call may go without queueing.
    pub(crate) fn is_clear(&self) -> bool {
        self.contenders.is_empty()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn is_full(&self, priority: Priority) -> bool {
        self.backlogs[priority as usize].calls >= MAX_CALLS
    }

    pub(crate) fn is_head(&self, waiter: &Waiter) -> bool {
        self.head() == Some(waiter.rank())
    }

    pub(crate) fn numbers(&self) -> Vec<u64> {
        self.entries.keys().map(|&(_, number)| number).collect()
    }

    /// For how long the limit has been holding calls back without a break.
    pub(crate) fn age(&self, now: Instant) -> Duration {
        self.saturation.map_or(Duration::ZERO, |saturation| now - saturation.since)
    }

    /// Notes that a call has passed without queueing.
    pub(crate) fn record_idle(&mut self) {
        self.saturation = None;
    }

    /// Notes whether the limit had room when the head looked.
    pub(crate) fn record_room(&mut self, has_room: bool, now: Instant) {
        if !has_room {
            let since = self.saturation.map_or(now, |saturation| saturation.since);
            self.saturation = Some(Saturation { since, relieved_at: None });
        } else if let Some(saturation) = &mut self.saturation
            && now - *saturation.relieved_at.get_or_insert(now) > IDLE_AFTER
        {
            self.saturation = None;
        }
    }

    /// Adds a call, or updates its entry.
    pub(crate) fn put(&mut self, waiter: &Arc<Waiter>, until: Instant, is_contender: bool) {
        let (rank, was_head) = (waiter.rank(), self.is_head(waiter));
        self.unlink(rank);
        self.entries.insert(rank, Entry { waiter: Arc::clone(waiter), until, expected: None });
        self.by_time_limit.insert((until, rank));
        self.backlogs[rank.0 as usize].add(waiter.demand);
        if is_contender {
            self.contenders.insert(rank);
            self.contending[rank.0 as usize].add(waiter.demand);
        } else if was_head {
            self.wake_head();
        }
    }

    /// Removes a call that has got what it waited for.
    pub(crate) fn serve(&mut self, waiter: &Waiter) {
        self.take_out(waiter.rank());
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
        self.take_out(waiter.rank());
        if was_head {
            self.wake_head();
        }
    }

    pub(crate) fn wake_head(&mut self) {
        if !self.is_clear()
            && let Some(head) = self.head()
        {
            self.wake(head, Instant::now());
        }
    }

    /// The total load of the calls that can be the head.
    pub(crate) fn contending(&self) -> QueueLoad {
        self.contending.into_iter().fold(QueueLoad::default(), QueueLoad::plus)
    }

    /// What will be served before a call that joins now.
    pub(crate) fn ahead_of(&self, priority: Priority) -> Ahead {
        let ahead = |[hooks, normal, background]: [QueueLoad; 3]| {
            let up_to = |backlog: QueueLoad, calls: u64| backlog.resized(backlog.calls.min(calls));
            hooks.plus(match priority {
                Priority::Hook => QueueLoad::default(),
                Priority::Normal => normal.plus(up_to(background, normal.calls / MAX_PASSES)),
                Priority::Background => {
                    background.plus(up_to(normal, (background.calls + 1) * MAX_PASSES))
                }
            })
        };
        let least = ahead(self.contending);
        let mut most = ahead(self.backlogs);
        if priority == Priority::Background {
            // Calls that have yet to arrive will pass it too.
            let waiting = self.backlogs[priority as usize];
            most = most.plus(waiting.resized((waiting.calls as f64 * self.mean_passes) as u64));
        }
        Ahead { least, most }
    }

    /// Tells the calls that cannot be served in time to give up now. `earliest` gives the soonest
    /// that a call with this backlog before it can be served.
    ///
    /// It checks the calls that give up soonest, and then the calls that will be served last. Each
    /// scan stops at the first call that may be served in time.
    pub(crate) fn dismiss_late_calls(&mut self, earliest: impl Fn(QueueLoad, Demand) -> Instant) {
        let head = self.head();
        while let Some(&(until, rank)) = self.by_time_limit.first()
            && earliest(QueueLoad::default(), self.entries[&rank].waiter.demand) >= until
        {
            self.dismiss(rank);
        }
        for priority in [Priority::Normal, Priority::Background] {
            while let Some(&rank) = self.contenders.range(all_of(priority)).next_back()
                && let Entry { waiter, until, .. } = &self.entries[&rank]
                && let ahead = self.contending[priority as usize].without(waiter.demand)
                && earliest(ahead, waiter.demand) >= *until
            {
                self.dismiss(rank);
            }
        }
        if self.head() != head {
            self.wake_head();
        }
    }

    fn dismiss(&mut self, rank: Rank) {
        if let Some(waiter) = self.take_out(rank) {
            waiter.dismiss();
        }
    }

    fn take_out(&mut self, rank: Rank) -> Option<Arc<Waiter>> {
        let waiter = self.unlink(rank)?;
        if self.is_empty() {
            // The watchdogs end when they find the queue empty.
            self.watchdogs.look_by(Instant::now());
        }
        Some(waiter)
    }

    fn unlink(&mut self, rank: Rank) -> Option<Arc<Waiter>> {
        let Entry { waiter, until, expected } = self.entries.remove(&rank)?;
        if let Some(time) = expected {
            self.expected.remove(&(time, rank));
        }
        self.by_time_limit.remove(&(until, rank));
        let priority = rank.0 as usize;
        self.backlogs[priority] = self.backlogs[priority].without(waiter.demand);
        if self.contenders.remove(&rank) {
            self.contending[priority] = self.contending[priority].without(waiter.demand);
        }
        Some(waiter)
    }

    fn head(&self) -> Option<Rank> {
        let first = *self.contenders.first()?;
        let must_yield = first.0 == Priority::Normal && self.passes >= MAX_PASSES;
        if must_yield { self.first(Priority::Background).or(Some(first)) } else { Some(first) }
    }

    fn first(&self, priority: Priority) -> Option<Rank> {
        self.contenders.range(all_of(priority)).next().copied()
    }
}

fn all_of(priority: Priority) -> std::ops::RangeInclusive<Rank> {
    (priority, 0)..=(priority, u64::MAX)
}

#[cfg(test)]
mod tests;
