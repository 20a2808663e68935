//! The store's clock steps while it runs. `setbacks.rs` has the failover to another clock.

use futures_util::future::join_all;
use reqwest_resilience::Valkey;
use tokio::time::sleep;

use crate::outages::BusyLimit;
use crate::relay::Relay;
use crate::server::{PROGRAMS, Server};
use crate::support::issuer::{Fault, Issuer, Storage};
use crate::support::*;
use crate::tokens::sharing;
use crate::{URL, for_each, gets_200, keep_busy, replicas, until};

/// In seconds. Two hours ahead, most keys have expired.
const STEPS: [i64; 3] = [-90, 90, 7200];

async fn for_each_step(steps: &[i64], test: impl AsyncFn(Server, i64)) {
    let cases = steps.iter().flat_map(|&step| PROGRAMS.map(|program| (program, step)));
    for_each(cases, async |(program, step)| test(Server::with_clock(program).await, step).await)
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_limit_goes_on_with_no_pause_and_no_burst() {
    for_each_step(&STEPS, async |server, step| {
        let busy = BusyLimit::start(server.valkey(), &server).await;
        busy.keeps_its_pace_through(server.set_clock(step)).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_live_holder_keeps_its_lock() {
    for_each_step(&STEPS, async |server, step| {
        let issuer = Issuer::default();
        issuer.grant().delay = secs(8);
        let auth = issuer.auth().refresh_token_storage(Storage::new());
        let builder = sharing(Valkey::new(server.url()).unwrap(), auth);
        let clients = replicas(3, &builder, &issuer.api());
        let meanwhile = async {
            until("the refresh has begun", async || issuer.grant().newest == 1).await;
            issuer.grant().delay = secs(0);
            server.set_clock(step).await;
        };
        tokio::join!(join_all(clients.iter().map(gets_200)), meanwhile);
        // After a step back the first token is not shared, so the others fetch one.
        assert_eq!(issuer.grant().received, ["r0", "r1"][..if step < 0 { 2 } else { 1 }]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_dead_holder_loses_its_lock() {
    for_each_step(&STEPS, async |server, step| {
        let (issuer, relay) = (Issuer::default(), Relay::to(&server).await);
        issuer.grant().delay = secs(600);
        let _dead = keep_busy(&replicas(1, &sharing(relay.valkey(), issuer.auth()), &issuer.api()));
        until("the refresh has begun", async || issuer.grant().newest == 1).await;
        issuer.grant().delay = secs(0);
        relay.cut(true);
        server.set_clock(step).await;
        gets_200(&issuer.api().client(sharing(server.valkey(), issuer.auth()))).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn an_expired_token_is_not_sent() {
    for_each_step(&STEPS, async |server, step| {
        let (issuer, api) = (Issuer::default(), Api::script([ok()]));
        issuer.grant().life = Some(secs(1));
        let clients = replicas(2, &sharing(server.valkey(), issuer.auth()), &api);
        gets_200(&clients[0]).await;
        server.set_clock(step).await;
        sleep(secs(1)).await;
        gets_200(&clients[1]).await;
        assert_eq!(api.headers("authorization"), ["Bearer a1", "Bearer a2"]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn the_newest_mark_is_kept_among_many() {
    for_each_step(&[-90], async |server, step| {
        let issuer = Issuer::default();
        let auth = issuer.auth().refresh_token_storage(Storage::new());
        let clients = replicas(2, &sharing(server.valkey(), auth), &issuer.api());
        for _ in 0..20 {
            gets_200(&clients[0]).await;
            issuer.revoke();
        }
        server.set_clock(step).await;
        issuer.grant().faults.push_back(Fault::LosesReply);
        for client in &clients {
            let _ = client.get(URL).send().await;
        }
        assert_eq!(issuer.grant().received, Vec::from_iter((0..=20).map(|n| format!("r{n}"))));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_replica_that_has_gone_is_not_counted() {
    for_each_step(&[-3600], async |server, step| {
        let [_alive, gone] =
            [(); 2].map(|()| quick().shared_state(server.valkey()).build().unwrap());
        server.counts(2).await;
        drop(gone);
        server.set_clock(step).await;
        server.counts(1).await;
    })
    .await;
}
