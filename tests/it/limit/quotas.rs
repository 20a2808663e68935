//! Quotas as vendors advertise them, and quotas that they hide.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::TryStreamExt;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Api as NamedApi, Download, ErrorKind, History, RateLimit, Resilience, Route, StopReason,
    Verdict,
};
use tokio::time::sleep;

use crate::support::*;

fn adaptive(api: &Api) -> ClientWithMiddleware {
    api.client(Resilience::builder().rate_limit(RateLimit::adaptive()))
}

fn with_quota(step: Step, left: usize, reset: u64) -> Step {
    step.header("x-ratelimit-remaining", left.to_string())
        .header("x-ratelimit-reset", reset.to_string())
}

/// How a server counts the requests that it has accepted.
#[derive(Clone, Copy, Debug)]
enum Window {
    Fixed(u64),
    Sliding(u64),
}

/// `describe` is given each answer, what is left of the quota, and the seconds until it grows.
fn metered(quota: usize, window: Window, describe: fn(Step, usize, u64) -> Step) -> Api {
    let expiries = Mutex::new(VecDeque::<Duration>::new());
    Api::from_fn(move |seen| {
        let expiries = &mut *expiries.lock().unwrap();
        expiries.retain(|&expiry| expiry > seen.at);
        let has_room = expiries.len() < quota;
        expiries.extend(has_room.then(|| match window {
            Window::Fixed(length) => secs((seen.at.as_secs() / length + 1) * length),
            Window::Sliding(length) => seen.at + secs(length),
        }));
        let reset = (expiries[0] - seen.at).as_secs_f64().ceil() as u64;
        describe(
            status(if has_room { 200 } else { 429 }).after(ms(50)),
            quota - expiries.len(),
            reset,
        )
    })
}

/// The successes and the 429s of one caller, which calls again as soon as it may.
async fn one_caller(api: &Api, length: Duration) -> (usize, usize) {
    let (client, mut succeeded) = (adaptive(api), 0);
    while api.elapsed() < length {
        match client.get(&api.url).send().await {
            Ok(response) => succeeded += usize::from(response.status() == 200),
            Err(error) => sleep(History::of_error(&error).unwrap().retry_after().unwrap()).await,
        }
    }
    (succeeded, api.count() - succeeded)
}

#[tokio::test(start_paused = true)]
async fn one_caller_finds_a_hidden_quota_however_long_its_window_is() {
    for (quota, window, possible) in [
        (60, Window::Fixed(60), 1800),
        (60, Window::Sliding(60), 1800),
        (10, Window::Fixed(60), 300),
        (20, Window::Fixed(10), 3600),
        (2, Window::Sliding(1), 3600),
    ] {
        let (succeeded, throttled) =
            one_caller(&metered(quota, window, |step, _, _| step), secs(1800)).await;
        assert!(succeeded * 100 >= possible * 85, "{succeeded} of {possible} in {window:?}");
        assert!(throttled * 4 <= succeeded, "{throttled} for {succeeded} in {window:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_caller_uses_an_advertised_quota_with_hardly_a_429() {
    for (quota, window, possible) in [
        (60, Window::Fixed(60), 600),
        (60, Window::Sliding(60), 600),
        (5, Window::Fixed(1), 3000),
        (20, Window::Fixed(5), 2400),
    ] {
        let (succeeded, throttled) =
            one_caller(&metered(quota, window, with_quota), secs(600)).await;
        assert!(succeeded * 100 >= possible * 90, "{succeeded} of {possible} in {window:?}");
        assert!(throttled <= 2, "{throttled} in {window:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_is_refused_while_an_advertised_quota_has_room() {
    for (quota, length, calls) in [(100, 900, 45), (50, 3600, 45), (60, 60, 45), (5000, 3600, 4000)]
    {
        let api = metered(quota, Window::Fixed(length), with_quota);
        assert_eq!(
            (successes(&adaptive(&api), &api.url, calls, calls).await, api.count()),
            (calls, calls)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn calls_beyond_an_advertised_quota_are_refused_unsent() {
    let named =
        |step: Step, left, reset| step.header("ratelimit", format!("api;r={left};t={reset}"));
    for describe in [with_quota, named] {
        let api = metered(50, Window::Fixed(3600), describe);
        assert_eq!((successes(&adaptive(&api), &api.url, 80, 80).await, api.count()), (50, 50));
        assert!(api.elapsed() < secs(3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_generous_hourly_quota_does_not_raise_the_rate() {
    let api = metered(5000, Window::Fixed(3600), with_quota);
    let named = NamedApi::new("github", &api.url).rate_limit(RateLimit::adaptive());
    let resilience = quick().api(named).build().unwrap();
    api.client_with(&resilience).get(&api.url).send().await.unwrap();
    assert_eq!(resilience.status()[0].requests_per_second(), Some(20.0));
}

#[tokio::test(start_paused = true)]
async fn the_reset_of_an_empty_quota_counts_as_retry_after_without_a_limiter() {
    let throttles = |outcome: &reqwest_resilience::Outcome<'_>| {
        (outcome.status()? == 403).then_some(Verdict::Rejected)
    };
    for (first, wait) in [
        (status(429).header("ratelimit", r#""api";r=0;t=2"#), 2000),
        (with_quota(status(403), 0, 2), 2000),
        (with_quota(status(429), 0, 9).header("retry-after", "2"), 2000),
        (status(429).header("x-ms-retry-after-ms", "1500"), 1500),
        (status(503).header("x-amz-retry-after", "1500"), 1500),
        (with_quota(status(429), 1, 9), 1),
        (with_quota(status(502), 0, 9), 1),
    ] {
        let api = Api::script([first, ok()]);
        api.client(quick().classifier(throttles)).get(&api.url).send().await.unwrap();
        assert!((wait..=wait * 11 / 10 + 3).contains(&api.times()[1]), "{:?}", api.times());
    }
}

#[tokio::test(start_paused = true)]
async fn a_download_waits_for_the_reset_too() {
    let file = |step: Step| step.header("etag", r#""v1""#);
    let api = Api::script([
        file(ok()).length(4).chunk(ms(0), "da").then_cut(),
        with_quota(status(429), 0, 20),
        file(status(206)).header("content-range", "bytes 2-3/4").body("ta"),
    ]);
    let client = api.client(quick().max_attempts(1).read_ahead_limit(0));
    let chunks: Vec<_> =
        Download::new(client.get(&api.url)).into_stream().try_collect().await.unwrap();
    assert_eq!(chunks.concat(), b"data");
    assert!(api.times()[2] - api.times()[1] >= 20_000, "{:?}", api.times());
}

#[tokio::test(start_paused = true)]
async fn a_reset_that_a_limiter_stamps_on_every_answer_does_not_stop_a_retry() {
    let stamped = |code| status(code).header("retry-after", "3600");
    for (first, reason) in [
        (with_quota(stamped(503), 99, 3600), StopReason::Success),
        // These are the server's own, since they are not the quota's reset.
        (stamped(503).header("x-ratelimit-remaining", "99"), StopReason::RetryAfterTooLong),
        (with_quota(stamped(503), 99, 30), StopReason::RetryAfterTooLong),
        (with_quota(stamped(429), 99, 3600), StopReason::RetryAfterTooLong),
    ] {
        let api = Api::script([first, ok()]);
        assert_eq!(history_of(api.client(quick()).get(&api.url)).await.stop_reason(), reason);
    }
}

/// Its bucket `search` is empty, and `core` is not. `describe` names the bucket.
fn with_two_buckets(describe: fn(Step, &str, usize) -> Step) -> Api {
    Api::from_fn(move |seen| match seen.path.contains("search") {
        true => describe(status(429), "search", 0),
        false => describe(ok(), "core", 4900),
    })
}

fn as_github(step: Step, name: &str, left: usize) -> Step {
    with_quota(step, left, 50).header("x-ratelimit-resource", name)
}

#[tokio::test(start_paused = true)]
async fn an_empty_bucket_holds_back_only_its_own_calls() {
    let as_discord =
        |step, name: &str, left| with_quota(step, left, 50).header("x-ratelimit-bucket", name);
    for describe in [as_github, as_discord] {
        for limit in [RateLimit::adaptive(), RateLimit::per_second(100)] {
            let api = with_two_buckets(describe);
            let client = api.client(quick().rate_limit(limit));
            client.get(api.at("/search")).send().await.unwrap();
            assert_eq!(successes(&client, &api.at("/repos"), 30, 30).await, 30);
            let error = client.get(api.at("/search")).send().await.unwrap_err();
            assert_eq!((ErrorKind::of(&error), api.count()), (ErrorKind::RateLimited, 31));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_named_policy_covers_every_path_until_another_is_seen() {
    for (seen_before, succeeded) in [(0, 0), (1, 1)] {
        let api = with_two_buckets(|step, name, left| {
            step.header("ratelimit", format!("{name};r={left};t=50"))
        });
        let (client, repos) = (adaptive(&api), api.at("/repos"));
        at_once(&client, &repos, seen_before).await;
        client.get(api.at("/search")).send().await.unwrap();
        assert_eq!(successes(&client, &repos, 1, 1).await, succeeded);
    }
}

#[tokio::test(start_paused = true)]
async fn a_routes_bucket_is_learned_for_all_its_paths() {
    let api = with_two_buckets(as_github);
    let named = NamedApi::new("api", &api.url).route(Route::new("/users/{id}/search"));
    let resilience = quick().api(named.rate_limit(RateLimit::adaptive())).build().unwrap();
    let client = api.client_with(&resilience);
    client.get(api.at("/users/1/search")).send().await.unwrap();
    assert_eq!(resilience.status()[0].paused_for(), Some(secs(50)));
    client.get(api.at("/users/2/search")).send().await.unwrap_err();
    assert_eq!(client.get(api.at("/users/2/repos")).send().await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_429_that_its_bucket_does_not_explain_pauses_all() {
    let api = Api::script([as_github(status(429), "core", 4900).header("retry-after", "5"), ok()]);
    let client = adaptive(&api);
    client.post(api.at("/repos")).send().await.unwrap();
    client.get(api.at("/search")).send().await.unwrap();
    assert_eq!(api.times(), [0, 5000]);
}

#[tokio::test(start_paused = true)]
async fn a_fixed_rate_learns_the_names_of_policies_from_successes_too() {
    let api = with_two_buckets(|step, name, left| {
        step.header("ratelimit", format!("{name};r={left};t=50"))
    });
    let client = api.client(quick().rate_limit(RateLimit::per_second(10)));
    for (path, status) in [("/repos", 200), ("/search", 429), ("/repos", 200)] {
        assert_eq!(client.get(api.at(path)).send().await.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_has_priority_over_the_reset() {
    let api = Api::script([with_quota(status(429), 0, 60).header("retry-after", "1"), ok()]);
    assert_eq!(adaptive(&api).get(&api.url).send().await.unwrap().status(), 200);
    assert!(api.elapsed() < secs(2));
}

#[tokio::test(start_paused = true)]
async fn answers_without_a_quota_do_not_use_up_that_of_another_path() {
    let api = Api::script([with_quota(ok(), 4, 900), ok().after(ms(10))]);
    assert_eq!(successes(&adaptive(&api), &api.url, 100, 1).await, 100);
}

#[tokio::test(start_paused = true)]
async fn a_stray_429_is_forgotten() {
    let api = Api::script([status(429), ok().after(ms(10))]);
    let client = adaptive(&api);
    client.get(&api.url).send().await.unwrap();
    offer(1, 400, |_| client.get(&api.url)).await;
    assert_eq!(successes(&client, &api.url, 1000, 1000).await, 1000);
}
