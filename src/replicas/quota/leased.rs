//! The units that the store has leased to this replica, and the orders for more.
//!
//! A replica orders what its waiting calls need, and what it will use in the next tenth of a second
//! at its recent pace. Units that it does not use soon lapse and go back. So an idle replica holds
//! nothing, and units are used close to the time at which the store has counted them.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use crate::state::valkey::quota::{BucketRate, LeaseResponse, Order, SLICE};
use crate::util::time::{after, seconds};

const ORDER_AHEAD: Duration = Duration::from_millis(100);
const LAPSE_AFTER: Duration = Duration::from_millis(150);
/// The recent pace is a mean over about this long.
const PACE_MEMORY: Duration = Duration::from_millis(250);
/// A correction waits this long for an order, so that both go in one request.
const CORRECT_WITHIN: Duration = Duration::from_millis(100);
/// A replica that got no lease asks again this soon, since others may give units back.
const ASK_AT_LEAST_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct LeasedUnits {
    in_hand: u64,
    lapses: Instant,
    /// These do not lapse, since the head of the queue waits with them for another limit.
    kept_for_head: u64,
    /// A lease that has yet to start.
    booked: Option<BookedLease>,
    /// The start of the last lease that was not free at once.
    last_late_start: Option<Instant>,
    order_state: OrderState,
    /// Units to charge or give back, and since when they have waited.
    correction: Option<(f64, Instant)>,
    /// The units taken lately, fading from that time on.
    used: (f64, Instant),
    /// The store's count of all units leased, and the part of them that lately went to this
    /// replica.
    leased_to_all: Option<u64>,
    portion: f64,
}

#[derive(Clone, Copy, Debug)]
struct BookedLease {
    units: u64,
    starts: Instant,
    lapses: Instant,
}

#[derive(Clone, Copy, Debug)]
enum OrderState {
    Idle,
    Placed(Order),
    Sent,
    /// No order is taken `until` then. The store could have leased units from `room_at`.
    Refused {
        until: Instant,
        room_at: Instant,
    },
}

/// What the calls need.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// The units of the first call.
    pub(super) need: u64,
    /// The units of all calls that wait.
    pub(super) waiting: u64,
    pub(super) max_wait: Duration,
}

impl LeasedUnits {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            in_hand: 0,
            lapses: now,
            kept_for_head: 0,
            booked: None,
            last_late_start: None,
            order_state: OrderState::Idle,
            correction: None,
            used: (0.0, now),
            leased_to_all: None,
            portion: 1.0,
        }
    }

    pub(super) fn has(&self, units: u64) -> bool {
        self.in_hand >= units
    }

    pub(super) fn next_lease(&self) -> Option<Instant> {
        Some(self.booked?.starts)
    }

    /// When an order will be taken again, if none is now.
    pub(super) fn next_order(&self, now: Instant) -> Option<Instant> {
        match self.order_state {
            OrderState::Refused { until, .. } if now < until => Some(until),
            _ => None,
        }
    }

    /// The time until more units can be had, as far as the store has said.
    pub(super) fn wait(&self, now: Instant) -> Duration {
        match (self.booked, self.order_state) {
            (Some(lease), _) => lease.starts - now,
            (_, OrderState::Refused { until, room_at }) if now < until => room_at - now,
            _ => Duration::ZERO,
        }
    }

    pub(super) fn portion(&self) -> f64 {
        self.portion
    }

    pub(super) fn has_waited_for_lease(&self, arrived: Instant) -> bool {
        self.last_late_start > Some(arrived)
    }

    /// Starts the lease whose time has come, and gives back what has lapsed.
    pub(super) fn advance(&mut self, now: Instant) {
        if let Some(lease) = self.booked.take_if(|lease| lease.starts <= now) {
            self.lapse(lease.starts);
            self.in_hand = self.in_hand.saturating_add(lease.units);
            self.lapses = lease.lapses;
        }
        self.lapse(now);
    }

    pub(super) fn keep_for_head(&mut self, units: u64, now: Instant) {
        self.kept_for_head = units;
        self.advance(now);
    }

    fn lapse(&mut self, now: Instant) {
        if now >= self.lapses && self.in_hand > self.kept_for_head {
            let lapsed = mem::replace(&mut self.in_hand, self.kept_for_head) - self.kept_for_head;
            self.correct(-(lapsed as f64), now);
        }
    }

    /// Notes that a call has used `units`. Tells whether they were in hand.
    pub(super) fn take(&mut self, units: u64, now: Instant) -> bool {
        self.used = (self.used_lately(now) + units as f64, now);
        self.kept_for_head = 0;
        self.in_hand.checked_sub(units).map(|left| self.in_hand = left).is_some()
    }

    pub(super) fn give_back(&mut self, units: u64) {
        self.in_hand = self.in_hand.saturating_add(units);
        self.used.0 = (self.used.0 - units as f64).max(0.0);
    }

    /// Notes units to charge, or to give back if negative. Tells whether none were noted before.
    pub(super) fn correct(&mut self, units: f64, now: Instant) -> bool {
        let is_first = self.correction.is_none();
        self.correction.get_or_insert((0.0, now)).0 += units;
        is_first
    }

    /// After a pause, the store counts afresh.
    pub(super) fn drop_leases(&mut self) {
        self.in_hand = 0;
        self.booked = None;
    }

    /// Gives back the lease that has yet to start, since its time is from another rate.
    pub(super) fn cancel_booking(&mut self, now: Instant) {
        if let Some(lease) = self.booked.take() {
            self.correct(-(lease.units as f64), now);
        }
    }

    /// Places an order if few units are left. Tells whether it did.
    pub(super) fn order(&mut self, needs: Needs, bucket: BucketRate, now: Instant) -> bool {
        let is_busy = matches!(self.order_state, OrderState::Placed(_) | OrderState::Sent);
        if is_busy || self.booked.is_some() || self.next_order(now).is_some() {
            return false;
        }
        let slice = (bucket.per_second * SLICE.as_secs_f64()) as u64;
        let soon = (self.used_lately(now) * ORDER_AHEAD.div_duration_f64(PACE_MEMORY)) as u64;
        // Less than a call's need would only lapse.
        let ahead = Some(soon.min(slice)).filter(|&units| units >= needs.need).unwrap_or(0);
        let lowest = needs.waiting.min(slice.max(needs.need)).saturating_add(ahead.div_ceil(4));
        if self.in_hand >= lowest {
            return false;
        }
        let want = needs.waiting.saturating_add(ahead + ahead / 4).saturating_sub(self.in_hand);
        self.order_state =
            OrderState::Placed(Order { need: needs.need, want, max_wait: needs.max_wait });
        true
    }

    /// When to send the next request to the store, or to look for lapsed units. `None` if never.
    pub(super) fn next_action(&self, now: Instant) -> Option<Instant> {
        let to_send = match self.order_state {
            OrderState::Placed(_) => Some(now),
            _ => self.correction.map(|(_, since)| after(since, CORRECT_WITHIN)),
        };
        // What is kept for the head is looked at again, since the head may leave.
        let lapse = if now < self.lapses { self.lapses } else { after(now, LAPSE_AFTER) };
        let lapse = (self.in_hand > 0).then_some(lapse);
        [to_send, lapse, self.next_lease()].into_iter().flatten().min()
    }

    /// Gives the order and the correction for a round trip.
    pub(super) fn send(&mut self) -> (Option<Order>, f64) {
        let correction = self.correction.take().map_or(0.0, |(units, _)| units);
        let OrderState::Placed(order) = self.order_state else { return (None, correction) };
        self.order_state = OrderState::Sent;
        (Some(order), correction)
    }

    /// Takes the store's answer. Gives the units that other replicas have leased since the last.
    pub(super) fn receive(
        &mut self,
        response: &LeaseResponse,
        bucket: BucketRate,
        now: Instant,
    ) -> u64 {
        let units = response.units;
        let starts = after(now, response.wait);
        if !response.paused_for.is_zero() {
            self.drop_leases();
        }
        if units > 0 {
            let length = seconds(units as f64 / bucket.per_second).min(SLICE);
            self.booked =
                Some(BookedLease { units, starts, lapses: after(starts, length + LAPSE_AFTER) });
            self.last_late_start = self.last_late_start.max((starts > now).then_some(starts));
            self.order_state = OrderState::Idle;
        } else if matches!(self.order_state, OrderState::Sent) {
            let until = after(now, response.again.min(ASK_AT_LEAST_EVERY));
            self.order_state = OrderState::Refused { until, room_at: starts };
        }
        let before = self.leased_to_all.replace(response.leased).unwrap_or(response.leased);
        let theirs = response.leased.saturating_sub(before).saturating_sub(units);
        if units > 0 {
            self.portion += (units as f64 / (units as f64 + theirs as f64) - self.portion) / 4.0;
        }
        theirs
    }

    /// The store has not answered. Corrections are dropped, as it may have applied them.
    pub(super) fn fail(&mut self, now: Instant) {
        self.order_state = OrderState::Refused { until: after(now, RETRY_AFTER), room_at: now };
    }

    fn used_lately(&self, now: Instant) -> f64 {
        let (units, at) = self.used;
        units * (-(now - at).div_duration_f64(PACE_MEMORY)).exp()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);
    const BUCKET: BucketRate = BucketRate { per_second: 10_000.0, burst: 1.0 };
    const ONE_CALL: Needs = Needs { need: 1, waiting: 1, max_wait: Duration::from_secs(1) };

    fn holding(units: u64, wait: Duration, now: Instant) -> LeasedUnits {
        let mut leases = LeasedUnits::new(now);
        leases.receive(&LeaseResponse { units, wait, ..LeaseResponse::default() }, BUCKET, now);
        leases
    }

    #[test]
    fn a_lease_is_of_use_only_around_its_time_and_then_goes_back() {
        let now = Instant::now();
        let mut leases = holding(5, MS * 100, now);
        let has_at = [99, 100, 250, 251].map(|millis| {
            leases.advance(now + MS * millis);
            leases.has(1)
        });
        assert_eq!(has_at, [false, true, true, false]);
        assert_eq!(leases.send(), (None, -5.0));
        assert_eq!(leases.next_action(now), None);
    }

    #[test]
    fn the_head_keeps_its_units_while_it_waits_for_another_limit() {
        let now = Instant::now();
        let mut leases = holding(5, Duration::ZERO, now);
        leases.keep_for_head(2, now + MS * 900);
        assert_eq!((leases.has(2), leases.send().1), (true, -3.0));
    }

    #[test]
    fn a_steady_caller_orders_in_time_and_seldom() {
        let start = Instant::now();
        let (mut leases, mut orders, mut waits) = (LeasedUnits::new(start), 0, 0);
        for now in (0..10_000).map(|call| start + MS * call) {
            leases.advance(now);
            let had_one = leases.take(1, now);
            waits += u32::from(!had_one);
            if leases.order(Needs { waiting: u64::from(!had_one), ..ONE_CALL }, BUCKET, now) {
                let units = leases.send().0.unwrap().want;
                leases.receive(&LeaseResponse { units, ..LeaseResponse::default() }, BUCKET, now);
                orders += 1;
            }
        }
        assert!(orders < 150 && waits <= 2, "{orders} orders, {waits} waits");
    }

    #[test]
    fn a_rare_caller_orders_nothing_ahead() {
        let now = Instant::now();
        let mut leases = holding(1, Duration::ZERO, now);
        leases.advance(now);
        assert!(leases.take(1, now));
        assert!(!leases.order(Needs { waiting: 0, ..ONE_CALL }, BUCKET, now));
    }

    #[test]
    fn there_is_one_order_at_a_time_and_none_while_a_lease_is_booked() {
        let now = Instant::now();
        let mut leases = LeasedUnits::new(now);
        assert!(!leases.take(1, now));
        assert!(leases.order(ONE_CALL, BUCKET, now) && !leases.order(ONE_CALL, BUCKET, now));
        assert_eq!(leases.next_action(now), Some(now));
        assert!(leases.send().0.is_some() && !leases.order(ONE_CALL, BUCKET, now));

        let mut leases = holding(5, MS * 100, now);
        assert!(!leases.order(ONE_CALL, BUCKET, now));
        assert_eq!((leases.next_action(now), leases.wait(now)), (Some(now + MS * 100), MS * 100));
    }

    #[test]
    fn an_order_is_for_the_waiting_calls_and_a_quarter_more_than_a_slice_at_most() {
        let now = Instant::now();
        for (used, ahead) in [(100, 50), (100_000, 250 + 62)] {
            let mut leases = LeasedUnits::new(now);
            leases.take(used + 1000, now);
            leases.give_back(1000);
            assert!(leases.has(1000));
            leases.drop_leases();
            leases.order(Needs { waiting: 7, ..ONE_CALL }, BUCKET, now);
            assert_eq!(leases.send().0.unwrap().want, 7 + ahead);
        }
    }

    #[test]
    fn after_a_refusal_or_a_failure_the_store_is_asked_again_within_a_second() {
        let now = Instant::now();
        let mut leases = LeasedUnits::new(now);
        leases.order(ONE_CALL, BUCKET, now);
        leases.send();
        let refusal =
            LeaseResponse { wait: MS * 9000, again: MS * 8000, ..LeaseResponse::default() };
        leases.receive(&refusal, BUCKET, now);
        assert_eq!((leases.next_order(now), leases.wait(now)), (Some(now + MS * 1000), MS * 9000));
        assert!(!leases.order(ONE_CALL, BUCKET, now));

        let later = now + MS * 1000;
        assert_eq!((leases.next_order(later), leases.wait(later)), (None, Duration::ZERO));
        leases.fail(later);
        assert_eq!(leases.next_order(later), Some(later + RETRY_AFTER));
    }

    #[test]
    fn a_new_rate_gives_a_booking_back_and_a_pause_drops_it() {
        let now = Instant::now();
        let mut leases = holding(5, MS * 100, now);
        leases.cancel_booking(now);
        assert_eq!((leases.next_lease(), leases.send().1), (None, -5.0));

        let mut leases = holding(5, MS * 100, now);
        leases.receive(&LeaseResponse { paused_for: MS, ..LeaseResponse::default() }, BUCKET, now);
        assert_eq!((leases.next_lease(), leases.send().1), (None, 0.0));
    }

    #[test]
    fn only_a_lease_that_starts_later_has_made_a_call_wait() {
        let now = Instant::now();
        assert!(!holding(5, Duration::ZERO, now + MS).has_waited_for_lease(now));
        let late = holding(5, MS * 100, now);
        assert_eq!([99, 100].map(|it| late.has_waited_for_lease(now + MS * it)), [true, false]);
    }

    #[test]
    fn units_in_hand_are_looked_at_when_they_lapse_and_again_while_the_head_keeps_them() {
        let now = Instant::now();
        let mut leases = holding(10, Duration::ZERO, now);
        let lapses = now + MS + LAPSE_AFTER;
        leases.keep_for_head(10, now);
        assert_eq!(leases.next_action(now), Some(lapses));
        leases.advance(lapses);
        assert_eq!(leases.next_action(lapses), Some(lapses + LAPSE_AFTER));
    }

    #[test]
    fn its_portion_moves_a_quarter_of_the_way_to_its_share_of_the_latest_leases() {
        let now = Instant::now();
        let mut leases = holding(10, Duration::ZERO, now);
        let mut receive = |units, leased| {
            let response = LeaseResponse { units, leased, ..LeaseResponse::default() };
            (leases.receive(&response, BUCKET, now), leases.portion())
        };
        assert_eq!(
            [receive(0, 50), receive(10, 90), receive(10, 110)],
            [(50, 1.0), (30, 0.8125), (10, 0.734_375)]
        );
    }
}
