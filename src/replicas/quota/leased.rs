//! The units that the store has leased to this replica, and the orders for more.
//!
//! A replica orders what its waiting calls need, and what it will use in the next tenth of a second
//! at its recent pace. Units that it does not use soon expire and go back. So an idle replica holds
//! nothing, and units are used close to the time at which the store has counted them.

use std::time::Duration;

use tokio::time::Instant;

use crate::replicas::valkey::quota::{BucketRate, LeaseResponse, Order, SLICE};
use crate::util::time::{after, seconds};

/// This is many round trips to the store, so a steady caller seldom waits for one.
const ORDER_AHEAD: Duration = Duration::from_millis(100);
/// Unused units go back after this long. It is over [`ORDER_AHEAD`], since the pace may slow.
const EXPIRE_AFTER: Duration = Duration::from_millis(150);
/// The recent pace is a mean over about this long.
const PACE_MEMORY: Duration = Duration::from_millis(250);
/// A correction waits this long for an order, so that both go in one request.
const CORRECT_WITHIN: Duration = Duration::from_millis(100);
/// A replica that got no lease asks again this soon, since others may give units back.
const ASK_AT_LEAST_EVERY: Duration = Duration::from_secs(1);
const ASK_AFTER_FAILURE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct LeasedUnits {
    available: u64,
    expires: Instant,
    /// These units do not expire, since the head of the queue waits with them for another limit.
    kept_for_head: u64,
    /// A lease that has yet to start.
    booked: Option<BookedLease>,
    /// The start of the last lease that was not free at once.
    last_late_start: Option<Instant>,
    order_state: OrderState,
    /// Units to charge or give back, and since when they have waited.
    correction: Option<(f64, Instant)>,
    /// A count of the units taken lately, and the time of that count. It decays exponentially.
    used: (f64, Instant),
    /// The store's last count of the units that it has leased to any replica.
    leased_to_all: Option<u64>,
    /// The fraction of the recent units that went to this replica.
    pub(crate) portion: f64,
}

#[derive(Clone, Copy, Debug)]
struct BookedLease {
    units: u64,
    starts: Instant,
    expires: Instant,
}

#[derive(Clone, Copy, Debug)]
enum OrderState {
    Idle,
    Placed(Order),
    Sent,
    /// No order is placed before `until`. The store could have leased units from `room_at` on.
    Refused {
        until: Instant,
        room_at: Instant,
    },
}

impl LeasedUnits {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            available: 0,
            expires: now,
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

    pub(crate) fn has(&self, units: u64) -> bool {
        self.available >= units
    }

    pub(crate) fn next_lease(&self) -> Option<Instant> {
        Some(self.booked?.starts)
    }

    /// When the next order may be placed, if the store has refused the last one.
    pub(crate) fn next_order(&self, now: Instant) -> Option<Instant> {
        match self.order_state {
            OrderState::Refused { until, .. } if now < until => Some(until),
            _ => None,
        }
    }

    /// The time until more units can be had, as far as the store has said.
    pub(crate) fn wait(&self, now: Instant) -> Duration {
        match (self.booked, self.order_state) {
            (Some(lease), _) => lease.starts - now,
            (_, OrderState::Refused { until, room_at }) if now < until => room_at - now,
            _ => Duration::ZERO,
        }
    }

    /// Whether a call that arrived at this time has had to wait for a lease to start.
    pub(crate) fn has_waited_for_lease(&self, arrived: Instant) -> bool {
        self.last_late_start > Some(arrived)
    }

    /// Starts the lease whose time has come, and gives back what has expired.
    pub(crate) fn advance(&mut self, now: Instant) {
        if let Some(lease) = self.booked.take_if(|lease| lease.starts <= now) {
            self.expire(lease.starts);
            self.available = self.available.saturating_add(lease.units);
            self.expires = lease.expires;
        }
        self.expire(now);
    }

    pub(crate) fn keep_for_head(&mut self, units: u64, now: Instant) {
        self.kept_for_head = units;
        self.advance(now);
    }

    fn expire(&mut self, now: Instant) {
        if now >= self.expires && self.available > self.kept_for_head {
            let expired = self.available - self.kept_for_head;
            self.available = self.kept_for_head;
            self.correct(-(expired as f64), now);
        }
    }

    /// Notes that a call has used `units`. Tells whether they were available.
    pub(crate) fn take(&mut self, units: u64, now: Instant) -> bool {
        self.used = (self.used_lately(now) + units as f64, now);
        self.kept_for_head = 0;
        self.available.checked_sub(units).map(|left| self.available = left).is_some()
    }

    pub(crate) fn give_back(&mut self, units: u64) {
        self.available = self.available.saturating_add(units);
        self.used.0 = (self.used.0 - units as f64).max(0.0);
    }

    /// Notes units to charge, or to give back if negative. Tells whether none were noted before.
    pub(crate) fn correct(&mut self, units: f64, now: Instant) -> bool {
        let is_first = self.correction.is_none();
        self.correction.get_or_insert((0.0, now)).0 += units;
        is_first
    }

    /// Drops the leases without giving them back, since the store counts afresh after a pause.
    pub(crate) fn drop_leases(&mut self) {
        self.available = 0;
        self.booked = None;
    }

    /// Gives back the lease that has yet to start, since its time is from another rate.
    pub(crate) fn cancel_booking(&mut self, now: Instant) {
        if let Some(lease) = self.booked.take() {
            self.correct(-(lease.units as f64), now);
        }
    }

    /// Places an order if few units are left, and tells whether it did. `needs` covers the calls
    /// that wait, and this adds the units for the calls that will come soon.
    pub(crate) fn order(&mut self, needs: Order, bucket: BucketRate, now: Instant) -> bool {
        let is_busy = matches!(self.order_state, OrderState::Placed(_) | OrderState::Sent);
        if is_busy || self.booked.is_some() || self.next_order(now).is_some() {
            return false;
        }
        let slice = (bucket.per_second * SLICE.as_secs_f64()) as u64;
        let soon = (self.used_lately(now) * ORDER_AHEAD.div_duration_f64(PACE_MEMORY)) as u64;
        // Too few units for one call are not worth ordering, since they would only expire.
        let ahead = if soon.min(slice) >= needs.need { soon.min(slice) } else { 0 };
        let enough = needs.want.min(slice.max(needs.need)).saturating_add(ahead.div_ceil(4));
        if self.available >= enough {
            return false;
        }
        let want = needs.want.saturating_add(ahead + ahead / 4).saturating_sub(self.available);
        self.order_state = OrderState::Placed(Order { want, ..needs });
        true
    }

    /// When to send the next request to the store, or to look for expired units. `None` if never.
    pub(crate) fn next_action(&self, now: Instant) -> Option<Instant> {
        let to_send = match self.order_state {
            OrderState::Placed(_) => Some(now),
            _ => self.correction.map(|(_, since)| after(since, CORRECT_WITHIN)),
        };
        // Units that are kept for the head are checked again later, since the head may leave.
        let expiry = if now < self.expires { self.expires } else { after(now, EXPIRE_AFTER) };
        let expiry = (self.available > 0).then_some(expiry);
        [to_send, expiry, self.next_lease()].into_iter().flatten().min()
    }

    /// Gives the order and the correction for a round trip.
    pub(crate) fn send(&mut self) -> (Option<Order>, f64) {
        let correction = self.correction.take().map_or(0.0, |(units, _)| units);
        let OrderState::Placed(order) = self.order_state else { return (None, correction) };
        self.order_state = OrderState::Sent;
        (Some(order), correction)
    }

    /// Takes the store's answer. Gives the units that other replicas have leased since the last.
    pub(crate) fn receive(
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
                Some(BookedLease { units, starts, expires: after(starts, length + EXPIRE_AFTER) });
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
    pub(crate) fn fail(&mut self, now: Instant) {
        self.order_state =
            OrderState::Refused { until: after(now, ASK_AFTER_FAILURE), room_at: now };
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
    const ONE_CALL: Order = Order { need: 1, want: 1, max_wait: Duration::from_secs(1) };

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
            if leases.order(Order { want: u64::from(!had_one), ..ONE_CALL }, BUCKET, now) {
                let units = leases.send().0.unwrap().want;
                leases.receive(&LeaseResponse { units, ..LeaseResponse::default() }, BUCKET, now);
                orders += 1;
            }
        }
        assert!(orders < 150, "{orders} orders");
        assert!(waits <= 2, "{waits} waits");
    }

    #[test]
    fn a_rare_caller_orders_nothing_ahead() {
        let now = Instant::now();
        let mut leases = holding(1, Duration::ZERO, now);
        leases.advance(now);
        assert!(leases.take(1, now));
        assert!(!leases.order(Order { want: 0, ..ONE_CALL }, BUCKET, now));
    }

    #[test]
    fn there_is_one_order_at_a_time_and_none_while_a_lease_is_booked() {
        let now = Instant::now();
        let mut leases = LeasedUnits::new(now);
        assert!(!leases.take(1, now));
        assert!(leases.order(ONE_CALL, BUCKET, now));
        assert!(!leases.order(ONE_CALL, BUCKET, now));
        assert_eq!(leases.next_action(now), Some(now));
        assert!(leases.send().0.is_some());
        assert!(!leases.order(ONE_CALL, BUCKET, now));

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
            leases.order(Order { want: 7, ..ONE_CALL }, BUCKET, now);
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
        assert_eq!(leases.next_order(later), Some(later + ASK_AFTER_FAILURE));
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
        assert!(late.has_waited_for_lease(now + MS * 99));
        assert!(!late.has_waited_for_lease(now + MS * 100));
    }

    #[test]
    fn available_units_are_checked_when_they_expire_and_again_while_the_head_keeps_them() {
        let now = Instant::now();
        let mut leases = holding(10, Duration::ZERO, now);
        let expires = now + MS + EXPIRE_AFTER;
        leases.keep_for_head(10, now);
        assert_eq!(leases.next_action(now), Some(expires));
        leases.advance(expires);
        assert_eq!(leases.next_action(expires), Some(expires + EXPIRE_AFTER));
    }

    #[test]
    fn its_portion_moves_a_quarter_of_the_way_to_its_share_of_the_latest_leases() {
        let now = Instant::now();
        let mut leases = holding(10, Duration::ZERO, now);
        let mut receive = |units, leased| {
            let response = LeaseResponse { units, leased, ..LeaseResponse::default() };
            (leases.receive(&response, BUCKET, now), leases.portion)
        };
        assert_eq!(receive(0, 50), (50, 1.0));
        assert_eq!(receive(10, 90), (30, 0.8125));
        assert_eq!(receive(10, 110), (10, 0.734_375));
    }
}
