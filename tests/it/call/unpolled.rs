//! A call that is kept but not polled, outside the queues of the limits.

use futures_util::{FutureExt, StreamExt, stream};
use reqwest_resilience::{
    Api as NamedApi, BoxError, CallOptions, CircuitBreaker, CircuitState, Concurrency, RateLimit,
    RefreshTokenStorage, RequestBuilderExt,
};
use tokio::time::{sleep, timeout};

use crate::support::issuer::{Issuer, Storage};
use crate::support::regions::{A, B, URL, playing, route};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_refresh_that_it_began_goes_on() {
    let (issuer, storage) = (Issuer::default(), Storage::new());
    issuer.grant().delay = secs(1);
    let api = issuer.api();
    let client = api.client(quick().auth(issuer.auth().refresh_token_storage(storage.clone())));
    let mut kept = Box::pin(client.get(&api.url).send());
    assert!((&mut kept).now_or_never().is_none());
    assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
    assert_eq!((api.elapsed(), &*storage.row().token), (secs(1), "r1"));
}

#[tokio::test(start_paused = true)]
async fn its_probe_of_an_endpoint_does_not_keep_the_next_from_going() {
    let api = playing(|endpoint, at| match endpoint {
        'a' if at < secs(60) => status(503),
        _ => ok().after(ms(10)),
    });
    let client = api.client(quick().api(NamedApi::new("shop", URL).endpoints([A, B])));
    offer(10, 50, |_| client.get(URL)).await;
    sleep(secs(20)).await;
    let mut kept = Box::pin(client.get(URL).send());
    assert!((&mut kept).now_or_never().is_none());
    assert!(route(&api).ends_with('a'));

    let before = api.count();
    offer(10, 12, |_| client.get(URL)).await;
    assert!(route(&api)[before..].matches('a').count() > 1);
}

/// Each write takes a second.
struct SlowStorage(Storage);

impl RefreshTokenStorage for SlowStorage {
    async fn load(&self, partition: Option<&str>) -> Result<String, BoxError> {
        self.0.load(partition).await
    }

    async fn store(&self, partition: Option<&str>, old: &str, new: &str) -> Result<(), BoxError> {
        sleep(secs(1)).await;
        self.0.store(partition, old, new).await
    }
}

#[tokio::test(start_paused = true)]
async fn its_wait_for_a_rotation_to_be_stored_holds_up_no_later_refresh() {
    let (issuer, storage) = (Issuer::default(), Storage::new());
    let api = Api::script([ok().after(secs(1)), status(401), ok()]);
    let auth = issuer.auth().refresh_token_storage(SlowStorage(storage.clone()));
    let client = api.client(quick().auth(auth));
    storage.row().fails_to_store = true;
    // Its answer comes while the second write is under way.
    let mut kept = Box::pin(client.get(&api.url).send());
    assert!(timeout(ms(2200), &mut kept).await.is_err());
    storage.row().fails_to_store = false;
    assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
    assert_eq!(storage.row().token, "r2");
}

#[tokio::test(start_paused = true)]
async fn its_probe_of_a_circuit_passes_on() {
    let api = Api::from_fn(|seen| if seen.index == 0 { status(503) } else { ok().after(ms(10)) });
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let client = api.client(quick().max_attempts(1).circuit_breaker(breaker));
    client.get(&api.url).send().await.unwrap();
    sleep(secs(5)).await;
    let mut kept = Box::pin(client.get(&api.url).send());
    assert!((&mut kept).now_or_never().is_none());
    assert!(client.get(&api.url).send().await.is_err(), "its answer has yet to come");
    sleep(ms(50)).await;
    assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn it_is_no_failure_of_the_server_if_it_is_dropped_long_after_its_answer() {
    let api = Api::script([ok().after(ms(10))]);
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let resilience = quick().circuit_breaker(breaker).build().unwrap();
    let mut kept = Box::pin(api.client_with(&resilience).get(&api.url).send());
    assert!((&mut kept).now_or_never().is_none());
    sleep(secs(5)).await;
    drop(kept);
    assert_eq!(resilience.circuit_state(&api.url.parse().unwrap()), CircuitState::Closed);
}

#[tokio::test(start_paused = true)]
async fn its_late_result_does_not_raise_the_time_to_finish() {
    let api = Api::script([ok().after(ms(10))]);
    let client = api.client(quick().rate_limit(RateLimit::per_second(1)));
    let mut kept = Box::pin(client.get(&api.url).send());
    assert!((&mut kept).now_or_never().is_none());
    sleep(secs(20)).await;
    let response = kept.await.unwrap();
    assert_eq!(history(&response).attempts()[0].duration(), secs(20));
    let call = || client.get(&api.url).options(CallOptions::new().deadline(ms(1100))).send();
    call().await.unwrap();
    call().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_loop_with_a_slow_body_does_not_cut_an_adaptive_limit() {
    let api = Api::script([ok().after(ms(10))]);
    let crm = NamedApi::new("crm", &api.url).concurrency(Concurrency::adaptive_up_to(20));
    let resilience = quick().api(crm).build().unwrap();
    let client = api.client_with(&resilience);
    successes(&client, &api.url, 100, 15).await;
    let mut items = stream::iter(0..200).map(|_| client.get(&api.url).send()).buffer_unordered(15);
    while let Some(item) = items.next().await {
        item.unwrap();
        assert_eq!(resilience.status()[0].concurrency(), Some(20));
        sleep(secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn its_late_result_does_not_make_its_endpoint_look_slow() {
    let api = playing(|_, _| ok().after(ms(10)));
    let resilience = quick().api(NamedApi::new("shop", URL).endpoints([A, B])).build().unwrap();
    let mut kept = Box::pin(api.client_with(&resilience).get(URL).send());
    assert!((&mut kept).now_or_never().is_none());
    sleep(secs(5)).await;
    kept.await.unwrap();
    let status = resilience.status();
    let endpoints = status.iter().flat_map(|api| api.endpoints());
    assert_eq!(endpoints.filter_map(|endpoint| endpoint.latency()).max(), Some(ms(10)));
}
