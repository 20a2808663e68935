//! One quota for all replicas.

use std::sync::Mutex;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use reqwest_resilience::{
    Api as Named, CallOptions, Config, Cost, CostLimit, ErrorKind, RateLimit, RequestBuilderExt,
    ResilienceBuilder, Route,
};
use tokio::time::sleep;

use crate::server::Server;
use crate::support::*;
use crate::{URL, gets_200, keep_busy, most_within, replicas, until};

fn limited(server: &Server, limit: RateLimit) -> ResilienceBuilder {
    quick().shared_state(server.valkey()).rate_limit(limit.shared(true))
}

fn hourly() -> RateLimit {
    RateLimit::per_period(1, secs(3600)).shared(true)
}

async fn is_refused(request: reqwest_middleware::RequestBuilder) -> bool {
    request.send().await.is_err_and(|error| ErrorKind::of(&error) == ErrorKind::RateLimited)
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn busy_replicas_keep_to_one_quota_and_each_gets_turns() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let _busy = keep_busy(&replicas(4, &limited(&server, RateLimit::per_second(100)), &api));
    until("400 calls have gone", async || api.count() >= 400).await;
    assert!(most_within(&api, secs(2)) <= 230, "{}", most_within(&api, secs(2)));
    for replica in ["0", "1", "2", "3"] {
        assert!(api.headers("replica").iter().filter(|name| *name == replica).count() > 40);
    }
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_busy_replica_uses_what_idle_ones_leave_with_few_round_trips() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let clients = replicas(8, &limited(&server, RateLimit::per_second(800)), &api);
    server.counts(8).await;
    server.ask("config resetstat").await;
    let _busy = keep_busy(&clients[..1]);
    until("it passes an eighth by far", async || most_within(&api, secs(1)) > 300).await;
    until("2,000 calls have gone", async || api.count() >= 2000).await;
    assert!(server.round_trips().await < 500);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_loop_over_buffered_calls_can_make_a_call_in_its_body() {
    let server = Server::start().await;
    let units = CostLimit::per_period(1000, secs(1)).burst(10).shared(true);
    let cost = quick().shared_state(server.valkey()).cost_limit(units).cost(10);
    for builder in [limited(&server, RateLimit::per_second(100)), cost] {
        let api = Api::script([ok()]);
        let client = api.client(builder);
        let mut items = stream::iter(0..200).map(|_| gets_200(&client)).buffer_unordered(10);
        while items.next().await.is_some() {
            gets_200(&client).await;
        }
        assert!(most_within(&api, secs(2)) <= 230, "{}", most_within(&api, secs(2)));
    }
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_429_pauses_every_replica() {
    let server = Server::start().await;
    let rate = limited(&server, RateLimit::per_second(100));
    let cost =
        quick().shared_state(server.valkey()).cost_limit(CostLimit::per_minute(6000).shared(true));
    for (builder, prefix) in [(rate, "rate"), (cost.cost(1), "cost")] {
        let api = Api::script([status(429).header("retry-after", "50"), ok()]);
        let clients = replicas(2, &builder.shared_state(server.valkey().prefix(prefix)), &api);
        clients[0].get(URL).send().await.unwrap();
        until("the other is paused", async || is_refused(clients[1].get(URL)).await).await;
        let wait = history_of(clients[1].get(URL)).await.retry_after().unwrap();
        assert!(secs(15) < wait && wait < secs(51), "{wait:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_quota_is_shared_only_by_the_same_requests() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let settings = |name: &str| {
        let routes = Named::new(name, format!("{URL}/routes"))
            .route(Route::new("/a").rate_limit(hourly()))
            .route(Route::new("/b").rate_limit(hourly()))
            .rate_limit(RateLimit::per_second(1000));
        let whole = Named::new(format!("{name}-whole"), format!("{URL}/api")).rate_limit(hourly());
        quick().shared_state(server.valkey()).rate_limit(hourly()).api(routes).api(whole)
    };
    // The names differ, as they may during a deploy.
    let (one, other) = (api.client(settings("old")), api.client(settings("new")));
    for (path, tenant) in [
        ("/", ""),
        ("/api", ""),
        ("/api", "x"),
        ("/api", "y"),
        ("/routes/a", ""),
        ("/routes/b", ""),
    ] {
        let options = if tenant.is_empty() {
            CallOptions::new()
        } else {
            CallOptions::new().partition(tenant)
        };
        one.get(api.at(path)).options(options.clone()).send().await.unwrap();
        assert!(is_refused(other.get(api.at(path)).options(options)).await, "{path} {tenant}");
    }
    gets_200(&api.client(settings("old").shared_state(server.valkey().prefix("staging")))).await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_reload_that_changes_only_the_rate_keeps_it_shared() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let [one, other] =
        [(); 2].map(|()| limited(&server, RateLimit::per_second(9)).build().unwrap());
    for resilience in [&one, &other] {
        resilience.reload(Config::new().rate_limit(RateLimit::per_period(1, secs(3600)))).unwrap();
    }
    gets_200(&api.client_with(&one)).await;
    assert!(is_refused(api.client_with(&other).get(URL)).await);

    other.reload(Config::new().rate_limit(hourly().shared(false))).unwrap();
    gets_200(&api.client_with(&other)).await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_limit_that_is_no_longer_shared_charges_no_other_replica() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let limit = || CostLimit::per_period(36_000, secs(3600));
    let builder = quick().shared_state(server.valkey()).cost_limit(limit().shared(true)).cost(1);
    let leaver = builder.clone().build().unwrap();
    let client = api.client_with(&leaver);
    gets_200(&client).await;
    leaver.reload(Config::new().cost_limit(limit().shared(false))).unwrap();
    Cost::of(&client.get(URL).send().await.unwrap()).settle(30_000);
    sleep(ms(500)).await;
    gets_200(&api.client(builder)).await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_settled_cost_counts_for_every_replica() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let limit = CostLimit::per_period(36_000, secs(3600)).shared(true);
    let clients =
        replicas(2, &quick().shared_state(server.valkey()).cost_limit(limit).cost(1), &api);
    Cost::of(&clients[0].get(URL).send().await.unwrap()).settle(30_000);
    until("the other has to wait", async || is_refused(clients[1].get(URL)).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn units_that_one_replica_did_not_use_go_to_another() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let limit = CostLimit::per_period(3600, secs(3600)).burst(1).shared(true);
    let clients =
        replicas(2, &quick().shared_state(server.valkey()).cost_limit(limit).cost(3000), &api);
    let cost = Cost::of(&clients[0].get(URL).send().await.unwrap());
    assert!(is_refused(clients[1].get(URL)).await);
    cost.settle(0);
    until("the other can go", async || !is_refused(clients[1].get(URL)).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_call_passes_two_shared_limits_that_are_both_in_demand() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let cost = CostLimit::per_period(400, secs(1)).burst(10).shared(true);
    let builder = limited(&server, RateLimit::per_second(40)).cost_limit(cost).cost(10);
    let _busy = keep_busy(&replicas(8, &builder, &api));
    until("100 calls have gone", async || api.count() >= 100).await;
    assert!(most_within(&api, secs(2)) <= 96, "{}", most_within(&api, secs(2)));
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_round_trip_does_not_count_as_a_queue() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let builder = limited(&server, RateLimit::per_second(1000)).max_queue_wait(ms(0));
    join_all(replicas(1, &builder, &api).iter().map(gets_200)).await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn replicas_learn_one_adaptive_rate() {
    let (server, window) = (Server::start().await, Mutex::new((0, 0)));
    let api = Api::from_fn(move |seen| {
        let (second, count) = &mut *window.lock().unwrap();
        *count = if *second == seen.at.as_secs() { *count + 1 } else { 1 };
        *second = seen.at.as_secs();
        if *count <= 100 { ok() } else { status(429).header("retry-after", "1") }
    });
    let named = Named::new("crm", URL).rate_limit(RateLimit::adaptive().shared(true));
    let all =
        [(); 4].map(|()| quick().shared_state(server.valkey()).api(named.clone()).build().unwrap());
    let _busy = keep_busy(&all.each_ref().map(|resilience| api.client_with(resilience)));
    sleep(secs(8)).await;
    // Alone, each would settle near a quarter of the quota.
    let is_joint = |rate: f64| (60.0..130.0).contains(&rate);
    until("all know the quota", async || {
        all.iter().all(|replica| is_joint(replica.status()[0].requests_per_second().unwrap()))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn every_key_has_the_prefix_and_an_expiry_and_shows_no_name() {
    let (server, issuer) = (Server::start().await, issuer::Issuer::default());
    let auth = issuer.auth().refresh_token_storage(issuer::Storage::new()).shared(crate::KEY);
    let builder =
        limited(&server, RateLimit::adaptive()).shared_state(server.valkey().prefix("shop"));
    let client = issuer.api().client(builder.auth(auth));
    client.get(URL).options(CallOptions::new().partition("tenant")).send().await.unwrap();
    for kind in ["quota", "token", "spent", "replicas"] {
        assert_eq!(server.keys(kind).await.len(), 1, "{kind}");
    }
    for key in server.keys("").await {
        assert!(key.starts_with("shop:") && !key.contains("tenant"), "{key}");
        assert!(server.ask(&format!("pttl {key}")).await.parse::<i64>().unwrap() > 0, "{key}");
    }
}
