//! A route's rate limit and its API's, together.

use reqwest_resilience::{Api as NamedApi, ErrorKind, RateLimit, Resilience, Route};
use tokio::time::sleep;

use crate::support::*;

fn limited(server: &Api, api: RateLimit, route: RateLimit) -> Resilience {
    let search = Route::new("/search").rate_limit(route);
    quick().api(NamedApi::new("crm", &server.url).rate_limit(api).route(search)).build().unwrap()
}

fn times_of(server: &Api, path: &str) -> Vec<u128> {
    server.seen().iter().filter(|it| it.path == path).map(|it| it.at.as_millis()).collect()
}

#[tokio::test(start_paused = true)]
async fn both_apply_and_a_slow_route_holds_up_no_other_call() {
    let server = Api::script([ok()]);
    let client =
        server.client_with(&limited(&server, RateLimit::per_second(10), RateLimit::per_second(1)));
    let (search, other) = (server.at("/search"), server.at("/other"));
    tokio::join!(at_once(&client, &search, 3), at_once(&client, &other, 3));
    assert_eq!(times_of(&server, "/search"), [0, 1000, 2000]);
    assert_eq!(times_of(&server, "/other"), [100, 200, 300]);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_at_the_api_neither_starves_a_route_nor_bunches_its_calls() {
    let server = Api::script([ok()]);
    let client =
        server.client_with(&limited(&server, RateLimit::per_second(10), RateLimit::per_second(2)));
    let (search, other) = (server.at("/search"), server.at("/other"));
    tokio::join!(
        at_once(&client, &other, 20),
        at_once(&client, &search, 4),
        at_once(&client, &other, 50)
    );
    assert_eq!(times_of(&server, "/search"), [2000, 2500, 3000, 3500]);
    assert_eq!(server.times(), Vec::from_iter((0..74).map(|n| n * 100)));
}

#[tokio::test(start_paused = true)]
async fn calls_that_the_apis_limit_cannot_serve_are_refused_at_once() {
    let server = Api::script([ok()]);
    let resilience = limited(&server, RateLimit::per_minute(6), RateLimit::per_second(100));
    let client = server.client_with(&resilience);
    let calls =
        Vec::from_iter((0..10).map(|_| tokio::spawn(client.get(server.at("/search")).send())));
    sleep(ms(50)).await;
    assert_eq!(resilience.status()[0].queued(), 2);

    let mut refused = 0;
    for call in calls.into_iter().filter(|call| call.is_finished()) {
        refused += call.await.unwrap().is_err_and(|it| ErrorKind::of(&it) == ErrorKind::RateLimited)
            as u32;
    }
    assert_eq!(refused, 7);
}

#[tokio::test(start_paused = true)]
async fn a_429_pauses_both_limits() {
    let server = Api::script([status(429).header("retry-after", "2"), ok()]);
    let resilience = limited(&server, RateLimit::per_second(10), RateLimit::per_second(10));
    let client = server.client_with(&resilience);
    client.post(server.at("/search")).send().await.unwrap();
    assert_eq!(resilience.status()[0].paused_for(), Some(secs(2)));
    client.get(server.at("/other")).send().await.unwrap();
    assert_eq!(server.times(), [0, 2000]);
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_rate_does_not_grow_while_the_other_limit_holds_calls_back() {
    let server = Api::script([ok()]);
    let resilience = limited(&server, RateLimit::adaptive(), RateLimit::per_second(2));
    at_once(&server.client_with(&resilience), &server.at("/search"), 20).await;
    assert_eq!(server.count(), 20);
    assert_eq!(resilience.status()[0].requests_per_second(), Some(20.0));
}
