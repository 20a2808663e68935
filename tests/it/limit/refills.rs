//! Quotas whose units come back one by one, and whose reset is when they are full again.

use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use reqwest_resilience::{RateLimit, Resilience, ResilienceBuilder};

use crate::support::*;

fn as_openai(step: Step, unit: &str, limit: u32, left: u32, reset: &str) -> Step {
    step.header(format!("x-ratelimit-limit-{unit}"), limit.to_string())
        .header(format!("x-ratelimit-remaining-{unit}"), left.to_string())
        .header(format!("x-ratelimit-reset-{unit}"), reset)
}

/// A bucket of `limit` requests a minute, which starts full. Its successes take `latency`.
fn refilling(limit: u32, latency: Duration) -> Api {
    let (step, full_at) = (secs(60) / limit, Mutex::new(Duration::ZERO));
    Api::from_fn(move |seen| {
        let full_at = &mut *full_at.lock().unwrap();
        let has_room = full_at.saturating_sub(seen.at) + step <= secs(60);
        if has_room {
            *full_at = seen.at.max(*full_at) + step;
        }
        let reset = *full_at - seen.at;
        let left = (secs(60) - reset).div_duration_f64(step) as u32;
        let answer = if has_room { ok().after(latency) } else { status(429).after(ms(20)) };
        as_openai(answer, "requests", limit, left, &format!("{}ms", reset.as_millis()))
    })
}

fn adaptive() -> ResilienceBuilder {
    Resilience::builder().rate_limit(RateLimit::adaptive())
}

#[tokio::test(start_paused = true)]
async fn a_429_waits_for_one_request_or_a_tenth_of_the_tokens() {
    let as_anthropic = status(429)
        .header("date", "Wed, 25 Feb 2026 20:01:32 GMT")
        .header("anthropic-ratelimit-requests-limit", "50")
        .header("anthropic-ratelimit-requests-remaining", "0")
        .header("anthropic-ratelimit-requests-reset", "2026-02-25T20:02:32Z");
    let as_github = status(429)
        .header("x-ratelimit-limit", "500")
        .header("x-ratelimit-remaining", "0")
        .header("x-ratelimit-reset", "20s");
    for (first, wait) in [
        (as_openai(status(429), "requests", 500, 0, "59.9s"), 119),
        (as_openai(status(429), "tokens", 30_000, 0, "1m0s"), 6000),
        (as_anthropic, 1200),
        // These are fixed windows.
        (as_github, 20_000),
        (as_openai(status(429), "requests", 500, 0, "20"), 20_000),
        (as_openai(status(429), "requests-minute", 500, 0, "20s"), 20_000),
    ] {
        let limits = [RateLimit::adaptive(), RateLimit::per_second(100)];
        for builder in limits.map(|limit| quick().rate_limit(limit)).into_iter().chain([quick()]) {
            let api = Api::script([first.clone(), ok()]);
            assert_eq!(api.client(builder).get(&api.url).send().await.unwrap().status(), 200);
            assert!((wait..=wait * 11 / 10 + 100).contains(&api.times()[1]), "{:?}", api.times());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_rate_uses_what_is_left_and_then_keeps_to_the_refill() {
    for (limit, latency, tasks) in
        [(100, ms(50), 1), (100, ms(50), 20), (300, secs(5), 50), (50, secs(2), 10), (6, ms(50), 1)]
    {
        let (api, calls) = (refilling(limit, latency), limit as usize * 4);
        let succeeded = successes(&api.client(adaptive()), &api.url, calls, tasks).await;
        let case =
            format!("{limit} a minute, {tasks} tasks: {} in {:?}", api.count(), api.elapsed());
        assert_eq!(succeeded, calls, "{case}");
        assert_eq!(api.count(), calls, "{case}");
        assert!(api.elapsed() < secs(200), "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_quiet_time_a_whole_quota_goes_at_once_and_no_more() {
    for calls_before in [1, 6] {
        let api = refilling(6, secs(5));
        let client = api.client(adaptive());
        at_once(&client, &api.url, calls_before).await;
        tokio::time::sleep(secs(600)).await;
        assert_eq!(successes(&client, &api.url, 7, 7).await, 7);
        let times = &api.times()[calls_before..];
        assert_eq!(times.len(), 7);
        assert!(times[5] - times[0] < 1000, "{times:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn clients_that_share_a_quota_find_their_shares() {
    let api = refilling(200, ms(200));
    let clients = [(); 3].map(|()| api.client(adaptive()));
    let calls = clients.iter().map(|client| successes(client, &api.url, 400, 4));
    let succeeded: usize = join_all(calls).await.into_iter().sum();
    let case = format!("{succeeded} of {} in {:?}", api.count(), api.elapsed());
    assert!(succeeded >= 1170, "{case}");
    assert!(api.count() <= 1320, "{case}");
    assert!(api.elapsed() < secs(600), "{case}");
}
