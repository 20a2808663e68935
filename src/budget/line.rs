//! The retries that wait, the order in which they go, and whether waiting is still of use.
//!
//! Only the first in the line is woken for its turn. The others look now and then, and take a turn
//! that is free. So a first call that nobody polls holds them up only until their next look.
//! While retries work, the line is *moving*, and its calls wait longer than they otherwise would.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use crate::util::time::after;

/// Each call looks this often, or less often in a line of over 100: a line of any length costs at
/// most 1,000 looks a second.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// A line counts as moving while its speed would clear it in this time. That is well over a
/// deadline, because a throttled line gets much faster when the first attempts of a batch run out.
const CLEARS_IN: Duration = Duration::from_secs(180);
/// A line has stopped moving once no retry has worked for this long.
const LONGEST_STOP: Duration = Duration::from_secs(6);

/// A call that starts while this many wait gets no more time than its own backoffs. Otherwise the
/// new calls of a busy service would pile up in an outage.
const CROWD: usize = 1000;
/// This bounds the line's memory. A further call returns its last result.
const MAX_WAITING: usize = 100_000;

/// A line counts as growing for this long after a new call has joined.
const GROWS_FOR: Duration = Duration::from_millis(500);

/// The order of the line, by these fields in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) is_background: bool,
    pub(crate) is_last_attempt: bool,
    pub(crate) number: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Line {
    /// How many calls wait, including those whose own backoff is not over.
    pub(crate) waiting: usize,
    /// The calls that would go now.
    ready: BTreeMap<Rank, Arc<Notify>>,
    /// When each retry in flight was let go, by its number.
    in_flight: BTreeMap<u64, Instant>,
    /// When a call last joined for its first retry.
    last_newcomer: Option<Instant>,
    pub(crate) crowded_since: Option<Instant>,
    pub(crate) expects_room_until: Option<Instant>,
    /// The highest number of a retry that has failed.
    last_failed: u64,
    last_number: u64,
    /// When a retry last worked, and for how long from then the line counts as moving.
    movement: Option<(Instant, Duration)>,
}

impl Line {
    pub(crate) fn is_idle(&self) -> bool {
        self.waiting == 0 && self.in_flight.is_empty()
    }

    /// Counts a call among those that wait, and gives its number. `None` if the line is full.
    pub(crate) fn join(&mut self, is_first: bool, now: Instant) -> Option<u64> {
        if self.waiting >= MAX_WAITING {
            return None;
        }
        self.waiting += 1;
        self.last_newcomer = is_first.then_some(now).or(self.last_newcomer);
        self.crowded_since = self.crowded_since.or((self.waiting >= CROWD).then_some(now));
        Some(self.next_number())
    }

    pub(crate) fn leave(&mut self) {
        self.waiting -= 1;
        self.crowded_since.take_if(|_| self.waiting < CROWD);
    }

    /// Records an answer to any call. If answers come and the line does not grow, a batch's first
    /// attempts may be taking all of a quota. They will run out, so the line can expect room.
    pub(crate) fn answered(&mut self, now: Instant) {
        if self.last_newcomer.is_some_and(|at| now - at >= GROWS_FOR) {
            self.expects_room_until = Some(after(now, LONGEST_STOP));
        }
    }

    pub(crate) fn retries_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Changes a call's rank among those that are ready. A call that is not ready has no rank.
    pub(crate) fn place(&mut self, old: Option<Rank>, new: Option<Rank>, wake: &Arc<Notify>) {
        if old == new {
            return;
        }
        let was_first = old.is_some_and(|rank| self.is_first(rank));
        old.and_then(|rank| self.ready.remove(&rank));
        self.ready.extend(new.map(|rank| (rank, Arc::clone(wake))));
        if was_first {
            self.wake_first();
        }
    }

    pub(crate) fn is_first(&self, rank: Rank) -> bool {
        self.ready.keys().next() == Some(&rank)
    }

    pub(crate) fn wake_first(&self) {
        self.ready.values().take(1).for_each(|wake| wake.notify_one());
    }

    pub(crate) fn next_look(&self, now: Instant) -> Instant {
        after(now, Duration::from_millis(self.waiting as u64).max(LOOK_EVERY))
    }

    /// Counts a retry as in flight, and gives its number.
    pub(crate) fn send(&mut self, now: Instant) -> u64 {
        let number = self.next_number();
        self.in_flight.insert(number, now);
        number
    }

    pub(crate) fn retry_ended(&mut self, number: u64) {
        self.in_flight.remove(&number);
    }

    pub(crate) fn retry_failed(&mut self, number: u64) {
        self.last_failed = self.last_failed.max(number);
    }

    /// Each retry that works keeps the line moving for its share of [`CLEARS_IN`].
    pub(crate) fn retry_worked(&mut self, now: Instant) {
        let left = self.movement.map_or(Duration::ZERO, |(at, time)| after(at, time) - now);
        let share = CLEARS_IN.div_f64(self.waiting.max(1) as f64);
        self.movement = Some((now, (left + share).min(LONGEST_STOP)));
    }

    /// When the line stops counting as moving, for a call that waits this long after a success.
    pub(crate) fn moves_until(&self, patience: Duration) -> Option<Instant> {
        self.movement.map(|(at, time)| after(at, time.min(patience)))
    }

    /// Whether a retry that was let go by `time` may still bring good news. It cannot if a later
    /// one has failed.
    pub(crate) fn awaits_retry_from(&self, time: Instant) -> bool {
        self.in_flight.range(self.last_failed..).next().is_some_and(|(_, &sent)| sent <= time)
    }
}
