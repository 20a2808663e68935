use super::*;

const MS: fn(u64) -> Duration = Duration::from_millis;

struct Bench {
    adaptive: AdaptiveRate,
    now: Instant,
    sent: u64,
}

impl Bench {
    fn at(rate: f64) -> Self {
        Self { adaptive: AdaptiveRate { rate, ..Default::default() }, now: Instant::now(), sent: 0 }
    }

    fn send(&mut self, after: Duration) -> RatePermit {
        (self.now, self.sent) = (self.now + after, self.sent + 1);
        let permit = RatePermit { at: self.now, number: self.sent, was_held_back: true };
        self.adaptive.sent(&permit);
        permit
    }

    /// Successes that do not test the rate.
    fn succeed(&mut self, count: u32, gap: Duration) {
        for _ in 0..count {
            let permit = self.send(gap);
            self.adaptive.passed(&permit, None, self.now);
        }
    }

    fn throttle(&mut self, after: Duration, asked: Option<Duration>) -> Duration {
        let permit = self.send(after);
        self.adaptive.throttled(&permit, self.adaptive.rate, asked, self.now)
    }

    /// The rate after one success at it, which took this long.
    fn grown(&mut self, latency: Duration) -> f64 {
        let permit = self.send(MS(1));
        self.adaptive.passed(&permit, Some(self.adaptive.rate), self.now + latency);
        self.adaptive.rate
    }
}

#[track_caller]
fn assert_near(rate: f64, expected: f64) {
    assert!((rate / expected - 1.0).abs() < 0.03, "{rate} is not {expected}");
}

#[test]
fn a_distant_server_is_approached_more_slowly() {
    let grown = |rate, latency| Bench::at(rate).grown(MS(latency));
    assert_eq!([grown(20.0, 200), grown(50.0, 1), grown(50.0, 200)], [21.0, 51.0, 50.5]);
    assert_eq!(grown(1000.0, 200), 1000.25);
}

#[test]
fn one_overshoot_is_one_cut_to_what_got_through() {
    let mut bench = Bench::at(200.0);
    bench.succeed(200, MS(10));
    let in_flight = [(); 3].map(|()| bench.send(MS(10)));
    for permit in in_flight {
        bench.adaptive.throttled(&permit, bench.adaptive.rate, Some(SECOND), bench.now);
    }
    assert_near(bench.adaptive.rate, 95.0);
}

#[test]
fn a_long_window_is_measured_from_its_busy_time_and_its_run() {
    let mut bench = Bench::at(2.0);
    // An hour of light traffic says nothing of the quota.
    bench.succeed(360, MS(10_000));
    bench.succeed(60, MS(500));
    let (mut pause, start) = (bench.throttle(MS(500), None), bench.now);
    let mut probes = 0;
    while bench.now + pause < start + MS(30_000) {
        (pause, probes) = (bench.throttle(pause, None), probes + 1);
    }
    assert_eq!(probes, 12);
    assert!((0.9..1.05).contains(&bench.adaptive.rate), "{}", bench.adaptive.rate);
}

#[test]
fn a_run_cuts_no_further_than_its_floor_however_long_it_is() {
    let mut bench = Bench::at(START);
    for expected in [5.0, 1.25] {
        for _ in 0..30 {
            bench.throttle(MS(1000), None);
        }
        assert_near(bench.adaptive.rate, expected);
        bench.succeed(1, MS(1000));
    }
}

#[test]
fn a_429_after_a_quiet_time_starts_a_new_run() {
    let mut bench = Bench::at(START);
    bench.throttle(MS(0), None);
    assert_eq!(bench.throttle(MS(3_600_000), None), DEFAULT_PAUSE);
}

#[test]
fn recovery_is_slow_at_first_and_then_quicker() {
    let mut bench = Bench::at(START);
    bench.throttle(MS(0), None);
    let mut growth = || {
        let before = bench.adaptive.rate;
        (0..50).map(|_| bench.grown(MS(1))).last().unwrap() / before
    };
    let growths = [(); 4].map(|()| growth());
    assert_near(growths[0], 1.05);
    assert!(growths[3] > 1.15, "{growths:?}");
}

#[test]
fn a_queue_is_expected_to_move_faster_while_the_rate_grows() {
    let Forecast { least, most } = AdaptiveRate::time_while_growing(MS(50_000));
    // ln(1 + 50), and 4 * ln(1 + 50 / 4)
    assert_eq!([least.as_millis(), most.as_millis()], [3931, 10_410]);
}

#[test]
fn an_advertised_quota_raises_the_rate_only_before_the_first_429() {
    let mut bench = Bench::at(START);
    bench.adaptive.start_from(100.0);
    assert_eq!((bench.adaptive.rate, bench.adaptive.has_learned()), (100.0, true));
    bench.throttle(MS(0), None);
    bench.adaptive.start_from(100.0);
    assert_eq!(bench.adaptive.rate, 5.0);
}

#[test]
fn a_cut_is_forgotten_after_five_minutes_in_which_calls_hardly_waited() {
    // 30 successes use under a tenth of that time, and 300 use more.
    for (successes, seconds, was_held_back, is_forgotten) in [
        (30, 301, false, true),
        (30, 299, false, false),
        (30, 301, true, false),
        (300, 301, false, false),
    ] {
        let mut bench = Bench::at(START);
        bench.throttle(MS(0), None);
        (0..successes).for_each(|_| _ = bench.grown(MS(1)));
        let at = bench.now + SECOND * seconds;
        bench.adaptive.sent(&RatePermit { at, number: 999, was_held_back });
        assert_eq!(bench.adaptive.was_throttled(), !is_forgotten, "{successes} in {seconds} s");
    }
}

#[test]
fn a_step_of_the_recovery_takes_5_seconds_at_a_high_rate() {
    let mut bench = Bench::at(START);
    bench.throttle(MS(0), None);
    bench.adaptive.rate = 1000.0;
    assert_near(bench.grown(MS(1)) - 1000.0, 1000.0 * CUT / 5000.0);
}

#[test]
fn a_probe_has_a_little_more_than_a_round_trip_to_be_answered() {
    let mut bench = Bench::at(START);
    let [first, in_flight] = [(); 2].map(|()| bench.send(MS(1)));
    bench.adaptive.throttled(&first, START, None, first.at + MS(400));
    bench.adaptive.passed(&in_flight, None, first.at + MS(400));
    let probe = bench.send(MS(650));
    assert_eq!(bench.adaptive.next_probe(), Some(probe.at + MS(500)));
}

#[test]
fn what_got_through_is_measured_from_the_end_of_the_last_run() {
    let mut bench = Bench::at(200.0);
    bench.succeed(400, MS(5));
    bench.throttle(MS(5), Some(SECOND));
    bench.succeed(1, MS(1000));
    bench.succeed(100, MS(20));
    bench.throttle(MS(20), Some(SECOND));
    assert_near(bench.adaptive.rate, 50.0 * 0.95);
    assert!(bench.adaptive.log.0.iter().all(|permit| permit.number > 401));
}

#[test]
fn the_log_of_permits_stays_small() {
    let mut bench = Bench::at(START);
    bench.succeed(20, MS(10));
    assert_eq!(bench.adaptive.log.0.len(), 2);
    bench.succeed(1000, MS(1000));
    bench.adaptive.log.start_at(&RatePermit { at: bench.now, number: 0, was_held_back: false });
    assert_eq!(bench.adaptive.log.0.len(), SendLog::CAPACITY);
}
