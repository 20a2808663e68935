//! Backoff and `Retry-After`.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use reqwest_resilience::{
    Backoff, CallOptions, RateLimit, RequestBuilderExt, Resilience, RetryBudget, StopReason,
};

use crate::support::*;

/// The milliseconds between `first` and the retry after it.
async fn gap_after(first: Step) -> u128 {
    let api = Api::script([first, ok()]);
    let response = api.client(Resilience::builder()).get(&api.url).send().await.unwrap();
    assert_eq!((ending(&response), api.count()), ((200, StopReason::Success), 2));
    assert_eq!(history(&response).attempts()[1].wait(), api.elapsed());
    api.times()[1]
}

#[tokio::test(start_paused = true)]
async fn the_servers_wait_is_obeyed_with_a_little_jitter() {
    let date = |seconds| httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + secs(seconds));
    let at_ten = || status(429).header("date", "Tue, 03 Mar 2026 10:00:00 GMT");
    let none_left = || at_ten().header("x-ratelimit-remaining", "0");
    for (step, millis) in [
        (status(429).header("retry-after", "1.5"), 1500),
        (status(503).header("retry-after", "2"), 2000),
        (status(429).header("retry-after-ms", "750"), 750),
        (status(429).header("retry-after", "0m3s"), 3000),
        (at_ten().header("retry-after", "1772532002"), 2000),
        (at_ten().header("retry-after", "2026-03-03T11:00:02+01:00"), 2000),
        (none_left().header("x-ratelimit-reset", "2026-03-03T11:00:02+01:00"), 2000),
        (status(503).header("retry-after", "1").header("retry-after", "3"), 3000),
        (status(503).header("date", date(1000)).header("retry-after", date(1004)), 4000),
    ] {
        let gap = gap_after(step).await;
        assert!((millis..=millis * 11 / 10 + 1).contains(&gap), "{gap} for {millis}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_date_without_the_servers_own_is_measured_on_our_clock() {
    let date = httpdate::fmt_http_date(SystemTime::now() + secs(20));
    assert!((10_000..=21_001).contains(&gap_after(status(503).header("retry-after", date)).await));
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_or_past_wait_falls_back_to_the_backoff() {
    for value in [&b"soon"[..], b"-5", b"", b"\xff\xfe", b"0", b"Sun, 06 Nov 1994 08:49:37 GMT"] {
        let gap = gap_after(status(429).header("retry-after", value)).await;
        assert!((200..=401).contains(&gap), "{gap} for {value:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_too_long_returns_the_response_at_once() {
    for (value, asked, reason) in [
        ("10", secs(10), StopReason::Deadline),
        ("3600", secs(3600), StopReason::RetryAfterTooLong),
        ("18446744073709551615", Duration::MAX, StopReason::RetryAfterTooLong),
    ] {
        let api = Api::script([status(503).header("retry-after", value)]);
        let response = api.client(quick().deadline(secs(5))).get(&api.url).send().await.unwrap();
        assert_eq!((ending(&response), api.count(), api.elapsed()), ((503, reason), 1, ms(0)));
        assert_eq!(history(&response).retry_after(), Some(asked));
    }
}

#[tokio::test(start_paused = true)]
async fn the_longest_wait_is_a_setting() {
    let api = Api::script([status(503).header("retry-after", "3600"), ok()]);
    api.client(quick().no_deadline().max_retry_after(secs(3600)))
        .get(&api.url)
        .send()
        .await
        .unwrap();
    assert!(api.count() == 2 && api.elapsed() >= secs(3600));
}

#[tokio::test(start_paused = true)]
async fn callers_are_spread_out_at_the_first_retry_and_at_the_cap() {
    let api = Api::script([status(503)]);
    let backoff = Backoff::exponential(ms(100), ms(400));
    let client =
        api.client(quick().backoff(backoff).max_attempts(7).retry_budget(RetryBudget::unlimited()));
    let responses = join_all((0..100).map(|_| client.get(&api.url).send())).await;
    assert_eq!(api.count(), 700);

    for (attempt, low, high) in [(1, 100, 200), (6, 200, 400)] {
        let waits =
            responses.iter().map(|it| history(it.as_ref().unwrap()).attempts()[attempt].wait());
        let waits: Vec<_> = waits.map(|wait| wait.as_millis()).collect();
        let (min, max) = (*waits.iter().min().unwrap(), *waits.iter().max().unwrap());
        assert!(min >= low && max <= high + 1 && max - min > low / 2, "{min} to {max}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_wait_starts_that_would_end_past_the_deadline() {
    for _ in 0..50 {
        let api = Api::script([status(503).body("busy").after(ms(10))]);
        let builder = quick().deadline(secs(1)).backoff(Backoff::exponential(ms(700), secs(10)));
        let response = api.client(builder).get(&api.url).send().await.unwrap();
        assert!(api.elapsed() < secs(1));
        assert_eq!(ending(&response), (503, StopReason::Deadline));
        assert_eq!(response.text().await.unwrap(), "busy");
    }
}

#[tokio::test(start_paused = true)]
async fn a_schedule_sets_the_waits_and_the_attempts() {
    let schedule = Backoff::schedule([200, 500, 1000].map(ms));
    for (options, waits) in [
        (CallOptions::new(), &[200, 500, 1000][..]),
        (CallOptions::new().max_attempts(2), &[200]),
        (CallOptions::new().max_attempts(5), &[200, 500, 1000, 1000]),
    ] {
        let api = Api::script([status(503)]);
        api.client(quick().backoff(schedule.clone()))
            .get(&api.url)
            .options(options)
            .send()
            .await
            .unwrap();
        assert_eq!(api.count(), waits.len() + 1);
        for (times, &wait) in api.times().windows(2).zip(waits) {
            assert!((wait..=wait * 5 / 4 + 1).contains(&(times[1] - times[0])), "{times:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_header_value_panics_or_hangs_a_call() {
    const NAMES: [&str; 12] = [
        "retry-after",
        "retry-after-ms",
        "date",
        "x-should-retry",
        "content-type",
        "content-length",
        "ratelimit",
        "ratelimit-policy",
        "ratelimit-remaining",
        "ratelimit-reset",
        "x-ratelimit-remaining",
        "x-ratelimit-reset",
    ];
    const WORDS: [&[u8]; 24] = [
        b"0",
        b"1",
        b"9",
        b"-",
        b".",
        b",",
        b" ",
        b";",
        b"e",
        b"\xff",
        b"\xc3\xa9",
        b"true",
        b"a;r=0;t=",
        b"a;q=",
        b";w=",
        b"999999999999999",
        b"18446744073709551616",
        b"Sun, 06 Nov 1994 08:49:37 GMT",
        b"Fri, 31 Dec 9999 23:59:59 GMT",
        b"Sunday, 06-Nov-94",
        b"08:49:37",
        b"UTC",
        b"reset=",
        b"remaining=0, ",
    ];
    for seed in 0..2000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut step = status(*[200, 429, 503].choose(&mut rng).unwrap());
        for _ in 0..rng.random_range(1..5) {
            let words: Vec<_> =
                (0..rng.random_range(0..5)).map(|_| *WORDS.choose(&mut rng).unwrap()).collect();
            let repeats = if rng.random_bool(0.05) { 500 } else { 1 };
            step = step.header(NAMES.choose(&mut rng).unwrap(), words.concat().repeat(repeats));
        }
        let api = Api::script([step]);
        let client = api.client(quick().no_deadline().rate_limit(RateLimit::adaptive()));
        let result = client.get(&api.url).send().await;
        assert!(result.is_ok() && api.count() <= 3 && api.elapsed() <= secs(125), "seed {seed}");
    }
}
