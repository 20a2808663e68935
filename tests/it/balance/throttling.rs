//! A 429 or an empty quota rests one endpoint for one partition, and not the API.

use reqwest_resilience::{
    Balance, CallOptions, Concurrency, CostLimit, RateLimit, RequestBuilderExt, Resilience,
    ResilienceBuilder, StopReason,
};
use tokio::time::sleep;

use crate::support::regions::*;
use crate::support::*;

fn two_regions() -> reqwest_resilience::Api {
    regions().endpoints([A, B])
}

fn with(api: reqwest_resilience::Api) -> ResilienceBuilder {
    Resilience::builder().api(api)
}

fn throttled(seconds: u64) -> Step {
    status(429).header("retry-after", seconds.to_string())
}

fn quota(answer: Step, remaining: u64, reset: u64) -> Step {
    answer
        .header("x-ratelimit-remaining", remaining.to_string())
        .header("x-ratelimit-reset", reset.to_string())
}

/// The limits that a 429 can pause.
fn pausing_limits() -> [reqwest_resilience::Api; 3] {
    [
        two_regions().rate_limit(RateLimit::per_second(100)),
        two_regions().rate_limit(RateLimit::adaptive()),
        two_regions().cost_limit(CostLimit::per_minute(1_000_000)),
    ]
}

#[tokio::test(start_paused = true)]
async fn calls_go_on_at_the_other_endpoint_and_come_back_later() {
    let refusals: [fn(u64) -> Step; 4] =
        [throttled, |_| throttled(1), |_| status(429), |left| quota(status(429), 0, left)];
    for (limit, named) in pausing_limits().into_iter().chain([two_regions()]).enumerate() {
        for (form, refusal) in refusals.into_iter().enumerate() {
            for (per_second, seconds) in [(1, 40), (10, 5)] {
                let api = playing(move |at, time| match (at, time.as_secs()) {
                    ('a', time @ ..40) => refusal(40 - time).after(ms(20)),
                    _ => ok().after(ms(20)),
                });
                let client = api.client(with(named.clone()));
                let call = |_| client.get(URL).options(CallOptions::new().cost(1));
                let calls = offer(per_second, seconds, call).await.0;
                let case = format!("limit {limit}, form {form}: {}", route(&api));
                let is_success = |reason| reason == StopReason::Success;
                assert!(calls.iter().all(|call| is_success(call.history.stop_reason())), "{case}");
                assert!(calls.iter().all(|call| call.took < ms(200)), "{case}");
                assert!(route(&api).matches('a').count() <= 5, "{case}");

                sleep(secs(60)).await;
                offer(10, 1, call).await;
                assert!(route(&api).ends_with(&"a".repeat(10)), "{case}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_one_call_tries_an_endpoint_whose_cool_down_has_ended() {
    let api = playing(|at, _| if at == 'a' { status(429).after(ms(100)) } else { ok() });
    let client = api.client(with(two_regions()));
    client.get(URL).send().await.unwrap();
    sleep(secs(2)).await;
    assert_eq!(successes(&client, URL, 20, 20).await, 20);
    assert_eq!(route(&api).matches('a').count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_limit_pauses_while_every_endpoint_is_throttled_and_no_longer() {
    for named in pausing_limits() {
        for (wait_at_a, wait_at_b, expected) in [(5, 20, "aba"), (20, 5, "abb")] {
            let api = playing(move |at, time| match (at, time.as_secs()) {
                ('a', time) if time < wait_at_a => throttled(wait_at_a),
                ('b', time) if time < wait_at_b => throttled(wait_at_b),
                _ => ok(),
            });
            let client = api.client(with(named.clone()).max_attempts(2));
            let call = || client.get(URL).options(CallOptions::new().cost(1)).send();
            assert_eq!(call().await.unwrap().status(), 429);
            assert_eq!(call().await.unwrap().status(), 200);
            assert_eq!((&*route(&api), api.elapsed().as_secs()), (expected, 5));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_pauses_if_the_calls_cannot_use_the_other_endpoint() {
    let limited = || with(two_regions().rate_limit(RateLimit::per_second(100))).max_attempts(1);
    let api = Api::script([throttled(5), ok()]);
    let client = api.client(limited());
    for _ in 0..2 {
        client.get(URL).options(CallOptions::new().endpoint(A)).send().await.unwrap();
    }
    assert_eq!(api.times(), [0, 5000]);

    let api = playing(|at, _| if at == 'a' { status(502) } else { throttled(5) });
    let client = api.client(limited());
    for _ in 0..7 {
        client.get(URL).send().await.unwrap();
    }
    assert_eq!((&*route(&api), api.elapsed().as_secs()), ("aaaaabb", 5));
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_a_moment_rather_than_move_to_an_endpoint_that_has_asked_for_long() {
    let api = Api::script([throttled(40), ok(), throttled(1), ok()]);
    let client = api.client(with(two_regions()));
    assert_eq!(successes(&client, URL, 2, 1).await, 2);
    assert_eq!(route(&api), "abbb");
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_whose_quota_is_used_up_rests_until_its_reset() {
    for named in [two_regions(), two_regions().rate_limit(RateLimit::adaptive())] {
        let api = Api::from_fn(|seen| match seen.index as u64 {
            index @ ..3 => quota(ok(), 2 - index, 20),
            _ => ok(),
        });
        let client = api.client(with(named));
        assert_eq!(successes(&client, URL, 6, 1).await, 6);
        assert!(api.elapsed() < secs(2));
        sleep(secs(20)).await;
        client.get(URL).send().await.unwrap();
        assert_eq!(route(&api), "aaabbba");
    }
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_still_finds_a_rate_that_the_endpoints_share() {
    let used = std::sync::Mutex::new([0; 200]);
    let api = playing(move |_, time| {
        let used = &mut used.lock().unwrap()[time.as_secs() as usize];
        *used += 1;
        10_u64.checked_sub(*used).map_or(quota(status(429), 0, 1), |left| quota(ok(), left, 1))
    });
    let client = api.client(with(two_regions().rate_limit(RateLimit::adaptive())));
    assert_eq!(successes(&client, URL, 500, 20).await, 500);
    assert!(api.count() < 550, "{} requests", api.count());
    assert!(api.elapsed() < secs(65), "{:?}", api.elapsed());
}

#[tokio::test(start_paused = true)]
async fn one_endpoints_429_does_not_shrink_the_concurrency_of_the_api() {
    let limit_after = async |first: Step| {
        let api = playing(move |at, _| if at == 'a' { first.clone() } else { ok() }.after(ms(50)));
        let resilience = with(two_regions().concurrency(Concurrency::adaptive())).build().unwrap();
        assert_eq!(successes(&api.client_with(&resilience), URL, 20, 20).await, 20);
        resilience.status()[0].concurrency().unwrap()
    };
    assert!(limit_after(status(429)).await >= limit_after(ok()).await);
}

#[tokio::test(start_paused = true)]
async fn one_tenants_429_leaves_the_endpoint_to_the_others() {
    for (balance, least) in [(Balance::Ordered, 1.0), (Balance::Latency, 0.35)] {
        let api = Api::from_fn(|seen| match &*seen.path {
            "/a/greedy" => throttled(40),
            _ => ok(),
        });
        let client = api.client(with(two_regions().balance(balance)));
        let call = |tenant| {
            client.get(format!("{URL}/{tenant}")).options(CallOptions::new().partition(tenant))
        };
        offer(50, 1, |_| call("greedy")).await;
        assert_eq!(route(&api).matches('a').count(), 1);
        offer(500, 1, |_| call("modest")).await;
        let modest = route(&api).split_off(51);
        assert!(modest[..100].matches('a').count() >= 20, "{balance:?}: {modest}");
        assert!(modest.matches('a').count() as f64 >= 500.0 * least, "{balance:?}: {modest}");
    }
}
