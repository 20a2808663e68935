//! `ScopeLayer`, on axum.

use axum::Router;
use axum::routing::get;
use reqwest::StatusCode;
use reqwest_resilience::{Scope, ScopeLayer, StopReason};
use tokio::net::TcpListener;

use crate::support::*;

/// A service that calls `backend`, and answers `on_failure` if that fails.
async fn service(backend: String, layer: ScopeLayer, on_failure: StatusCode) -> String {
    let client = ours(quick());
    let handler = move || async move {
        let result = client.get(backend).send().await;
        if result.is_ok_and(|response| response.status().is_success()) {
            StatusCode::OK
        } else {
            on_failure
        }
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().route("/", get(handler)).layer(layer)).into_future(),
    );
    url
}

#[tokio::test]
async fn only_the_tier_next_to_the_fault_retries() {
    let backend = Api::script([status(503)]).listen().await;
    let inner = service(backend.url.clone(), ScopeLayer::default(), StatusCode::BAD_GATEWAY).await;
    let outer = service(inner, ScopeLayer::default(), StatusCode::TOO_MANY_REQUESTS).await;
    let response = plain(quick()).get(outer).send().await.unwrap();
    assert_eq!((ending(&response), backend.count()), ((429, StopReason::ServerDeclined), 3));
}

#[tokio::test]
async fn only_an_error_that_follows_a_give_up_is_marked() {
    for (backend, answer, marked) in
        [(503, 500, true), (503, 200, false), (503, 404, false), (404, 503, false)]
    {
        let backend = Api::script([status(backend)]).listen().await;
        let url =
            service(backend.url, ScopeLayer::default(), StatusCode::from_u16(answer).unwrap())
                .await;
        let response = http().build().unwrap().get(url).send().await.unwrap();
        assert_eq!(
            (response.status().as_u16(), response.headers().contains_key("x-should-retry")),
            (answer, marked)
        );
    }
}

#[tokio::test]
async fn a_peers_attempt_number_counts_only_if_it_is_trusted() {
    for (trusted, header, value, requests) in [
        (false, "x-request-attempt", "2", 3),
        (true, "x-request-attempt", "1", 3),
        (true, "x-request-attempt", "2", 1),
        (true, "x-envoy-attempt-count", "2", 1),
        (true, "x-envoy-expected-rq-timeout-ms", "0", 3),
        (true, "x-request-timeout-ms", "-1", 3),
        (true, "x-request-timeout-ms", "18446744073709551615", 3),
    ] {
        let backend = Api::script([status(503)]).listen().await;
        let url = service(
            backend.url.clone(),
            ScopeLayer::default().trust_peers(trusted),
            StatusCode::BAD_GATEWAY,
        )
        .await;
        http().build().unwrap().get(url).header(header, value).send().await.unwrap();
        assert_eq!(backend.count(), requests, "{header}: {value}");
    }
}

#[tokio::test]
async fn the_tighter_of_the_layers_deadline_and_the_peers_holds() {
    for (own, peers) in [(200, 100_000), (100_000, 200)] {
        let backend = Api::script([ok().after(secs(5))]).listen().await;
        let layer = ScopeLayer::new(Scope::new().deadline(ms(own))).trust_peers(true);
        let url = service(backend.url, layer, StatusCode::GATEWAY_TIMEOUT).await;
        let response = http()
            .build()
            .unwrap()
            .get(url)
            .header("x-envoy-expected-rq-timeout-ms", peers)
            .send()
            .await;
        assert_eq!(response.unwrap().status(), 504);
    }
}
