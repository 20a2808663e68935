use std::time::SystemTime;

use super::*;
use crate::limit::{RateLimit, Rule};
use crate::util::testing::headers;

const MS: fn(u64) -> Duration = Duration::from_millis;
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// A pacer and its clock. All times are in milliseconds since it was made.
struct Bench {
    pacer: Pacer,
    limit: Pace,
    start: Instant,
    now: Instant,
}

impl Bench {
    fn new(limit: RateLimit) -> Self {
        let start = Instant::now();
        let Rule::Rate(limit) = limit.resolve(MAX_PAUSE).rule else { panic!("not a rate") };
        Self { pacer: Pacer::default(), limit, start, now: start }
    }

    fn millis(&self, instant: Instant) -> u128 {
        (instant - self.start).as_millis()
    }

    /// Waits for a permit. The timer fires `late` milliseconds too late.
    fn permit(&mut self, arrived: Instant, late: u64) -> RatePermit {
        self.pacer.take(&self.limit, arrived, self.now).unwrap_or_else(|| {
            self.now = self.pacer.next(&self.limit, self.now) + MS(late);
            self.pacer.take(&self.limit, arrived, self.now).unwrap()
        })
    }

    /// When each of `N` calls that arrive now may go.
    fn queue<const N: usize>(&mut self, late: u64) -> [u128; N] {
        let arrived = self.now;
        [(); N].map(|()| self.permit(arrived, late).at).map(|at| self.millis(at))
    }

    /// Makes a call whose answer comes at once. True if that paused the partition.
    fn call(&mut self, signal: Signal, rate_limit_header: &str) -> bool {
        let permit = self.permit(self.now, 0);
        self.answer(&permit, signal, rate_limit_header);
        self.pacer.paused_until > Some(self.now)
    }

    fn answer(&mut self, permit: &RatePermit, signal: Signal, rate_limit_header: &str) {
        let headers = headers(&[("ratelimit", rate_limit_header)]);
        let quota = Quota::parse(&headers, false, SystemTime::now());
        self.pacer.record(&self.limit, permit, signal, quota.as_ref(), self.now);
    }
}

fn throttled_for(millis: u64) -> Signal {
    Signal::Throttled { retry_after: Some(MS(millis)) }
}

#[test]
fn only_a_little_lateness_is_made_up_for() {
    assert_eq!(Bench::new(RateLimit::per_second(10)).queue(2), [0, 102, 202, 302]);
    assert_eq!(Bench::new(RateLimit::per_second(10)).queue(25), [0, 125, 245, 365]);
}

#[test]
fn the_estimate_is_when_a_queued_call_goes() {
    for (burst, signal) in [(1, Signal::Passed), (3, Signal::Passed), (3, throttled_for(2000))] {
        let mut bench = Bench::new(RateLimit::per_second(10).burst(burst));
        bench.call(signal, "");
        let estimates = [0, 1, 2, 3, 4]
            .map(|ahead| bench.now + bench.pacer.forecast(&bench.limit, ahead, bench.now).most);
        assert_eq!(estimates.map(|at| bench.millis(at)), bench.queue(0), "{burst}, {signal:?}");
    }
}

#[test]
fn only_the_latest_permit_can_be_given_back() {
    let mut bench = Bench::new(RateLimit::per_second(10));
    let [first, second] = [(); 2].map(|()| bench.permit(bench.start, 0));
    bench.pacer.give_back(&first);
    assert_eq!(bench.millis(bench.pacer.next(&bench.limit, bench.now)), 200);
    bench.pacer.give_back(&second);
    assert_eq!(bench.pacer.permits_taken, 1);
    assert_eq!(bench.queue(0), [100, 200]);
}

#[test]
fn a_pause_is_as_long_as_the_server_asks_and_ends_without_a_burst() {
    let unexplained = Signal::Throttled { retry_after: None };
    for (signal, header, pause) in [
        (throttled_for(2000), "a;r=0;t=9", 2000),
        (throttled_for(u64::MAX), "", 60_000),
        (unexplained, "a;r=0;t=9", 9000),
        (unexplained, "a;r=1;t=9", 250),
        (Signal::Passed, "a;r=0;t=9", 9000),
    ] {
        let mut bench = Bench::new(RateLimit::per_second(10).burst(5));
        assert!(bench.call(signal, header));
        assert_eq!(bench.queue(0), [pause, pause + 100], "{signal:?}, {header}");
    }
    assert!(!Bench::new(RateLimit::per_second(10)).call(Signal::Neutral, "a;r=1;t=9"));
}

#[test]
fn a_later_answer_cannot_shorten_a_pause() {
    let mut bench = Bench::new(RateLimit::per_second(10).burst(2));
    let in_flight = bench.permit(bench.start, 0);
    bench.call(throttled_for(2000), "");
    bench.pacer.record(&bench.limit, &in_flight, throttled_for(10), None, bench.now);
    assert_eq!(bench.queue(0), [2000]);
}

#[test]
fn it_may_be_forgotten_once_it_holds_nothing_back() {
    for (signal, until) in [(Signal::Passed, 100), (throttled_for(2000), 2000)] {
        let mut bench = Bench::new(RateLimit::per_second(10));
        assert!(!bench.pacer.is_holding_back(bench.now));
        bench.call(signal, "");
        let holds = [until - 1, until].map(|at| bench.pacer.is_holding_back(bench.start + MS(at)));
        assert_eq!(holds, [true, false]);
    }
}

#[test]
fn a_fixed_pace_learns_only_from_throttling() {
    let learns = |limit| {
        let Bench { limit, .. } = Bench::new(limit);
        [Signal::Passed, Signal::Neutral, throttled_for(0)].map(|signal| signal.matters_to(&limit))
    };
    assert_eq!(learns(RateLimit::per_second(10)), [false, false, true]);
    assert_eq!(learns(RateLimit::adaptive()), [true; 3]);
}

#[test]
fn an_adaptive_pace_follows_the_answers() {
    for (signal, header, interval) in [
        // The first call was not held back, so only the other two add to the 20 a second.
        (Signal::Passed, "", 1000 / 22),
        (Signal::Neutral, "", 1000 / 20),
        (Signal::Neutral, "a;r=1;t=2", 1052),
        (Signal::Neutral, "a;r=4999;t=3600", 1000 / 20),
        (throttled_for(0), "", 200),
    ] {
        let mut bench = Bench::new(RateLimit::adaptive());
        for _ in 0..3 {
            bench.call(signal, header);
        }
        let learned = bench.pacer.interval(&bench.limit, bench.now);
        assert_eq!(learned.as_millis(), interval, "{signal:?}, {header}");
    }
}

#[test]
fn what_is_left_of_a_long_quota_goes_at_once_less_what_is_in_flight() {
    let mut bench = Bench::new(RateLimit::adaptive());
    let [first, _in_flight] = [(); 2].map(|()| bench.permit(bench.start, 0));
    bench.answer(&first, Signal::Neutral, "a;r=3;t=40");
    assert_eq!(bench.queue(0), [100, 150, 40_050, 40_100, 40_150, 40_200, 41_050]);
}

#[test]
fn a_reset_beyond_the_longest_pause_is_probed_with_one_request() {
    let mut bench = Bench::new(RateLimit::adaptive());
    bench.call(Signal::Neutral, "a;r=2;t=3600");
    assert_eq!(bench.queue(0), [50, 100, 60_000, 61_000]);
}

#[test]
fn a_burst_at_a_slow_pace_does_not_stall_a_faster_one() {
    let mut bench = Bench::new(RateLimit::adaptive().burst(4));
    bench.call(Signal::Neutral, "a;r=1;t=2");
    assert_eq!(bench.queue(0), [0, 0, 0]);
    let last = RatePermit { at: bench.now, number: 4, was_held_back: false };
    bench.answer(&last, Signal::Neutral, "a;r=199;t=2");
    assert_eq!(bench.queue(0), [10, 21]);
}

#[test]
fn a_drop_in_the_pace_grants_no_new_burst() {
    let mut bench = Bench::new(RateLimit::adaptive().burst(3));
    assert_eq!(bench.queue(0), [0, 0]);
    bench.call(Signal::Passed, "a;r=1;t=2");
    assert_eq!(bench.queue(0), [1052, 2105]);
}

#[test]
fn calls_that_are_ahead_count_against_a_long_quota() {
    let mut bench = Bench::new(RateLimit::adaptive());
    bench.call(Signal::Passed, "");
    bench.call(Signal::Passed, "a;r=5;t=30");
    let least = |ahead| bench.pacer.forecast(&bench.limit, ahead, bench.now).least;
    assert!(least(4) < MS(1000));
    assert_eq!(least(5), MS(30_000));
}

#[test]
fn permits_that_are_given_back_in_a_row_do_not_erase_an_earlier_one() {
    let mut bench = Bench::new(RateLimit::per_second(1).burst(3));
    let [_, second, third] = [(); 3].map(|()| bench.permit(bench.now, 0));
    bench.pacer.give_back(&third);
    bench.pacer.give_back(&second);
    let [.., last] = bench.queue::<3>(0);
    assert!(last >= 1000, "{last}");
}

#[test]
fn a_fixed_rate_pauses_for_the_same_time_however_many_429s_came_before() {
    let mut bench = Bench::new(RateLimit::per_second(1000));
    for _ in 0..20 {
        bench.call(Signal::Throttled { retry_after: None }, "");
        assert_eq!(bench.pacer.paused_until, Some(bench.now + DEFAULT_PAUSE));
    }
}
