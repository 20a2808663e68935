//! A store that goes back to older data: it restarts from a snapshot, or a copy that lags takes over.

use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::Valkey;
use tokio::time::sleep;

use crate::outages::BusyLimit;
use crate::relay::Relay;
use crate::server::{PROGRAMS, Program, Server};
use crate::stored::{call_as_its_tenant, plant_token};
use crate::support::daemon::Daemon;
use crate::support::issuer::{Fault, Issuer, Storage};
use crate::support::*;
use crate::tokens::sharing;
use crate::{URL, for_each, forget, gets_200, replicas, until};

#[derive(Clone, Copy, Debug)]
enum Setback {
    Snapshot,
    /// The copy's clock is so many seconds ahead.
    Failover(i64),
}

struct Store {
    server: Server,
    copy: Option<Server>,
    relay: Relay,
}

impl Store {
    async fn start(program: Program, setback: Setback) -> Self {
        let server = Server::of(program, Daemon::reserve(), "").await;
        let mut store = Self { relay: Relay::to(&server).await, server, copy: None };
        if let Setback::Failover(ahead) = setback {
            let copy = store.copy.insert(Server::with_clock(program).await);
            copy.set_clock(ahead).await;
            copy.ask(&format!("replicaof 127.0.0.1 {}", store.server.daemon.address.port())).await;
            copy.says("info replication", "master_link_status:up").await;
        }
        store
    }

    fn valkey(&self) -> Valkey {
        Valkey::new(&self.relay.url).unwrap()
    }

    /// What is written after this will be lost.
    async fn save(&self) {
        let Some(copy) = &self.copy else { return assert_eq!(self.server.ask("save").await, "OK") };
        self.server.ask("set marker arrived").await;
        copy.says("get marker", "arrived").await;
        // The copy loses its link, and cannot log in again.
        copy.ask("config set masterauth wrong").await;
        assert_eq!(copy.ask("client kill type master").await, "1");
    }

    /// Starts two replicas that share a refresh token, and saves before either has called.
    async fn saved_with_two_replicas(
        &self,
        issuer: &Issuer,
        storage: Storage,
    ) -> Vec<ClientWithMiddleware> {
        let builder = sharing(self.valkey(), issuer.auth().refresh_token_storage(storage));
        let clients = replicas(2, &builder, &issuer.api());
        self.server.counts(2).await;
        self.save().await;
        clients
    }

    async fn go_back(&mut self) {
        let Some(copy) = self.copy.take() else { return self.server.crash().await };
        self.server.kill();
        copy.ask("replicaof no one").await;
        self.relay.lead_to(&copy);
        self.server = copy;
    }

    /// Waits until `forget_token` has reached it.
    async fn has_forgotten(&self) {
        let key = self.server.keys("token").await.remove(0);
        self.server.says(&format!("hexists {key} forgotten"), "1").await;
    }
}

async fn for_each_store(test: impl AsyncFn(Store)) {
    let setbacks = [Setback::Snapshot, Setback::Failover(-90), Setback::Failover(90)];
    let cases = PROGRAMS.into_iter().flat_map(|program| setbacks.map(|setback| (program, setback)));
    for_each(cases, async |(program, setback)| test(Store::start(program, setback).await).await)
        .await;
}

async fn is_refused_as_spent(client: &ClientWithMiddleware) {
    let error = client.get(URL).send().await.unwrap_err();
    assert!(error.to_string().contains("has been sent before"), "{error}");
}

/// The replica that forgets the token is gone before the store goes back.
async fn sends_no_forgotten_token(mut store: Store) {
    let issuer = Issuer::default();
    let (api, builder) = (issuer.api(), sharing(store.valkey(), issuer.auth()));
    let first = builder.clone().build().unwrap();
    gets_200(&api.client_with(&first)).await;
    store.save().await;
    forget(&first);
    store.has_forgotten().await;
    drop(first);
    store.go_back().await;
    for client in replicas(2, &builder, &api) {
        gets_200(&client).await;
    }
    assert_eq!(api.headers("authorization"), ["Bearer a1", "Bearer a2", "Bearer a2"]);
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_forgotten_token_is_not_sent() {
    for_each_store(sends_no_forgotten_token).await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_forgotten_token_is_not_sent_by_a_user_without_info_and_evalsha() {
    for_each(PROGRAMS, async |program| {
        let user = "--user shop on >secret ~resilience:* +eval +time +@read +@write";
        let server = Server::of(program, Daemon::reserve(), user).await;
        let mut relay = Relay::to(&server).await;
        relay.url = relay.url.replace("//", "//shop:secret@");
        sends_no_forgotten_token(Store { server, copy: None, relay }).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_snapshot_from_before_the_first_era_is_noticed_by_a_replica_that_has_seen_one() {
    for_each(PROGRAMS, async |program| {
        let (mut store, api) =
            (Store::start(program, Setback::Snapshot).await, Api::script([ok()]));
        plant_token(&store.server).await;
        store.save().await;
        let builder = sharing(store.valkey(), Issuer::default().auth());
        let resilience = builder.clone().build().unwrap();
        call_as_its_tenant(&api.client_with(&resilience)).await;
        store.server.counts(1).await;
        resilience.forget_partition_tokens("acme");
        store.has_forgotten().await;
        store.go_back().await;
        store.server.says("exists resilience:{c}:era", "1").await;
        call_as_its_tenant(&api.client(builder)).await;
        assert_eq!(api.headers("authorization"), ["Bearer stored", "Bearer a1"]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_running_refresh_keeps_its_lock_and_its_token_stays_forgotten() {
    for_each_store(async |mut store| {
        let (issuer, api) = (Issuer::default(), Api::script([ok()]));
        let builder = sharing(store.valkey(), issuer.auth().refresh_token_storage(Storage::new()));
        let [holder, other] = [(); 2].map(|()| builder.clone().build().unwrap());
        let clients = [&holder, &other].map(|resilience| api.client_with(resilience));
        // The old data then names an earlier holder of the lock.
        gets_200(&clients[0]).await;
        forget(&holder);
        store.has_forgotten().await;
        store.save().await;

        // The refresh outlasts the time in which the store grants no lock.
        issuer.grant().delay = secs(8);
        let meanwhile = async {
            until("the refresh has begun", async || issuer.grant().newest == 2).await;
            issuer.grant().delay = secs(0);
            forget(&other);
            let key = store.server.keys("token").await.remove(0);
            let running = store.server.ask(&format!("hget {key} holder")).await;
            store.server.says(&format!("hget {key} void"), &running).await;
            store.go_back().await;
            clients[1].get(URL).header("replica", "other").send().await.unwrap();
        };
        tokio::join!(gets_200(&clients[0]), meanwhile);
        assert_eq!(issuer.grant().received, ["r0", "r1", "r2"]);
        let seen = api.seen();
        let of_other = seen.iter().find(|seen| seen.header("replica").is_some()).unwrap();
        assert_eq!(of_other.header("authorization"), Some("Bearer a3"));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_refresh_token_whose_reply_was_lost_is_not_sent_again() {
    for_each_store(async |mut store| {
        let issuer = Issuer::default();
        let clients = store.saved_with_two_replicas(&issuer, Storage::new()).await;
        issuer.grant().faults.push_back(Fault::LosesReply);
        is_refused_as_spent(&clients[0]).await;
        store.go_back().await;
        is_refused_as_spent(&clients[1]).await;
        assert_eq!(issuer.grant().received, ["r0"]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_refresh_token_whose_successor_is_not_stored_yet_is_not_sent_again() {
    for_each_store(async |mut store| {
        let (issuer, storage) = (Issuer::default(), Storage::new());
        let clients = store.saved_with_two_replicas(&issuer, storage.clone()).await;
        storage.row().fails_to_store = true;
        gets_200(&clients[0]).await;
        store.go_back().await;
        is_refused_as_spent(&clients[1]).await;
        assert_eq!(issuer.grant().received, ["r0"]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_mark_that_the_user_has_removed_is_not_put_back() {
    for_each_store(async |mut store| {
        let issuer = Issuer::default();
        let builder = sharing(store.valkey(), issuer.auth().refresh_token_storage(Storage::new()));
        let (first, other) = (issuer.api().client(builder.clone()), builder.build().unwrap());
        issuer.grant().faults.push_back(Fault::LosesReply);
        is_refused_as_spent(&first).await;
        forget(&other);
        store.has_forgotten().await;
        store.save().await;
        store.go_back().await;
        gets_200(&issuer.api().client_with(&other)).await;
        assert_eq!(issuer.grant().received, ["r0", "r0"]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_limit_goes_on_with_no_pause_and_no_second_burst() {
    for_each_store(async |mut store| {
        let busy = BusyLimit::start(store.valkey(), &store.server).await;
        store.save().await;
        // By the old data, the bucket has saved up the units of all this time.
        sleep(secs(8)).await;
        busy.keeps_its_pace_through(store.go_back()).await;
    })
    .await;
}
