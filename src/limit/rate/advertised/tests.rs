use std::time::SystemTime;

use super::*;
use crate::util::testing::headers;

const SECS: fn(u64) -> Duration = Duration::from_secs;
const TRUST: Duration = Duration::from_secs(60);

/// A quota from the values of `RateLimit` and `RateLimit-Policy`, each without its name.
fn quota(window: &str, policy: &str) -> Quota {
    let [window, policy] = [window, policy].map(|value| format!("\"api\";{value}"));
    let headers = headers(&[("ratelimit", &window), ("ratelimit-policy", &policy)]);
    Quota::parse(&headers, false, SystemTime::now()).unwrap()
}

fn permit(number: u64, at: Instant) -> RatePermit {
    RatePermit { at, number, was_held_back: false }
}

/// The state after the answer to permit 10 has brought this quota.
fn advertised(window: &str, policy: &str, now: Instant) -> Advertised {
    let mut advertised = Advertised::default();
    advertised.record(&permit(10, now), &quota(window, policy), TRUST, now);
    advertised
}

impl Advertised {
    /// How many permits can be taken in all before one must wait.
    fn room(&self) -> Option<u64> {
        (0..1000).find(|&taken| self.next(taken).is_some())
    }
}

#[test]
fn a_short_window_is_a_rate_and_a_long_one_is_counted() {
    let now = Instant::now();
    for (window, policy, rate, room) in [
        ("r=99;t=1", "", Some(95.0), None),
        ("r=199;t=2", "", Some(95.0), None),
        ("r=5;t=1", "q=200;w=2", Some(95.0), None),
        ("r=5;t=1", "q=200;w=3", None, Some(15)),
        ("r=5;t=3", "", None, Some(15)),
        ("", "q=6000;w=86400", Some(95.0), None),
    ] {
        let advertised = advertised(window, policy, now);
        assert_eq!((advertised.rate(now), advertised.room()), (rate, room), "{window} {policy}");
        assert_eq!(advertised.rate(now + TRUST), None);
    }
}

#[test]
fn the_size_and_the_length_of_a_window_are_the_most_that_was_seen() {
    let now = Instant::now();
    let mut short = advertised("r=99;t=1", "", now);
    short.record(&permit(11, now), &quota("r=3;t=1", ""), TRUST, now);
    assert_eq!(short.rate(now), Some(95.0));

    let mut long = advertised("r=99;t=60", "", now);
    long.record(&permit(11, now), &quota("r=3;t=1", ""), TRUST, now);
    assert_eq!((long.rate(now), long.room()), (None, Some(14)));
}

#[test]
fn the_even_rate_is_that_of_the_tightest_window_or_policy() {
    let quotas = [quota("r=59;t=30", "q=600;w=60"), quota("r=59;t=3", "q=600;w=60")];
    assert_eq!(quotas.map(|quota| Advertised::even_rate(&quota)), [2.0, 10.0]);
}

#[test]
fn a_call_beyond_a_long_quota_waits_for_the_reset_and_perhaps_for_more_windows() {
    let now = Instant::now();
    let advertised = advertised("r=4;t=30", "q=100;w=50", now);
    let forecast = |taken| advertised.forecast(taken, now);
    assert_eq!(forecast(13), Forecast::default());
    assert_eq!(forecast(18), Forecast::exactly(SECS(30)));
    assert_eq!(forecast(24), Forecast { least: SECS(30), most: SECS(130) });
}

#[test]
fn an_answer_to_an_earlier_permit_changes_nothing() {
    let now = Instant::now();
    let mut advertised = advertised("r=4;t=30", "", now);
    advertised.record(&permit(9, now), &quota("r=50;t=30", ""), TRUST, now);
    advertised.record_none(&permit(10, now));
    assert_eq!(advertised.room(), Some(14));
    advertised.record_none(&permit(11, now));
    assert_eq!(advertised.room(), Some(15));
}

#[test]
fn a_reset_is_guessed_to_bring_the_most_that_its_window_had() {
    let now = Instant::now();
    for (sent_after, room) in [(29, 15), (30, 19)] {
        let mut advertised = advertised("r=4;t=30", "", now);
        advertised.sent(&permit(14, now));
        advertised.record(&permit(14, now), &quota("r=0;t=30", ""), TRUST, now);
        advertised.sent(&permit(15, now + SECS(sent_after)));
        assert_eq!(advertised.room(), Some(room));
        assert_eq!(advertised.next(room), Some(now + SECS(sent_after) + GUESS_FOR));

        advertised.record_none(&permit(15, now));
        assert_eq!(advertised.room(), None);
    }
}

#[test]
fn a_new_window_forgets_the_size_of_the_last() {
    let now = Instant::now();
    let reset = now + SECS(30);
    let mut advertised = advertised("r=99;t=30", "", now);
    advertised.record(&permit(11, reset), &quota("r=1;t=30", ""), TRUST, reset);
    assert_eq!(advertised.forecast(14, reset).most, SECS(60));
}

#[test]
fn a_wait_ends_when_the_header_is_no_longer_trusted_or_the_server_says_so() {
    let now = Instant::now();
    let mut advertised = advertised("r=0;t=3600", "", now);
    assert_eq!(advertised.next(10), Some(now + TRUST));
    advertised.renew_by(now + SECS(5));
    assert_eq!(advertised.next(10), Some(now + SECS(5)));
}

#[test]
fn only_an_empty_window_that_is_long_or_counts_other_units_is_used_up() {
    let is_used_up =
        |window, policy| Advertised::default().is_used_up(Some(&quota(window, policy)));
    let windows = ["r=0;t=3", "r=1;t=3", "r=0;t=1"];
    assert_eq!(windows.map(|window| is_used_up(window, "")), [true, false, false]);
    assert!(is_used_up("r=0;t=1", "q=9;w=1;qu=\"content-bytes\""));
}
