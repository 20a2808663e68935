//! Sharing a worker's concurrency among backlogs. A *slot* is room for one delivery in flight.
//!
//! A delivery cannot be cancelled safely, so an API that hangs keeps its slots until they time out.
//! These rules leave some for the others:
//!
//! | A backlog is | If | It may have |
//! | --- | --- | --- |
//! | New | Nothing has come back from it lately | One slot. It gets more, as if it were slow, once no new backlog has turned up for 250 ms. The last sixteenth of the slots is kept for origins that keep no delivery waiting. |
//! | Slow | Its last delivery took a second, or none has ended for that long | With all slow ones together, three quarters of the slots. One that has none may take one more, while an eighth stay free. |
//! | Quick | Otherwise | With all quick ones together, three quarters of what the slow ones leave, and at least one. |
//!
//! Among thousands of origins, more of them hang than there are slots. So a worker may also have
//! *spare* slots. If several origins have been silent for 250 ms, each after the first moves one
//! delivery to a spare slot. One API alone never gets more requests from this.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::outbox::model::Backlog;

/// The number of destinations that one scan looks at, and that normally fill the round robin.
pub(crate) const PAGE: usize = 1024;
/// The capacity of the round robin while it is stalled. It is larger, so that a scan can go on and
/// find backlogs that are not slow.
const MAX_STALLED: usize = 16 * PAGE;

const SLOW: Duration = Duration::from_secs(1);
/// How long after the last new backlog the new ones stay at one slot each.
const NEW_BACKLOG_WINDOW: Duration = Duration::from_millis(250);
/// How long an idle backlog still counts as slow. This is longer than any gap between probes.
const REMEMBER_SLOW: Duration = Duration::from_secs(10 * 60);
const MAX_REMEMBERED: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
enum Speed {
    New,
    Slow,
    Quick,
}

struct Busy {
    count: usize,
    /// When a delivery last ended, or the first began.
    progress_at: Instant,
    /// It may have no more until one ends, because its destination is ramping up or being probed.
    is_capped: bool,
}

/// The deliveries in flight, and what the earlier ones have shown.
#[derive(Default)]
pub(crate) struct Load {
    busy: HashMap<Backlog, Busy>,
    /// The last speed of each backlog, and the time at which it is forgotten if the backlog is
    /// idle.
    speeds: HashMap<Backlog, (Speed, Instant)>,
    /// The end of the current [`NEW_BACKLOG_WINDOW`].
    pub(crate) window_ends: Option<Instant>,
    spare_slots: usize,
}

impl Load {
    pub(crate) fn new(spare_slots: usize) -> Self {
        Self { spare_slots, ..Self::default() }
    }

    pub(crate) fn in_flight(&self, backlog: &Backlog) -> usize {
        self.busy.get(backlog).map_or(0, |busy| busy.count)
    }

    pub(crate) fn start(&mut self, backlog: &Backlog, now: Instant) {
        if let Some(busy) = self.busy.get_mut(backlog) {
            busy.count += 1;
            return;
        }
        if self.speed(backlog, now) == Speed::New {
            self.speeds.remove(backlog);
            self.window_ends = Some(now + NEW_BACKLOG_WINDOW);
        }
        self.busy.insert(backlog.clone(), Busy { count: 1, progress_at: now, is_capped: false });
    }

    pub(crate) fn set_capped(&mut self, backlog: &Backlog, is_capped: bool) {
        if let Some(busy) = self.busy.get_mut(backlog) {
            busy.is_capped = is_capped;
        }
    }

    pub(crate) fn free(&mut self, backlog: &Backlog, now: Instant) {
        match self.busy.get_mut(backlog) {
            Some(busy) if busy.count > 1 => {
                *busy = Busy { count: busy.count - 1, progress_at: now, is_capped: false };
            }
            _ => drop(self.busy.remove(backlog)),
        }
    }

    pub(crate) fn end(&mut self, backlog: &Backlog, took: Duration, answered: bool, now: Instant) {
        self.free(backlog, now);
        let speed = match took >= SLOW {
            true => (Speed::Slow, now + REMEMBER_SLOW),
            false if answered => (Speed::Quick, now + SLOW),
            false => return,
        };
        if self.speeds.len() >= MAX_REMEMBERED {
            // Forget what is outdated, and enough of the rest to free half of the table.
            let mut kept = 0..MAX_REMEMBERED / 2;
            self.speeds.retain(|_, (_, until)| *until > now && kept.next().is_some());
        }
        self.speeds.insert(backlog.clone(), speed);
    }

    /// Whether new backlogs are still turning up.
    fn is_window_open(&self, now: Instant) -> bool {
        self.window_ends.is_some_and(|at| now < at)
    }

    /// The deliveries in flight to slow backlogs.
    fn slow(&self, now: Instant) -> usize {
        let slow = self.busy.iter().filter(|(backlog, _)| self.speed(backlog, now) == Speed::Slow);
        slow.map(|(_, busy)| busy.count).sum()
    }

    fn speed(&self, backlog: &Backlog, now: Instant) -> Speed {
        match (self.speeds.get(backlog), self.busy.get(backlog)) {
            (_, Some(busy)) if now >= busy.progress_at + SLOW => Speed::Slow,
            (Some(&(speed, until)), busy) if busy.is_some() || now < until => speed,
            _ => Speed::New,
        }
    }
}

/// Counts the slots in use while one turn gives out more of them.
struct Shares<'a> {
    load: &'a Load,
    slots: usize,
    now: Instant,
    quick: usize,
    /// The slots of new and slow backlogs.
    waiting: usize,
    /// The origins of those backlogs.
    waiting_origins: HashSet<Bytes>,
}

impl<'a> Shares<'a> {
    fn new(load: &'a Load, slots: usize, now: Instant) -> Self {
        let mut shares =
            Self { load, slots, now, quick: 0, waiting: 0, waiting_origins: HashSet::new() };
        let mut silent_origins = HashSet::new();
        for (backlog, busy) in &load.busy {
            let speed = shares.add(backlog, busy.count);
            if speed != Speed::Quick && now >= busy.progress_at + NEW_BACKLOG_WINDOW {
                silent_origins.insert(&backlog.destination.origin);
            }
        }
        shares.waiting -= silent_origins.len().saturating_sub(1).min(load.spare_slots);
        shares
    }

    fn add(&mut self, backlog: &Backlog, count: usize) -> Speed {
        let speed = self.load.speed(backlog, self.now);
        match speed {
            Speed::Quick => self.quick += count,
            Speed::New | Speed::Slow => {
                self.waiting += count;
                self.waiting_origins.insert(backlog.destination.origin.clone());
            }
        }
        speed
    }

    fn free(&self) -> usize {
        self.slots.saturating_sub(self.quick + self.waiting)
    }

    /// Returns how many more deliveries `backlog` may start, by the rules in the module's table.
    fn room(&self, backlog: &Backlog) -> usize {
        let (free, busy) = (self.free(), self.load.busy.get(backlog));
        if free == 0 || busy.is_some_and(|busy| busy.is_capped) {
            return 0;
        }
        let three_quarters = |slots: usize| (slots * 3 / 4).max(1);
        let quick_room = three_quarters(self.slots - self.waiting).saturating_sub(self.quick);
        let slow_room = three_quarters(self.slots).saturating_sub(self.waiting);
        let one_if_idle = usize::from(busy.is_none());
        let is_origin_waiting = || self.waiting_origins.contains(&backlog.destination.origin);
        let is_unknown = || !self.load.speeds.contains_key(backlog);
        let room = match self.load.speed(backlog, self.now) {
            Speed::Quick => quick_room.max(one_if_idle),
            Speed::New if free <= self.slots / 16 && is_origin_waiting() => 0,
            Speed::New if busy.is_none() => 1,
            _ if self.load.is_window_open(self.now) && is_unknown() => 0,
            _ if free > (self.slots / 8).max(1) => slow_room.max(one_if_idle),
            _ => slow_room,
        };
        room.min(free)
    }
}

/// A round-robin queue of the backlogs that probably have a message due.
#[derive(Default)]
pub(crate) struct RoundRobin {
    queue: VecDeque<Backlog>,
    members: HashSet<Backlog>,
    /// Slow backlogs hold most slots, and no backlog here may use the free ones.
    is_stalled: bool,
}

impl RoundRobin {
    fn capacity(&self) -> usize {
        if self.is_stalled { MAX_STALLED } else { PAGE }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.queue.len() >= self.capacity()
    }

    pub(crate) fn is_half_full(&self) -> bool {
        self.queue.len() >= self.capacity() / 2
    }

    /// Adds the backlogs that are not yet queued. If the queue is full it adds none, and a later
    /// poll finds them again.
    pub(crate) fn offer(&mut self, backlogs: impl IntoIterator<Item = Backlog>) {
        if !self.is_full() {
            let page = backlogs.into_iter().take(PAGE);
            self.queue.extend(page.filter(|backlog| self.members.insert(backlog.clone())));
        }
    }

    /// Removes `backlog` from the queue until it is offered again.
    pub(crate) fn skip(&mut self, backlog: &Backlog) {
        if self.members.remove(backlog) {
            self.queue.retain(|queued| queued != backlog);
        }
    }

    pub(crate) fn has_turn(&self, load: &Load, slots: usize, now: Instant) -> bool {
        let shares = Shares::new(load, slots, now);
        shares.free() > 0 && self.queue.iter().any(|backlog| shares.room(backlog) > 0)
    }

    /// Removes the first backlogs that may start deliveries, and shares the room evenly among them.
    pub(crate) fn next_turn(
        &mut self,
        load: &Load,
        slots: usize,
        now: Instant,
    ) -> Vec<(Backlog, usize)> {
        let mut shares = Shares::new(load, slots, now);
        let mut turn = Vec::new();
        let ready = self.queue.iter().filter(|backlog| shares.room(backlog) > 0);
        let ready = ready.take(shares.free()).count();
        self.queue.retain(|backlog| {
            let room = if turn.len() < ready { shares.room(backlog) } else { 0 };
            if room > 0 {
                let share = room.div_ceil(ready - turn.len());
                shares.add(backlog, share);
                self.members.remove(backlog);
                turn.push((backlog.clone(), share));
            }
            room == 0
        });
        self.is_stalled = turn.is_empty() && shares.free() > 0 && load.slow(now) * 2 >= slots;
        turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::model::Destination;

    fn backlog(n: usize) -> Backlog {
        Backlog { queue: "default".into(), destination: Destination::new(b"o", &n.to_string()) }
    }

    struct Bench {
        round_robin: RoundRobin,
        load: Load,
        slots: usize,
        now: Instant,
    }

    impl Bench {
        fn new(slots: usize) -> Self {
            let (round_robin, load) = Default::default();
            Self { round_robin, load, slots, now: Instant::now() }
        }

        /// Adds endless backlogs, and gives out turns until none has room.
        fn fill(&mut self, new: impl IntoIterator<Item = usize>) {
            self.round_robin.offer(new.into_iter().map(backlog));
            while self.round_robin.has_turn(&self.load, self.slots, self.now) {
                for (backlog, room) in self.round_robin.next_turn(&self.load, self.slots, self.now)
                {
                    (0..room).for_each(|_| self.load.start(&backlog, self.now));
                    self.round_robin.offer([backlog]);
                }
            }
        }

        fn end(&mut self, n: usize, took: Duration) {
            self.load.end(&backlog(n), took, true, self.now);
            self.fill([]);
        }

        fn held(&self, backlogs: std::ops::Range<usize>) -> usize {
            backlogs.map(|n| self.load.in_flight(&backlog(n))).sum()
        }
    }

    #[test]
    fn a_backlog_gets_one_slot_and_after_an_answer_three_quarters() {
        let mut bench = Bench::new(32);
        bench.fill([0]);
        assert_eq!(bench.held(0..1), 1);
        bench.end(0, Duration::ZERO);
        assert_eq!(bench.held(0..1), 24);
    }

    #[test]
    fn backlogs_that_turn_up_one_by_one_and_hang_leave_room_for_a_quick_one() {
        let mut bench = Bench::new(32);
        for n in 0..20 {
            bench.fill([n]);
            bench.now += NEW_BACKLOG_WINDOW / 5;
        }
        bench.now += SLOW;
        bench.fill([]);
        assert_eq!(bench.held(0..20), 24);
        bench.fill([20]);
        bench.end(20, Duration::ZERO);
        assert_eq!(bench.held(20..21), 6);
    }

    #[test]
    fn any_number_of_slow_backlogs_leave_an_eighth() {
        let mut bench = Bench::new(32);
        (0..100).for_each(|n| bench.load.end(&backlog(n), SLOW, false, bench.now));
        bench.fill(0..100);
        assert_eq!(bench.held(0..100), 28);
    }

    #[test]
    fn new_partitions_of_a_host_that_hangs_leave_a_sixteenth_to_other_hosts() {
        let mut bench = Bench::new(32);
        bench.fill(0..100);
        assert_eq!(bench.held(0..100), 30);
        let other = Backlog { destination: Destination::new(b"other", ""), ..backlog(0) };
        bench.round_robin.offer([other.clone()]);
        bench.fill([]);
        assert_eq!(bench.load.in_flight(&other), 1);
    }

    #[test]
    fn a_single_slot_goes_round() {
        let mut bench = Bench::new(1);
        bench.fill([0, 1, 0]);
        for n in [0, 1, 0, 1] {
            assert_eq!(bench.held(n..n + 1), 1);
            bench.end(n, Duration::ZERO);
        }
    }

    #[test]
    fn the_queue_is_bounded() {
        let mut round_robin = RoundRobin::default();
        round_robin.offer((0..PAGE - 1).map(backlog));
        round_robin.offer((PAGE..5 * PAGE).map(backlog));
        round_robin.offer([backlog(9 * PAGE)]);
        assert_eq!(round_robin.queue.len(), 2 * PAGE - 1);
        round_robin.is_stalled = true;
        (0..30).for_each(|page| round_robin.offer((page * PAGE..).map(backlog)));
        assert_eq!(round_robin.queue.len(), MAX_STALLED);
    }

    #[test]
    fn a_backlog_that_has_not_answered_counts_as_slow_once_no_new_one_turns_up() {
        let mut bench = Bench::new(32);
        bench.fill([0]);
        bench.load.end(&backlog(0), Duration::ZERO, false, bench.now);
        bench.fill([]);
        assert_eq!(bench.held(0..1), 1);
        bench.now += NEW_BACKLOG_WINDOW;
        bench.fill([]);
        assert_eq!(bench.held(0..1), 24);
    }

    #[test]
    fn a_quick_backlog_turns_slow_when_nothing_ends_and_new_when_it_is_idle() {
        let Bench { mut load, now, .. } = Bench::new(32);
        for n in 0..2 {
            load.end(&backlog(n), Duration::ZERO, true, now);
        }
        load.start(&backlog(0), now);
        assert!(load.speed(&backlog(0), now + SLOW) == Speed::Slow);
        assert!(load.speed(&backlog(1), now + SLOW) == Speed::New);
    }

    #[test]
    fn a_capped_backlog_gets_no_more_until_a_delivery_ends() {
        let mut bench = Bench::new(32);
        bench.load.end(&backlog(0), Duration::ZERO, true, bench.now);
        (0..3).for_each(|_| bench.load.start(&backlog(0), bench.now));
        bench.load.set_capped(&backlog(0), true);
        bench.fill([0]);
        assert_eq!(bench.held(0..1), 3);
        bench.load.free(&backlog(0), bench.now);
        assert_eq!(bench.held(0..1), 2);
        bench.fill([]);
        assert_eq!(bench.held(0..1), 24);
    }

    #[test]
    fn a_turn_is_shared_evenly_among_those_that_are_not_skipped() {
        let Bench { mut round_robin, mut load, now, .. } = Bench::new(32);
        (0..4).for_each(|n| load.end(&backlog(n), Duration::ZERO, true, now));
        round_robin.offer((0..4).map(backlog));
        round_robin.skip(&backlog(1));
        assert_eq!(round_robin.next_turn(&load, 32, now), [0, 2, 3].map(|n| (backlog(n), 8)));
    }

    #[test]
    fn the_queue_grows_only_while_slow_backlogs_keep_the_free_slots_from_use() {
        for (took, slots, is_stalled) in
            [(SLOW, 32, true), (SLOW, 1, false), (Duration::ZERO, 32, false)]
        {
            let mut bench = Bench::new(slots);
            bench.load.end(&backlog(0), took, true, bench.now);
            bench.fill([0]);
            assert_eq!(bench.round_robin.next_turn(&bench.load, slots, bench.now), []);
            assert!(!bench.round_robin.is_half_full());
            bench.round_robin.offer((1..PAGE / 2).map(backlog));
            assert_eq!(bench.round_robin.is_half_full(), !is_stalled);
        }
    }

    #[test]
    fn a_full_memory_forgets_what_is_outdated_and_keeps_half_of_the_rest() {
        for (later, kept) in [(Duration::ZERO, MAX_REMEMBERED / 2), (REMEMBER_SLOW, 0)] {
            let Bench { mut load, now, .. } = Bench::new(1);
            (0..MAX_REMEMBERED).for_each(|n| load.end(&backlog(n), SLOW, false, now));
            load.end(&backlog(MAX_REMEMBERED), SLOW, false, now + later);
            assert_eq!(load.speeds.len(), kept + 1);
        }
    }
}
