//! The limit in units of cost.

use futures_util::future::join_all;
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    Api as NamedApi, CallOptions, Cost, CostLimit, ErrorKind, RateLimit, RequestBuilderExt, Route,
};

use crate::support::*;

/// 100 units a second, and as many at once.
fn limit() -> CostLimit {
    CostLimit::per_period(1000, secs(10))
}

fn costing(units: u64, client: &ClientWithMiddleware, api: &Api) -> RequestBuilder {
    client.get(&api.url).options(CallOptions::new().cost(units))
}

#[tokio::test(start_paused = true)]
async fn calls_wait_for_their_units_and_one_without_a_cost_passes_them() {
    let api = Api::script([ok()]);
    let client = api.client(quick().cost_limit(limit()));
    join_all(
        [60, 40, 50, 300, 10, 0]
            .map(|units| costing(units, &client, &api).header("units", units).send()),
    )
    .await;
    assert_eq!(api.headers("units"), ["60", "40", "0", "50", "300", "10"]);
    assert_eq!(api.times(), [0, 0, 0, 500, 1500, 3600]);
}

#[tokio::test(start_paused = true)]
async fn settling_frees_or_charges_the_difference_once() {
    for (actual, next_at) in [(None, 1000), (Some(20), 200), (Some(300), 3000)] {
        let api = Api::script([ok()]);
        let client = api.client(quick().cost_limit(limit()));
        let response = costing(100, &client, &api).send().await.unwrap();
        let next = tokio::spawn(costing(100, &client, &api).send());
        tokio::task::yield_now().await;
        for units in actual.into_iter().cycle().take(2) {
            Cost::of(&response).settle(units);
        }
        next.await.unwrap().unwrap();
        assert_eq!(api.times(), [0, next_at]);
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_pays_unless_the_server_rejected_it() {
    for (failure, retried_at) in [
        (status(502), 1000..=1001),
        (status(503), 1000..=1001),
        (status(503).header("x-envoy-overloaded", "true"), 1..=5),
        // A 429 pauses the limit, which then starts empty.
        (status(429).header("retry-after", "2"), 3000..=3001),
    ] {
        let api = Api::script([failure, ok()]);
        costing(100, &api.client(quick().cost_limit(limit())), &api).send().await.unwrap();
        assert!(retried_at.contains(&api.times()[1]), "{:?}", api.times());
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_fit_is_refused_at_once() {
    let api = Api::script([ok()]);
    let client = api.client(quick().cost_limit(limit()).deadline(secs(5)));
    costing(1000, &client, &api).send().await.unwrap();
    for (units, kind, text) in [
        (
            1001,
            ErrorKind::InvalidRequest,
            "`cost`: 1001 can never fit the 1000 units of `cost_limit`",
        ),
        (1, ErrorKind::RateLimited, "(`cost_limit`, `deadline`), try again in 9.0s"),
    ] {
        let error = costing(units, &client, &api).send().await.unwrap_err();
        assert_eq!((ErrorKind::of(&error), api.elapsed(), api.count()), (kind, ms(0), 1));
        assert!(error.to_string().contains(text), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_gives_its_calls_a_cost_and_the_rate_limit_applies_too() {
    let api = Api::script([ok()]);
    let named = NamedApi::new("shop", &api.url).rate_limit(RateLimit::per_second(10));
    let client = api.client(quick().api(named.cost_limit(limit()).route(Route::new("/").cost(40))));
    at_once(&client, &api.url, 5).await;
    assert_eq!(api.times(), [0, 100, 200, 600, 1000]);
}

#[tokio::test(start_paused = true)]
async fn the_true_rate_is_kept_however_wrong_the_estimates_are() {
    for estimate in [7, 20, 60] {
        let api = Api::script([ok().after(secs(1))]);
        let client = api.client(quick().cost_limit(limit()));
        let worker = async || {
            while api.elapsed() < secs(100) {
                Cost::of(&costing(estimate, &client, &api).send().await.unwrap()).settle(20);
            }
        };
        join_all((0..20).map(|_| worker())).await;
        let sent = api.times().iter().filter(|at| (40_000..100_000).contains(*at)).count();
        assert!((297..=303).contains(&sent), "{sent} with an estimate of {estimate}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_absurd_settlement_blocks_for_five_periods_at_most() {
    let api = Api::script([ok()]);
    let client = api.client(quick().cost_limit(limit()).no_deadline());
    Cost::of(&costing(1, &client, &api).send().await.unwrap()).settle(u64::MAX);
    costing(100, &client, &api).send().await.unwrap();
    assert_eq!(api.times(), [0, 50_000]);
}
