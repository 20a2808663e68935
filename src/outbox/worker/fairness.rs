//! Sharing a worker's slots among origins.
//!
//! Lanes with work take turns, and none may fill more than three quarters of the slots that the
//! others leave. So however long its backlog, an API that hangs leaves room for the rest, and
//! several that hang together settle on equal shares with some to spare.

use std::collections::{HashMap, VecDeque};

use crate::outbox::store::Lane;

/// The lanes that one poll looks at. The queue holds fewer than twice as many.
pub(super) const PAGE: usize = 1024;

/// The deliveries in flight, by lane.
#[derive(Clone, Default)]
pub(super) struct Load(HashMap<Lane, usize>);

impl Load {
    pub(super) fn add(&mut self, lane: &Lane, count: usize) {
        *self.0.entry(lane.clone()).or_default() += count;
    }

    pub(super) fn remove(&mut self, lane: &Lane) {
        match self.0.get_mut(lane) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.0.remove(lane)),
        }
    }
}

/// The lanes that are thought to have a message due, next turn first.
#[derive(Default)]
pub(super) struct Lanes {
    queue: VecDeque<Lane>,
}

impl Lanes {
    pub(super) fn is_full(&self) -> bool {
        self.queue.len() >= PAGE
    }

    /// Queues the lanes that are not yet queued, or none if it is full: a poll finds them again.
    pub(super) fn offer(&mut self, lanes: impl IntoIterator<Item = Lane>) {
        if self.is_full() {
            return;
        }
        for lane in lanes.into_iter().take(PAGE) {
            if !self.queue.contains(&lane) {
                self.queue.push_back(lane);
            }
        }
    }

    /// Takes `lane` out of turn until something offers it again.
    pub(super) fn rest(&mut self, lane: &Lane) {
        self.queue.retain(|queued| queued != lane);
    }

    pub(super) fn has_turn(&self, load: &Load, slots: usize) -> bool {
        self.find_turn(load, slots).is_some()
    }

    /// Takes out the first lane that may start a delivery, and says how many it may start.
    pub(super) fn next_turn(&mut self, load: &Load, slots: usize) -> Option<(Lane, usize)> {
        let (index, room) = self.find_turn(load, slots)?;
        Some((self.queue.remove(index)?, room))
    }

    fn find_turn(&self, load: &Load, slots: usize) -> Option<(usize, usize)> {
        let free = slots.saturating_sub(load.0.values().sum());
        if free == 0 {
            return None;
        }
        let rooms = self.queue.iter().map(|lane| {
            let own = load.0.get(lane).copied().unwrap_or(0);
            ((free + own) * 3 / 4).max(1).saturating_sub(own)
        });
        rooms.enumerate().find(|&(_, room)| room > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lane(n: usize) -> Lane {
        Lane(n.to_string().into())
    }

    /// Gives out turns to lanes with endless backlogs, until none has room.
    fn fill(lanes: &mut Lanes, load: &mut Load, slots: usize) -> Vec<(Lane, usize)> {
        let turn = || {
            let (lane, room) = lanes.next_turn(load, slots)?;
            load.add(&lane, room);
            lanes.offer([lane.clone()]);
            Some((lane, room))
        };
        std::iter::from_fn(turn).collect()
    }

    #[test]
    fn a_lane_leaves_a_quarter_of_what_it_finds() {
        let (mut lanes, mut load) = <(Lanes, Load)>::default();
        lanes.offer([lane(0), lane(1)]);
        assert_eq!(fill(&mut lanes, &mut load, 32), [(lane(0), 24), (lane(1), 6)]);
    }

    #[test]
    fn a_single_slot_goes_round() {
        let (mut lanes, mut load) = <(Lanes, Load)>::default();
        lanes.offer([lane(0), lane(1), lane(0)]);
        for n in [0, 1, 0, 1] {
            assert_eq!(fill(&mut lanes, &mut load, 1), [(lane(n), 1)]);
            load.remove(&lane(n));
        }
        assert!(load.0.is_empty());
    }

    #[test]
    fn several_slow_lanes_leave_room_for_a_newcomer() {
        let (mut lanes, mut load) = <(Lanes, Load)>::default();
        lanes.offer((0..5).map(lane));
        for n in (0..5).cycle().take(500) {
            load.remove(&lane(n));
            fill(&mut lanes, &mut load, 32);
        }
        lanes.offer([lane(5)]);
        assert_eq!(lanes.next_turn(&load, 32).map(|turn| turn.0), Some(lane(5)));
    }

    #[test]
    fn the_queue_is_bounded() {
        let mut lanes = Lanes::default();
        lanes.offer((0..PAGE - 1).map(lane));
        lanes.offer((PAGE..5 * PAGE).map(lane));
        lanes.offer([lane(9 * PAGE)]);
        assert_eq!(lanes.queue.len(), 2 * PAGE - 1);
    }
}
