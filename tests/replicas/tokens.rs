//! One token for all replicas.

use futures_util::future::join_all;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Auth, CallOptions, ErrorKind, NotSent, RefreshError, RequestBuilderExt, ResilienceBuilder,
    Valkey,
};
use tokio::time::{Instant, sleep, timeout};

use crate::relay::Relay;
use crate::server::{LOCK_LIFE, Server};
use crate::support::issuer::{Fault, Issuer};
use crate::support::*;
use crate::{KEY, URL, forget, gets_200, replicas, until};

pub fn sharing(valkey: Valkey, auth: Auth) -> ResilienceBuilder {
    quick().shared_state(valkey).auth(auth.shared(KEY))
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn one_replica_refreshes_however_slow_the_issuer_is() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    issuer.grant().delay = LOCK_LIFE * 3;
    let clients = replicas(8, &sharing(server.valkey(), issuer.auth()), &issuer.api());
    join_all(clients.iter().map(gets_200)).await;
    assert_eq!(issuer.grant().newest, 1);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_token_that_expires_is_renewed_once_for_all() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    issuer.grant().life = Some(ms(500));
    let (start, api) = (Instant::now(), issuer.api());
    let clients = replicas(4, &sharing(server.valkey(), issuer.auth()), &api);
    until("it was renewed four times", async || {
        join_all(clients.iter().map(gets_200)).await;
        issuer.grant().newest >= 5
    })
    .await;
    assert!(start.elapsed() > LOCK_LIFE + ms(4 * 440), "{:?}", start.elapsed());
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn each_partition_has_its_own_and_the_store_cannot_read_it() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let auth = Auth::bearer(URL, async |context: reqwest_resilience::RefreshContext| {
        Ok(reqwest_resilience::Token::new(format!("s3cret-{}", context.partition().unwrap())))
    });
    let clients = replicas(2, &sharing(server.valkey(), auth), &api);
    for (client, tenant) in clients.iter().zip(["x", "y"]) {
        client.get(URL).options(CallOptions::new().partition(tenant)).send().await.unwrap();
    }
    assert_eq!(api.headers("authorization"), ["Bearer s3cret-x", "Bearer s3cret-y"]);
    let keys = server.keys("token").await;
    let stored = join_all(keys.iter().map(async |key| server.ask(&format!("hgetall {key}")).await));
    assert_eq!(
        stored
            .await
            .iter()
            .filter(|fields| fields.contains("token") && !fields.contains("s3cret"))
            .count(),
        2
    );
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_call_gets_a_fresh_token_if_the_stored_one_is_dead_too() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let api = issuer.api();
    let clients = replicas(2, &sharing(server.valkey(), issuer.auth()), &api);
    for client in [&clients[0], &clients[1], &clients[0]] {
        issuer.revoke();
        gets_200(client).await;
    }
    assert_eq!(api.headers("authorization")[3..], ["Bearer a1", "Bearer a2", "Bearer a3"]);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_damaged_or_foreign_token_is_never_sent() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let (api, builder) = (issuer.api(), sharing(server.valkey(), issuer.auth()));
    gets_200(&api.client(builder.clone())).await;
    let key = server.keys("token").await.remove(0);

    let foreign = quick().shared_state(server.valkey()).auth(issuer.auth().shared([8; 32]));
    for (builder, damage, text) in [
        (foreign, "version 1", "under another key"),
        (builder.clone(), "version 2", "written by a later release"),
        (builder.clone(), "version 1 token a1", "is damaged"),
    ] {
        server.ask(&format!("hset {key} {damage}")).await;
        let error = api.client(builder.deadline(secs(3))).get(URL).send().await.unwrap_err();
        assert_eq!((ErrorKind::of(&error), api.count()), (ErrorKind::NoToken, 1));
        assert!(error.to_string().contains(text), "{error}");
    }
    let resilience = builder.build().unwrap();
    forget(&resilience);
    gets_200(&api.client_with(&resilience)).await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn forgetting_a_partition_reaches_the_store_from_a_replica_that_never_used_it() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let builder = sharing(server.valkey(), issuer.auth());
    let options = CallOptions::new().partition("x");
    issuer.api().client(builder.clone()).get(URL).options(options).send().await.unwrap();
    let (key, other) = (server.keys("token").await.remove(0), builder.build().unwrap());
    other.forget_partition_tokens("x");
    until("it is gone", async || server.ask(&format!("hexists {key} token")).await == "0").await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_full_table_keeps_a_tenant_whose_token_the_store_has_yet_to_forget() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let (relay, api) = (Relay::to(&server).await, issuer.api());
    let resilience = sharing(relay.valkey(), issuer.auth()).max_partitions(1).build().unwrap();
    let client = api.client_with(&resilience);
    let call = || client.get(URL).options(CallOptions::new().partition("x")).send();
    call().await.unwrap();
    relay.cut(true);
    for tenant in ["x", "y", "z"] {
        resilience.forget_partition_tokens(tenant);
    }
    sleep(ms(100)).await;
    relay.cut(false);
    call().await.unwrap();
    assert_eq!(api.headers("authorization"), ["Bearer a1", "Bearer a2"]);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn forgetting_reaches_a_store_that_was_out_of_reach() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let relay = Relay::to(&server).await;
    let resilience = sharing(relay.valkey(), issuer.auth()).build().unwrap();
    gets_200(&issuer.api().client_with(&resilience)).await;
    let key = server.keys("token").await.remove(0);
    relay.cut(true);
    forget(&resilience);
    sleep(secs(2)).await;
    assert_eq!(server.ask(&format!("hexists {key} token")).await, "1");
    relay.cut(false);
    until("it is gone", async || server.ask(&format!("hexists {key} token")).await == "0").await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn without_the_store_a_token_is_used_but_not_refreshed_unless_allowed() {
    let (mut server, issuer) = (Server::start().await, Issuer::default());
    let api = issuer.api();
    let strict = api.client(sharing(server.valkey(), issuer.auth()));
    let free = api.client(sharing(server.valkey(), issuer.auth().refresh_without_store(true)));
    join_all([&strict, &free].map(gets_200)).await;
    server.kill();
    join_all([&strict, &free].map(gets_200)).await;

    issuer.revoke();
    let hasty = history_of(strict.get(URL).options(CallOptions::new().deadline(secs(1)))).await;
    let cause = full_text(hasty.cause().unwrap());
    assert!(cause.contains("`Auth::refresh_without_store`"), "{cause}");
    assert_eq!(issuer.grant().newest, 1);
    gets_200(&free).await;
    tokio::join!(gets_200(&strict), server.restart());
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_store_that_has_lost_a_lock_gives_it_to_no_other_replica() {
    let (mut server, issuer) = (Server::start().await, Issuer::default());
    issuer.grant().delay = LOCK_LIFE * 4;
    let auth = issuer.auth().refresh_token_storage(issuer::Storage::new());
    let clients = replicas(3, &sharing(server.valkey(), auth), &issuer.api());
    let restart = async {
        until("a refresh has begun", async || issuer.grant().newest == 1).await;
        issuer.grant().delay = ms(0);
        server.restart().await;
    };
    tokio::join!(join_all(clients.iter().map(gets_200)), restart);
    // The first token may have been forgotten in what was lost, so the others fetch one after it.
    assert_eq!(issuer.grant().received, ["r0", "r1"]);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn the_others_go_on_without_a_frozen_holder_whose_late_token_is_dropped() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let (relay, api) = (Relay::to(&server).await, issuer.api());
    issuer.grant().delay = secs(5);
    let frozen = api.client(sharing(relay.valkey(), issuer.auth()));
    let others = replicas(2, &sharing(server.valkey(), issuer.auth()), &api);
    let meanwhile = async {
        until("a refresh has begun", async || issuer.grant().newest == 1).await;
        relay.cut(true);
        issuer.grant().delay = ms(0);
        gets_200(&others[0]).await;
        relay.cut(false);
    };
    tokio::join!(gets_200(&frozen), meanwhile);
    sleep(LOCK_LIFE).await;
    gets_200(&others[1]).await;
    assert_eq!(api.headers("authorization"), ["Bearer a2"; 3]);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_new_sign_in_through_one_replica_ends_the_pauses_of_all() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let api = issuer.api();
    let first = sharing(server.valkey(), issuer.auth()).build().unwrap();
    let others = replicas(2, &sharing(server.valkey(), issuer.auth()), &api);
    let fails = async |client: &ClientWithMiddleware| client.get(URL).send().await.is_err();
    for client in &others {
        issuer.grant().faults.push_back(Fault::Fails(RefreshError::permanent("revoked").into()));
        assert!(fails(client).await);
    }
    sleep(ms(1500)).await;
    assert!(fails(&others[0]).await, "nothing has changed yet");

    forget(&first);
    for client in &others {
        until("its pause has ended", async || !fails(client).await).await;
    }
    assert_eq!(issuer.grant().newest, 1);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_replica_in_a_pause_takes_the_token_that_another_has_fetched() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let clients = replicas(2, &sharing(server.valkey(), issuer.auth()), &issuer.api());
    issuer.grant().faults.push_back(Fault::Fails(RefreshError::permanent("revoked").into()));
    clients[0].get(URL).send().await.unwrap_err();
    gets_200(&clients[1]).await;
    until("it has the token", async || clients[0].get(URL).send().await.is_ok()).await;
    assert_eq!(issuer.grant().newest, 1);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_sign_in_during_the_refresh_that_fails_ends_the_pause_too() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let first = sharing(server.valkey(), issuer.auth()).build().unwrap();
    let other = issuer.api().client(sharing(server.valkey(), issuer.auth()));
    issuer.grant().faults.push_back(Fault::Fails(RefreshError::permanent("revoked").into()));
    issuer.grant().delay = secs(2);
    let sign_in = async {
        until("the refresh has begun", async || issuer.grant().faults.is_empty()).await;
        issuer.grant().delay = secs(0);
        forget(&first);
    };
    let (response, ()) = tokio::join!(other.get(URL).send(), sign_in);
    assert_eq!(response.unwrap().status(), 200);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_call_that_waits_for_the_next_refresh_takes_the_token_that_another_has_fetched() {
    let (server, issuer) = (Server::start().await, Issuer::default());
    let clients = replicas(2, &sharing(server.valkey(), issuer.auth()), &issuer.api());
    issuer.grant().faults.push_back(Fault::Fails(NotSent::retry_after(secs(120)).into()));
    let waiting = clients[0].get(URL).options(CallOptions::new().deadline(secs(300))).send();
    let fetch = async {
        until("the refresh has failed", async || issuer.grant().faults.is_empty()).await;
        gets_200(&clients[1]).await;
    };
    let (response, ()) = tokio::join!(timeout(secs(60), waiting), fetch);
    assert_eq!(response.unwrap().unwrap().status(), 200);
}
