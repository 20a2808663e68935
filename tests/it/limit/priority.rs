//! Background calls yield in every queue, and keep a share.

use futures_util::future::join_all;
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    Api as NamedApi, CallOptions, Concurrency, CostLimit, RateLimit, RequestBuilderExt,
    RetryBudget, Route, StopReason,
};

use crate::support::*;

/// `B` is a background call, and `F` is not.
fn call(kind: char, client: &ClientWithMiddleware, api: &Api) -> RequestBuilder {
    let options = CallOptions::new().background(kind == 'B');
    client.get(&api.url).header("kind", kind.to_string()).options(options)
}

#[tokio::test(start_paused = true)]
async fn they_get_one_turn_in_ten_of_every_limit() {
    let rate = || RateLimit::per_second(10);
    for builder in [
        quick().rate_limit(rate()),
        quick().concurrency(Concurrency::fixed(1)),
        quick().cost_limit(CostLimit::per_period(10, secs(1))).cost(1),
        quick().rate_limit(rate()).concurrency(Concurrency::fixed(1)),
    ] {
        let api = Api::script([ok().after(ms(150))]);
        let client = api.client(builder);
        join_all("BBBBFFFFFFFFFFFF".chars().map(|kind| call(kind, &client, &api).send())).await;
        assert_eq!(api.headers("kind").concat(), "BFFFFFFFFFBFFFBB");
    }
}

#[tokio::test(start_paused = true)]
async fn they_yield_for_a_retry_credit() {
    let api = Api::from_fn(|seen| match seen.index {
        0..4 => status(503).after(ms(10) * seen.index as u32),
        _ => ok().after(secs(1)),
    });
    let client = api.client(quick().retry_budget(RetryBudget::new(1, 0.0)));
    join_all("BBBF".chars().map(|kind| call(kind, &client, &api).send())).await;
    assert_eq!(api.headers("kind")[4..].concat(), "BFBB");
}

#[tokio::test(start_paused = true)]
async fn their_backlog_neither_delays_nor_refuses_other_calls() {
    let api = Api::script([ok().after(ms(100))]);
    let bulk = Route::new("/bulk").background(true);
    let named = NamedApi::new("crm", &api.url).rate_limit(RateLimit::per_second(50)).route(bulk);
    let client = api.client(quick().api(named));
    let urgent = CallOptions::new().deadline(ms(300));
    let (bulk, others) = tokio::join!(
        offer(100, 60, |_| client.post(api.at("/bulk"))),
        offer(10, 60, |_| client.post(&api.url).options(urgent.clone())),
    );
    assert!(others.0.iter().all(|it| it.history.stop_reason() == StopReason::Success));
    assert!(others.0.iter().all(|it| it.took <= ms(140)));
    assert_eq!((bulk.goodput(30..60), bulk.in_doubt(0..99)), (40.0, 0));
}
