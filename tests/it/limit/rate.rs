//! The rate limiter.

use std::sync::Mutex;
use std::time::Duration;

use reqwest::StatusCode;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    CallOptions, Concurrency, ErrorKind, History, RateLimit, RequestBuilderExt, Resilience,
};
use tokio::time::sleep;

use crate::support::*;

fn limited(api: &Api, limit: RateLimit) -> ClientWithMiddleware {
    api.client(Resilience::builder().rate_limit(limit))
}

#[tokio::test(start_paused = true)]
async fn calls_are_evenly_paced_in_the_order_they_came() {
    let api = Api::script([ok()]);
    let client = limited(&api, RateLimit::per_minute(600));
    futures_util::future::join_all((0..4).map(|n| client.get(&api.url).header("n", n).send()))
        .await;
    assert_eq!((api.times(), api.headers("n").concat()), (vec![0, 100, 200, 300], "0123".into()));
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_saved_up_only_by_request() {
    for (burst, expected) in [
        (1, [0, 100, 200, 300, 5300, 5400, 5500, 5600]),
        (3, [0, 0, 0, 100, 5100, 5100, 5100, 5200]),
    ] {
        let api = Api::script([ok()]);
        let client = limited(&api, RateLimit::per_second(10).burst(burst));
        at_once(&client, &api.url, 4).await;
        sleep(secs(5)).await;
        at_once(&client, &api.url, 4).await;
        assert_eq!(api.times(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_above_the_timers_resolution_is_reached() {
    let api = Api::script([ok()]);
    at_once(&limited(&api, RateLimit::per_second(5000)), &api.url, 1001).await;
    assert_eq!(api.elapsed(), ms(200));
}

#[tokio::test(start_paused = true)]
async fn retries_take_turns_too() {
    let api = Api::from_fn(|seen| status(if seen.index % 4 == 0 { 503 } else { 200 }));
    at_once(&limited(&api, RateLimit::per_second(10)), &api.url, 50).await;
    assert!(api.count() > 60 && api.times().windows(11).all(|times| times[10] - times[0] >= 1000));
}

#[tokio::test(start_paused = true)]
async fn a_429_pauses_the_partition_which_then_resumes_paced() {
    let api = Api::script([status(429).header("retry-after", "2"), ok()]);
    let client = limited(&api, RateLimit::per_second(10).burst(5));
    client.post(&api.url).send().await.unwrap();
    at_once(&client, &api.url, 20).await;
    assert_eq!(api.times()[1..], (0..20).map(|n| 2000 + n * 100).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn those_who_cannot_make_their_deadline_are_refused_at_once() {
    let api = Api::script([ok()]);
    let client = api.client(quick().rate_limit(RateLimit::per_second(1)).deadline(secs(2)));
    let calls = [(); 10].map(|()| tokio::spawn(client.get(&api.url).send()));
    sleep(ms(1)).await;
    assert_eq!(calls.iter().filter(|call| !call.is_finished()).count(), 1);

    for call in calls.into_iter().skip(2) {
        let error = call.await.unwrap().unwrap_err();
        let history = History::of_error(&error).unwrap();
        assert_eq!((error.is_middleware(), ErrorKind::of(&error)), (true, ErrorKind::RateLimited));
        assert_eq!(
            (history.attempts().len(), history.may_have_acted(), history.retry_after()),
            (0, false, Some(secs(2)))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_past_their_deadline_frees_those_who_wait() {
    let api = Api::script([status(429).header("retry-after", "50").after(ms(10))]);
    let results = at_once(&limited(&api, RateLimit::per_second(1)), &api.url, 10).await;
    assert_eq!((results.iter().filter(|it| it.is_err()).count(), api.elapsed()), (9, ms(10)));
}

#[tokio::test(start_paused = true)]
async fn dropped_callers_free_their_turns() {
    let api = Api::script([ok()]);
    let client = api
        .client(quick().rate_limit(RateLimit::per_second(10)).concurrency(Concurrency::fixed(1)));
    let queued = [(); 101].map(|()| tokio::spawn(client.get(&api.url).send()));
    sleep(ms(1)).await;
    queued.iter().for_each(|call| call.abort());
    sleep(ms(1)).await;
    client.get(&api.url).options(CallOptions::new().deadline(ms(200))).send().await.unwrap();
    assert_eq!(api.times(), [0, 100]);
}

#[tokio::test(start_paused = true)]
async fn an_origin_can_have_its_own_limit() {
    let api = Api::script([ok()]);
    let client = api.client(
        quick()
            .rate_limit(RateLimit::per_second(10))
            .rate_limit_for(&api.url, RateLimit::per_second(1)),
    );
    tokio::join!(at_once(&client, &api.url, 2), at_once(&client, "http://127.0.0.1:2", 2));
    assert_eq!(api.times(), [0, 0, 100, 1000]);
}

#[tokio::test(start_paused = true)]
async fn a_queue_in_use_is_not_evicted() {
    let api = Api::script([ok()]);
    let client = api.client(quick().rate_limit(RateLimit::per_second(1)).max_partitions(50));
    client.get(api.at("/mine")).send().await.unwrap();
    for tenant in 0..500 {
        client
            .get(&api.url)
            .options(CallOptions::new().partition(tenant.to_string()))
            .send()
            .await
            .unwrap();
    }
    client.get(api.at("/mine")).send().await.unwrap();
    assert_eq!(api.elapsed(), secs(1));
}

#[tokio::test(start_paused = true)]
async fn other_answers_can_count_as_throttling() {
    let api = Api::script([status(403).header("retry-after", "3"), ok()]);
    let limit = RateLimit::per_second(10)
        .throttled_when(|outcome| outcome.status() == Some(StatusCode::FORBIDDEN));
    assert_eq!(successes(&limited(&api, limit), &api.url, 2, 2).await, 2);
    assert_eq!(api.times()[..2], [0, 3000]);
}

#[tokio::test(start_paused = true)]
async fn a_hostile_header_cannot_stall_a_partition_past_the_maximum() {
    let huge = "999999999999999";
    for step in [
        status(429).header("retry-after", huge),
        status(429).header("ratelimit", format!("a;r=0;t={huge}")),
        ok().header("ratelimit", format!("a;r=0;t={huge}")),
        ok().header("ratelimit", format!("a;r=1;t={huge}")),
        ok().header("ratelimit", "a;r=-1;t=-1").header("ratelimit-policy", "a;q=0;w=0"),
        ok().header("ratelimit-policy", format!("a;q=1;w={huge}")),
        ok().header("ratelimit-policy", format!("a;q={huge};w=1")),
        ok().header("x-ratelimit-remaining", "0").header("x-ratelimit-reset", "4102444800"),
    ] {
        let api = Api::script([step, ok()]);
        let client = api.client(
            quick()
                .no_deadline()
                .max_attempts(1)
                .max_retry_after(secs(20))
                .rate_limit(RateLimit::adaptive()),
        );
        client.get(&api.url).send().await.unwrap();
        assert_eq!(successes(&client, &api.url, 5, 1).await, 5);
        assert!(api.times()[1] <= 20_000 && api.elapsed() <= secs(21), "{:?}", api.times());
    }
}

/// How a server tells of its quota, beside `Retry-After` on a 429.
#[derive(Clone, Copy, Debug)]
enum Advert {
    Nothing,
    Draft,
    Legacy,
}

/// Allows `quota` requests in each fixed window, from `link` away.
fn metered(quota: usize, window: u64, link: Duration, advert: Advert) -> Api {
    let state = Mutex::new((0, 0));
    Api::from_fn(move |seen| {
        let (current, used) = &mut *state.lock().unwrap();
        let now = seen.at.as_secs();
        *used = if now / window == *current { *used + 1 } else { 1 };
        *current = now / window;
        let (left, reset) = (quota.saturating_sub(*used), (window - now % window).to_string());
        let step = if *used > quota { status(429).header("retry-after", &reset) } else { ok() }
            .after(link);
        match advert {
            Advert::Nothing => step,
            Advert::Draft => step
                .header("ratelimit", format!(r#""api";r={left};t={reset}"#))
                .header("ratelimit-policy", format!(r#""api";q={quota};w={window}"#)),
            Advert::Legacy => step
                .header("x-ratelimit-remaining", left.to_string())
                .header("x-ratelimit-reset", reset),
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_quota_is_met_on_fast_and_slow_links() {
    let (fixed, adaptive) = (RateLimit::per_second(95), RateLimit::adaptive);
    // The quota and its window, the link, and the most 429s and seconds for five windows' worth.
    for (limit, advert, quota, window, link, most_429s, most_seconds) in [
        (fixed, Advert::Nothing, 100, 1, 1, 0, 6),
        (adaptive(), Advert::Draft, 100, 1, 1, 2, 6),
        (adaptive(), Advert::Legacy, 100, 1, 1, 2, 6),
        (adaptive(), Advert::Nothing, 100, 1, 1, 25, 9),
        (adaptive(), Advert::Draft, 100, 1, 200, 2, 6),
        (adaptive(), Advert::Nothing, 100, 1, 200, 50, 11),
        (adaptive(), Advert::Draft, 60, 60, 50, 2, 330),
        (adaptive(), Advert::Legacy, 60, 60, 50, 2, 330),
        (adaptive(), Advert::Nothing, 60, 60, 50, 25, 330),
    ] {
        let (api, calls) = (metered(quota, window, ms(link), advert), quota * 5);
        let client =
            api.client(Resilience::builder().rate_limit(limit).deadline(secs(30 * window)));
        let succeeded = successes(&client, &api.url, calls, calls).await;
        let found = (succeeded, api.count() - succeeded, api.elapsed());
        assert!(
            found.0 == calls && found.1 <= most_429s && found.2 <= secs(most_seconds),
            "{advert:?} {window} {link}: {found:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_quota_the_adaptive_limit_gets_out_of_the_way() {
    let api = Api::script([ok().after(ms(1))]);
    assert_eq!(
        successes(&limited(&api, RateLimit::adaptive()), &api.url, 20_000, 50).await,
        20_000
    );
    assert!(api.elapsed() < secs(10), "{:?}", api.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_turn_on_the_stroke_of_the_deadline_is_refused_and_not_sent() {
    let api = Api::script([ok().after(ms(50))]);
    let results = at_once(
        &api.client(quick().rate_limit(RateLimit::per_second(1)).deadline(ms(1005))),
        &api.url,
        2,
    )
    .await;
    assert_eq!(
        (ErrorKind::of(results[1].as_ref().unwrap_err()), api.count()),
        (ErrorKind::RateLimited, 1)
    );
}
