use std::time::SystemTime;

use super::*;
use crate::util::testing::headers;

const SECS: fn(u64) -> Duration = Duration::from_secs;
const PACE: Pace =
    Pace { interval: None, burst: 1, max_pause: Duration::from_secs(60), is_bucket: false };
const THROTTLED: Signal = Signal::Throttled { retry_after: None };
/// The forecast for a backlog of 8 s, once the rate has stopped growing exponentially.
const STEADY: Forecast = Forecast { least: Duration::from_secs(4), most: Duration::from_secs(8) };

impl Learned {
    /// Sends a request and takes its answer, which may have a quota with this `window`.
    fn call(&mut self, permit: RatePermit, signal: Signal, window: &str) -> Option<Duration> {
        let headers = headers(&[("ratelimit", &format!("\"api\";{window}"))]);
        let quota = Quota::parse(&headers, false, SystemTime::now());
        let asked = quota.as_ref().and_then(Quota::exhausted_for);
        self.sent(&permit);
        self.record(&PACE, &permit, signal, quota.as_ref(), asked, permit.at)
    }
}

fn first_permit(was_held_back: bool) -> RatePermit {
    RatePermit { at: Instant::now(), number: 1, was_held_back }
}

#[test]
fn a_429_that_the_headers_do_not_explain_lowers_the_advertised_rate() {
    let permit = first_permit(true);
    let mut learned = Learned::default();
    assert!(!learned.adaptive.has_learned());
    learned.call(permit, Signal::Passed, "r=99;t=1");
    assert_eq!(learned.rate(&PACE, permit.at), 95.0);
    assert_eq!(learned.time_to_serve(SECS(8), permit.at), STEADY);

    learned.call(RatePermit { number: 2, ..permit }, THROTTLED, "r=98;t=1");
    assert_eq!(learned.rate(&PACE, permit.at), 5.0);
    assert!(learned.adaptive.has_learned());
}

#[test]
fn a_429_for_a_long_quota_waits_for_the_reset_and_leaves_the_rate() {
    let permit = first_permit(true);
    let mut learned = Learned::default();
    assert_eq!(learned.call(permit, THROTTLED, "r=0;t=30"), Some(SECS(30)));
    assert_eq!(learned.rate(&PACE, permit.at), 20.0);
    assert_eq!(learned.advertised.forecast(1, permit.at), Forecast::exactly(SECS(30)));
}

#[test]
fn a_bucket_has_no_rate_until_it_gets_a_429() {
    let permit = first_permit(false);
    let bucket = Pace { is_bucket: true, ..PACE };
    let mut learned = Learned::default();
    assert_eq!([PACE, bucket].map(|pace| learned.rate(&pace, permit.at)), [20.0, MAX_RATE]);
    learned.call(permit, THROTTLED, "");
    assert_eq!(learned.rate(&bucket, permit.at), 5.0);
    assert_eq!(learned.time_to_serve(SECS(8), permit.at), STEADY);
}

#[test]
fn only_a_call_that_waited_for_the_learned_rate_raises_it() {
    for (was_held_back, rate) in [(false, 20.0), (true, 21.0)] {
        let mut learned = Learned::default();
        learned.call(first_permit(was_held_back), Signal::Passed, "");
        assert_eq!(learned.adaptive.rate(), rate);
    }
}

#[test]
fn a_success_that_empties_a_short_window_pauses_only_calls_that_were_not_paced() {
    for (was_held_back, window, pause) in
        [(true, "r=0;t=1", None), (false, "r=0;t=1", Some(1)), (true, "r=0;t=30", Some(30))]
    {
        let paused = Learned::default().call(first_permit(was_held_back), Signal::Passed, window);
        assert_eq!(paused, pause.map(SECS));
    }
}

#[test]
fn the_rate_starts_from_what_a_long_quota_allows_and_follows_a_short_one() {
    for (window, rate) in [("r=2999;t=30", 100.0), ("r=99;t=1", 95.0)] {
        let permit = first_permit(false);
        let mut learned = Learned::default();
        learned.call(permit, Signal::Passed, window);
        assert_eq!(learned.rate(&PACE, permit.at), rate);
    }
}
