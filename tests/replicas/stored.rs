//! The names and the contents of format 1, which replicas of every release must agree on.

use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Api as Named, CallOptions, ErrorKind, RateLimit, RequestBuilderExt, Route,
};

use crate::URL;
use crate::server::Server;
use crate::support::issuer::Issuer;
use crate::support::*;
use crate::tokens::sharing;

/// Stores the token `stored` with only the fields that every release writes.
pub async fn plant_token(server: &Server) {
    let key =
        "resilience:{c}:token:c27e7e9f620d799abf747745a412079d58950fec1c83f98411e2e1ffced7e2e6";
    let sealed = "0109090909090909090909090927858494bef0c161d316\
                  a44a838e17c9798e2592f82e0ce38e03cde23a9f";
    let bytes = hex::decode(sealed).unwrap();
    let bytes = String::from_iter(bytes.iter().map(|byte| format!("\\{byte}")));
    let script = format!("redis.call('HSET',KEYS[1],'version',1,'maker','m','token','{bytes}')");
    server.ask(&format!("eval {script} 1 {key}")).await;
}

pub async fn call_as_its_tenant(client: &ClientWithMiddleware) {
    client.get(URL).options(CallOptions::new().partition("acme")).send().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_stored_token_is_sent_without_a_refresh() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    plant_token(&server).await;
    call_as_its_tenant(&api.client(sharing(server.valkey(), Issuer::default().auth()))).await;
    assert_eq!(api.headers("authorization"), ["Bearer stored"]);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_stored_mark_and_a_stored_debt_still_count() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let spent =
        "resilience:{c}:spent:c27e7e9f620d799abf747745a412079d58950fec1c83f98411e2e1ffced7e2e6";
    let mark_of_r0 = "e8864dccf81d5787f7528b019272287cde12fdaca1e82ddff5c097ab04121be2";
    let quota =
        "resilience:{3}:quota:3e30b7a5b7f0bf0141f84b9c574eb48fd1b76ac2ecb143395fab594cf6e8b600";
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis();
    server.ask(&format!("zadd {spent} {now} {mark_of_r0}")).await;
    server.ask(&format!("hset {quota} version 1 at {now} debt 1 leased 1")).await;

    let auth = issuer.auth().refresh_token_storage(issuer::Storage::new());
    let hourly = RateLimit::per_period(1, secs(3600)).shared(true);
    let client = issuer.api().client(sharing(server.valkey(), auth));
    let error = client.get(URL).options(CallOptions::new().partition("acme")).send().await;
    assert!(error.unwrap_err().to_string().contains("has been sent before"));
    let client =
        Api::script([ok()]).client(quick().shared_state(server.valkey()).rate_limit(hourly));
    let error = client.get(URL).send().await.unwrap_err();
    assert_eq!(ErrorKind::of(&error), ErrorKind::RateLimited);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn quotas_keep_their_keys() {
    let server = Server::start().await;
    let limit = || RateLimit::per_second(100).shared(true);
    let route = Route::new("/a").rate_limit(limit());
    let builder = quick()
        .shared_state(server.valkey())
        .rate_limit(limit())
        .api(Named::new("whole", format!("{URL}/api")))
        .api(Named::new("routes", format!("{URL}/routes")).route(route));
    let client = Api::script([ok()]).client(builder);
    for (path, tenant, digest) in [
        ("/", None, "3e30b7a5b7f0bf0141f84b9c574eb48fd1b76ac2ecb143395fab594cf6e8b600"),
        ("/", Some("acme"), "8fc67b285cfd9aacef7743db757f10c63aa2e687d5a96db70c2b906f27670568"),
        ("/api/a", None, "4f363ef07d5ddd2a788b125f9765f42ff9a693a679e295adfe54141ebcef1b00"),
        (
            "/routes/a",
            Some("acme"),
            "5bc41838b512267a0a7cf2ed71f8f36c943661a63978ea7eceea074fa03fe5d7",
        ),
    ] {
        let options = tenant.map(|name| CallOptions::new().partition(name)).unwrap_or_default();
        client.get(format!("{URL}{path}")).options(options).send().await.unwrap();
        let key = format!("resilience:{{{}}}:quota:{digest}", &digest[..1]);
        assert_eq!(server.keys(digest).await, [key], "{path} of {tenant:?}");
    }
}
