//! Finding the calls in a queue that are not being polled.
//!
//! A future may be kept and not polled, as those in a `buffer_unordered` are while the body of the
//! loop runs. The only sign is that the call is woken and does not run. So the queue notes when it
//! wakes each call. One that has not run [`ABSENT_AFTER`] later is *absent*, and is taken out. When
//! it is polled again it puts itself back, and its number gives it its old place.
//!
//! Calls are seldom absent alone. So an absence starts a *roll call*, which wakes the next calls
//! together, and one more such wait finds all of those that are absent too.
//!
//! A call that is only slow, as on a busy runtime, may be taken for absent. It then loses its turn
//! only if a call that was woken after it is polled before it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Priority, Queue, Rank, Waiter, all_of};

/// An absence and its roll call take twice this time. That must be less than the pacer's
/// `CATCH_UP`, or absent calls would lower the rate.
pub(crate) const ABSENT_AFTER: Duration = Duration::from_millis(2);

/// A roll call wakes this many calls of each priority. The number is fixed, so that a long queue
/// costs no more in any moment than a short one.
const ROLL_CALL_SIZE: usize = 64;

/// Refusals start a roll call this often at most, since they never stop in an overload.
const ROLL_CALL_GAP: Duration = Duration::from_secs(1);

impl Queue {
    /// When the next call will count as absent, unless it is polled.
    pub(crate) fn next_absence(&self) -> Option<Instant> {
        self.expected.first().map(|&(time, _)| time + ABSENT_AFTER)
    }

    /// Takes out the calls that are absent, and gives them.
    pub(crate) fn remove_absent(&mut self, now: Instant) -> Vec<Arc<Waiter>> {
        let overdue = self.expected.iter().take_while(|&&(time, _)| time + ABSENT_AFTER <= now);
        let absent = Vec::from_iter(overdue.map(|(_, rank)| self.entries[rank].waiter.clone()));
        self.set_aside(&absent, now);
        absent
    }

    /// Takes these absent calls out, if they are in this queue, and then starts a roll call.
    pub(crate) fn set_aside(&mut self, absent: &[Arc<Waiter>], now: Instant) {
        let count = self.entries.len();
        for waiter in absent {
            if self.take_out(waiter.rank()).is_some() {
                waiter.mark_absent(now);
            }
        }
        if self.entries.len() < count {
            self.last_absence = Some(now);
            self.call_roll(now);
        }
    }

    /// Tests whether the calls that a forecast counts are being polled. The first and the last are
    /// always woken, and the absence of either starts a roll call.
    pub(crate) fn check_presence(&mut self, now: Instant) {
        if self.last_roll_call.is_none_or(|last| now - last >= ROLL_CALL_GAP) {
            self.call_roll(now);
        }
        for rank in self.head().into_iter().chain(self.contenders.last().copied()) {
            self.wake(rank, now);
        }
    }

    /// Whether a call has yet to answer the check that was made at `time`, or a roll call that has
    /// followed from it.
    pub(crate) fn awaits_answer(&self, time: Instant) -> bool {
        let asked = self.last_absence.map_or(time, |last| last.max(time));
        self.expected.first().is_some_and(|&(expected, _)| expected <= asked)
    }

    pub(super) fn wake(&mut self, rank: Rank, now: Instant) {
        self.expect(rank, now);
        self.entries[&rank].waiter.wake();
    }

    fn call_roll(&mut self, now: Instant) {
        self.last_roll_call = Some(now);
        let priorities = [Priority::Hook, Priority::Normal, Priority::Background];
        let front = |priority| self.contenders.range(all_of(priority)).take(ROLL_CALL_SIZE);
        for rank in Vec::from_iter(priorities.into_iter().flat_map(front).copied()) {
            self.wake(rank, now);
        }
    }

    /// Notes that the call should be polled by `time`, since it was woken or has set a timer.
    pub(crate) fn expect(&mut self, rank: Rank, time: Instant) {
        let Some(entry) = self.entries.get_mut(&rank) else { return };
        if entry.expected.is_some_and(|expected| expected <= time) {
            return;
        }
        if let Some(later) = entry.expected.replace(time) {
            self.expected.remove(&(later, rank));
        }
        self.expected.insert((time, rank));
        self.watchdogs.look_by(time + ABSENT_AFTER);
    }
}
