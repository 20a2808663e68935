//! Refresh tokens that work once, in several replicas.

use futures_util::future::join_all;
use reqwest_resilience::{Auth, RefreshError};

use crate::relay::Relay;
use crate::server::Server;
use crate::support::issuer::{Fault, Issuer, Storage};
use crate::support::*;
use crate::tokens::sharing;
use crate::{URL, gets_200, replicas, until};

async fn world() -> (Server, Issuer, Storage, Auth) {
    let (issuer, storage) = (Issuer::default(), Storage::new());
    let auth = issuer.auth().refresh_token_storage(storage.clone());
    (Server::start().await, issuer, storage, auth)
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_hundred_expiries_make_a_hundred_refreshes() {
    let (server, issuer, storage, auth) = world().await;
    issuer.grant().delay = ms(5);
    let clients = replicas(8, &sharing(server.valkey(), auth), &issuer.api());
    for _ in 0..100 {
        issuer.revoke();
        join_all(clients.iter().map(gets_200)).await;
    }
    assert_eq!(issuer.grant().received, Vec::from_iter((0..100).map(|n| format!("r{n}"))));
    assert_eq!(storage.row().token, "r100");
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn no_replica_sends_one_whose_reply_another_has_lost() {
    let (server, issuer, storage, auth) = world().await;
    issuer.grant().faults.push_back(Fault::LosesReply);
    let clients = replicas(2, &sharing(server.valkey(), auth), &issuer.api());
    for client in &clients {
        let error = client.get(URL).send().await.unwrap_err();
        assert!(error.to_string().contains("has been sent before"), "{error}");
    }
    storage.row().token = "new".into();
    until("it signs in again", async || clients[1].get(URL).send().await.is_ok()).await;
    assert_eq!(issuer.grant().received, ["r0", "new"]);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn another_replica_may_send_one_that_was_not_spent() {
    let (server, issuer, _, auth) = world().await;
    let refused = Fault::Fails(RefreshError::permanent("a wrong client secret").into());
    issuer.grant().faults.extend([refused, Fault::KeepsRefreshToken]);
    let clients = replicas(3, &sharing(server.valkey(), auth), &issuer.api());
    clients[0].get(URL).send().await.unwrap_err();
    for client in &clients[1..] {
        issuer.revoke();
        gets_200(client).await;
    }
    assert_eq!(issuer.grant().received, ["r0", "r0"]);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn the_others_wait_for_one_that_is_not_stored_yet() {
    let (server, issuer, storage, auth) = world().await;
    storage.row().fails_to_store = true;
    let clients = replicas(2, &sharing(server.valkey(), auth), &issuer.api());
    join_all(clients[..1].iter().map(gets_200)).await;
    issuer.revoke();
    assert_eq!(clients[1].get(URL).send().await.unwrap().status(), 401);

    storage.row().fails_to_store = false;
    let works =
        async || clients[1].get(URL).send().await.is_ok_and(|response| response.status() == 200);
    until("it is stored", works).await;
    assert_eq!(issuer.grant().received, ["r0", "r1"]);
}

/// One replica is cut off during its refresh, and another makes a call meanwhile.
async fn with_a_frozen_holder(allows_reuse: bool) -> (Vec<String>, String) {
    let (server, issuer, storage, auth) = world().await;
    let (relay, api) = (Relay::to(&server).await, issuer.api());
    let auth = auth.issuer_allows_reuse(allows_reuse);
    issuer.grant().delay = secs(5);
    let frozen = api.client(sharing(relay.valkey(), auth.clone()));
    let other = api.client(sharing(server.valkey(), auth));
    let meanwhile = async {
        until("a refresh has begun", async || issuer.grant().newest == 1).await;
        relay.cut(true);
        issuer.grant().delay = ms(0);
        assert_eq!(other.get(URL).send().await.is_ok(), allows_reuse);
        relay.cut(false);
    };
    tokio::join!(gets_200(&frozen), meanwhile);
    until("the other has a token", async || other.get(URL).send().await.is_ok()).await;
    tokio::time::sleep(secs(2)).await;
    let received = issuer.grant().received.clone();
    (received, storage.row().token.clone())
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn the_grant_survives_a_holder_that_freezes_and_wakes() {
    assert_eq!(with_a_frozen_holder(false).await, (vec!["r0".into(), "r1".into()], "r2".into()));
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_late_one_never_replaces_a_newer_one() {
    assert_eq!(with_a_frozen_holder(true).await, (vec!["r0".into(), "r0".into()], "r2".into()));
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_shutdown_waits_until_a_wrong_mark_is_removed() {
    let (server, issuer, storage, auth) = world().await;
    let (relay, api) = (std::sync::Arc::new(Relay::to(&server).await), issuer.api());
    let cutting = relay.clone();
    let refused = Auth::bearer(URL, move |_| {
        cutting.cut(true);
        async { Err(RefreshError::permanent("a wrong client secret").into()) }
    });
    let resilience =
        sharing(relay.valkey(), refused.refresh_token_storage(storage)).build().unwrap();
    api.client_with(&resilience).get(URL).send().await.unwrap_err();
    tokio::time::timeout(secs(1), resilience.shutdown()).await.unwrap_err();

    relay.cut(false);
    resilience.shutdown().await;
    gets_200(&api.client(sharing(server.valkey(), auth))).await;
    assert_eq!(issuer.grant().received, ["r0"]);
}
