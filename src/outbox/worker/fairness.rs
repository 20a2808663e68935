//! Sharing a worker's concurrency among destinations. A *slot* is room for one delivery in flight.
//!
//! Destinations with due messages are served round-robin. Each may fill at most three quarters of
//! the slots that the others are not using, but always at least one. So an API that hangs leaves
//! room for the others, however long its backlog is. Several APIs that hang together converge on
//! equal shares, with some slots still free.

use std::collections::{HashMap, VecDeque};

use crate::outbox::store::Destination;

/// The number of destinations that one poll scans. The queue holds fewer than twice as many.
pub(super) const PAGE: usize = 1024;

/// The deliveries in flight, by destination.
#[derive(Clone, Default)]
pub(super) struct Load(HashMap<Destination, usize>);

impl Load {
    pub(super) fn add(&mut self, destination: &Destination, count: usize) {
        *self.0.entry(destination.clone()).or_default() += count;
    }

    pub(super) fn remove(&mut self, destination: &Destination) {
        match self.0.get_mut(destination) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.0.remove(destination)),
        }
    }
}

/// A round-robin queue of the destinations that probably have a message due.
#[derive(Default)]
pub(super) struct Rotation {
    queue: VecDeque<Destination>,
}

impl Rotation {
    pub(super) fn is_full(&self) -> bool {
        self.queue.len() >= PAGE
    }

    /// Adds the destinations that are not yet queued. If the queue is full it adds none, and a
    /// later poll finds them again.
    pub(super) fn offer(&mut self, destinations: impl IntoIterator<Item = Destination>) {
        if self.is_full() {
            return;
        }
        for destination in destinations.into_iter().take(PAGE) {
            if !self.queue.contains(&destination) {
                self.queue.push_back(destination);
            }
        }
    }

    /// Removes `destination` from the queue until it is offered again.
    pub(super) fn rest(&mut self, destination: &Destination) {
        self.queue.retain(|queued| queued != destination);
    }

    pub(super) fn has_turn(&self, load: &Load, slots: usize) -> bool {
        self.find_turn(load, slots).is_some()
    }

    /// Removes the first destination that may start a delivery, and returns how many it may start.
    pub(super) fn next_turn(&mut self, load: &Load, slots: usize) -> Option<(Destination, usize)> {
        let (index, room) = self.find_turn(load, slots)?;
        Some((self.queue.remove(index)?, room))
    }

    fn find_turn(&self, load: &Load, slots: usize) -> Option<(usize, usize)> {
        let free = slots.saturating_sub(load.0.values().sum());
        if free == 0 {
            return None;
        }
        let rooms = self.queue.iter().map(|destination| {
            let own = load.0.get(destination).copied().unwrap_or(0);
            ((free + own) * 3 / 4).max(1).saturating_sub(own)
        });
        rooms.enumerate().find(|&(_, room)| room > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn destination(n: usize) -> Destination {
        Destination(n.to_string().into())
    }

    /// Gives out turns to destinations with endless backlogs, until none has room.
    fn fill(
        destinations: &mut Rotation,
        load: &mut Load,
        slots: usize,
    ) -> Vec<(Destination, usize)> {
        let turn = || {
            let (destination, room) = destinations.next_turn(load, slots)?;
            load.add(&destination, room);
            destinations.offer([destination.clone()]);
            Some((destination, room))
        };
        std::iter::from_fn(turn).collect()
    }

    #[test]
    fn a_lane_leaves_a_quarter_of_what_it_finds() {
        let (mut destinations, mut load) = <(Rotation, Load)>::default();
        destinations.offer([destination(0), destination(1)]);
        assert_eq!(
            fill(&mut destinations, &mut load, 32),
            [(destination(0), 24), (destination(1), 6)]
        );
    }

    #[test]
    fn a_single_slot_goes_round() {
        let (mut destinations, mut load) = <(Rotation, Load)>::default();
        destinations.offer([destination(0), destination(1), destination(0)]);
        for n in [0, 1, 0, 1] {
            assert_eq!(fill(&mut destinations, &mut load, 1), [(destination(n), 1)]);
            load.remove(&destination(n));
        }
        assert!(load.0.is_empty());
    }

    #[test]
    fn several_slow_lanes_leave_room_for_a_newcomer() {
        let (mut destinations, mut load) = <(Rotation, Load)>::default();
        destinations.offer((0..5).map(destination));
        for n in (0..5).cycle().take(500) {
            load.remove(&destination(n));
            fill(&mut destinations, &mut load, 32);
        }
        destinations.offer([destination(5)]);
        assert_eq!(destinations.next_turn(&load, 32).map(|turn| turn.0), Some(destination(5)));
    }

    #[test]
    fn the_queue_is_bounded() {
        let mut destinations = Rotation::default();
        destinations.offer((0..PAGE - 1).map(destination));
        destinations.offer((PAGE..5 * PAGE).map(destination));
        destinations.offer([destination(9 * PAGE)]);
        assert_eq!(destinations.queue.len(), 2 * PAGE - 1);
    }
}
