//! The retry budget.

use std::sync::Mutex;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest_resilience::testing::Repeatable;
use reqwest_resilience::{
    CallOptions, CircuitBreaker, RequestBuilderExt, Resilience, RetryBudget, StopReason,
};
use tokio::time::{sleep, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn an_outage_costs_one_bucket_of_retries() {
    let api = Api::script([status(503).after(ms(1))]);
    successes(&api.client(quick()), &api.url, 2000, 50).await;
    assert_eq!(api.count(), 2030);

    let api = Api::script([status(503)]);
    successes(&api.client(quick().retry_budget(RetryBudget::unlimited())), &api.url, 200, 50).await;
    assert_eq!(api.count(), 600);
}

#[tokio::test(start_paused = true)]
async fn a_flaky_server_is_retried_in_full() {
    let rng = Mutex::new(StdRng::seed_from_u64(1));
    let api = Api::from_fn(move |_| {
        status(if rng.lock().unwrap().random_bool(0.2) { 503 } else { 200 }).after(ms(1))
    });
    let client = api.client(Resilience::builder().circuit_breaker(CircuitBreaker::default()));
    assert!(successes(&client, &api.url, 10_000, 50).await >= 9880);
}

#[tokio::test(start_paused = true)]
async fn retries_go_on_while_half_of_them_work() {
    let _jitter = Repeatable::with_seed(1);
    // With three attempts, 936 is the mean.
    for at_a_time in [20, 1000] {
        let rng = Mutex::new(StdRng::seed_from_u64(1));
        let api = Api::from_fn(move |_| {
            status(if rng.lock().unwrap().random_bool(0.4) { 503 } else { 200 }).after(ms(20))
        });
        let successes =
            successes(&api.client(Resilience::builder()), &api.url, 1000, at_a_time).await;
        assert!(successes >= 890, "{successes}");
        assert!(api.elapsed() < secs(60), "{:?}", api.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn stray_429s_do_not_slow_a_batch_down() {
    let _jitter = Repeatable::with_seed(1);
    let rng = Mutex::new(StdRng::seed_from_u64(1));
    let api = Api::from_fn(move |_| {
        status(if rng.lock().unwrap().random_bool(0.1) { 429 } else { 200 }).after(ms(50))
    });
    assert!(successes(&api.client(Resilience::builder()), &api.url, 2000, 50).await >= 1985);
    assert!(api.elapsed() < secs(30), "{:?}", api.elapsed());
}

#[tokio::test(start_paused = true)]
async fn retries_go_again_without_a_stampede() {
    for link in [50, 200] {
        let api = Api::from_fn(move |seen| {
            status(if seen.index < 500 { 503 } else { 200 }).after(ms(link))
        });
        let client = api.client(Resilience::builder().circuit_breaker(CircuitBreaker::default()));
        assert_eq!((successes(&client, &api.url, 500, 500).await, api.count()), (500, 1000));
        let times = &api.times()[500..];
        let by = |trips: u64| {
            times.iter().filter(|&&at| at < times[0] + u128::from(trips * link)).count()
        };
        assert_eq!(by(1), 1, "a probe goes first");
        assert_eq!(
            (by(2), by(3)),
            (31, 61),
            "then as many as there are credits, in each round trip"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_without_a_credit_waits_out_its_backoffs_and_the_budget_trickles_back() {
    let api = Api::script([status(503).body("busy")]);
    let client = api.client(quick().retry_budget(RetryBudget::new(2, 0.1)));
    client.get(&api.url).send().await.unwrap();

    let before = api.elapsed();
    let response = client.get(&api.url).send().await.unwrap();
    assert_eq!((ending(&response), api.count()), ((503, StopReason::BudgetSpent), 4));
    let waited = api.elapsed() - before;
    assert!((ms(2)..ms(10)).contains(&waited), "{waited:?}");
    assert_eq!(response.text().await.unwrap(), "busy");

    sleep(secs(2)).await;
    client.get(&api.url).send().await.unwrap();
    assert_eq!(api.count(), 6);
}

#[tokio::test(start_paused = true)]
async fn good_answers_earn_retries() {
    for good in [200, 404] {
        let api = Api::from_fn(move |seen| status(if seen.path == "/bad" { 503 } else { good }));
        let client = api.client(quick().retry_budget(RetryBudget::new(1, 0.25)));
        for (good_answers, attempts) in [(0, 2), (3, 1), (1, 2)] {
            at_once(&client, &api.url, good_answers).await;
            let response = client.get(api.at("/bad")).send().await.unwrap();
            assert_eq!(history(&response).attempts().len(), attempts, "after {good}s");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_partition_has_its_own_budget() {
    let api = Api::script([status(503)]);
    let client = api.client(quick().retry_budget(RetryBudget::new(2, 0.1)));
    let tenant = |name: &str| client.get(&api.url).options(CallOptions::new().partition(name));
    for (request, attempts) in [
        (client.get(&api.url), 3),
        (client.get(api.at("/other")), 1),
        (client.get("http://127.0.0.1:2"), 3),
        (tenant(&api.url), 3),
        (tenant("b"), 3),
        (tenant("b"), 1),
    ] {
        assert_eq!(history(&request.send().await.unwrap()).attempts().len(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_retry_gives_its_token_back() {
    let api = Api::script([status(503), silence(), status(503), ok()]);
    let client = api.client(quick().retry_budget(RetryBudget::new(1, 0.0)));
    timeout(ms(100), client.get(&api.url).send()).await.unwrap_err();
    assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
    assert!(api.elapsed() < ms(200));
}

/// A client with two credits, of which one is spent and one is on loan for 20 s.
async fn with_no_credit_free(
    earned_per_answer: f64,
) -> (Api, reqwest_middleware::ClientWithMiddleware) {
    let api = Api::from_fn(|seen| match (&*seen.path, seen.index) {
        ("/ok", _) => ok(),
        ("/slow", 3) => ok().after(secs(20)),
        _ => status(503),
    });
    let budget = RetryBudget::new(2, earned_per_answer);
    let client = api.client(quick().retry_budget(budget).max_attempts(2).read_timeout(secs(25)));
    client.get(&api.url).send().await.unwrap();
    tokio::spawn(client.get(api.at("/slow")).send());
    sleep(ms(20)).await;
    (api, client)
}

#[tokio::test(start_paused = true)]
async fn a_waiting_retry_goes_when_answers_or_time_add_a_credit() {
    // An answer earns a credit. Or a second without a failure follows it. Or no answer comes.
    for (earned_per_answer, answers, waited) in
        [(1.0, 1, 100..=101), (0.0, 1, 1100..=1101), (0.0, 0, 1900..=2000)]
    {
        let (api, client) = with_no_credit_free(earned_per_answer).await;
        let waiting = tokio::spawn(history_of(client.get(&api.url)));
        sleep(ms(100)).await;
        at_once(&client, &api.at("/ok"), answers).await;
        let wait = waiting.await.unwrap().attempts()[1].wait();
        assert!(waited.contains(&wait.as_millis()), "{wait:?}");
    }
}
