//! A shared limit while the store is killed, hangs, restarts or is too new.

use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{RateLimit, Resilience, ResilienceBuilder, Valkey};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::server::Server;
use crate::support::*;
use crate::{gets_200, keep_busy, more_calls, most_within, replicas, until};

fn limited(valkey: Valkey, limit: RateLimit) -> ResilienceBuilder {
    Resilience::builder().shared_state(valkey).rate_limit(limit.shared(true))
}

/// One replica that uses up a limit of 20 a second with a large burst.
pub struct BusyLimit {
    api: Api,
    calls: JoinSet<()>,
    /// Nine are idle. They keep the part of the burst small that one may use without the store.
    _clients: Vec<ClientWithMiddleware>,
}

impl BusyLimit {
    pub async fn start(valkey: Valkey, server: &Server) -> Self {
        let api = Api::script([ok()]);
        let clients = replicas(10, &limited(valkey, RateLimit::per_second(20).burst(200)), &api);
        server.counts(10).await;
        // With many calls waiting, a wrong burst shows even if round trips are slow.
        let (calls, started) = (keep_busy(&vec![clients[0].clone(); 10]), api.elapsed());
        more_calls(&api, 40).await;
        // By then it has used what was saved up, and has had a heartbeat that counted all ten.
        until("3 s have passed", async || api.elapsed() > started + secs(3)).await;
        Self { api, calls, _clients: clients }
    }

    pub async fn keeps_its_pace_through(mut self, fault: impl Future<Output = ()>) {
        let before = self.api.count();
        fault.await;
        more_calls(&self.api, 160).await;
        assert!(self.calls.try_join_next().is_none(), "a call has failed");
        let times = self.api.times();
        let took = times[before + 159] - times[before];
        assert!(took > 4000, "8 s of calls took {took} ms");
    }
}

async fn keeps_to_the_quota(fail: fn(&mut Server), recover: impl AsyncFnOnce(&mut Server)) {
    let (mut server, api) = (Server::start().await, Api::script([ok()]));
    let clients = replicas(4, &limited(server.valkey(), RateLimit::per_second(100)), &api);
    server.counts(4).await;
    let mut busy = keep_busy(&clients);
    // By then each has had a heartbeat that counted all four.
    more_calls(&api, 250).await;
    fail(&mut server);
    more_calls(&api, 200).await;
    recover(&mut server).await;
    more_calls(&api, 200).await;
    assert!(busy.try_join_next().is_none(), "a call has failed");
    assert!(most_within(&api, secs(2)) <= 230, "{}", most_within(&api, secs(2)));

    drop(busy);
    let api_alone = api.count();
    let _busy = keep_busy(&clients[..1]);
    let in_last_second =
        || api.seen()[api_alone..].iter().filter(|seen| seen.at + secs(1) > api.elapsed()).count();
    until("one replica can use more than its part again", async || in_last_second() > 50).await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn while_it_is_dead_and_after_it_restarts_empty() {
    keeps_to_the_quota(Server::kill, Server::restart).await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn while_it_hangs() {
    keeps_to_the_quota(
        |server| server.daemon.signal("STOP"),
        async |server| server.daemon.signal("CONT"),
    )
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_store_that_has_lost_its_data_grants_no_burst() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let builder = limited(server.valkey(), RateLimit::per_second(20).burst(1000));
    let _busy = keep_busy(&replicas(2, &builder, &api));
    more_calls(&api, 10).await;
    server.ask("flushall").await;
    more_calls(&api, 30).await;
    assert!(most_within(&api, secs(1)) < 35, "{}", most_within(&api, secs(1)));
}

#[tokio::test]
async fn a_replica_that_never_saw_the_store_keeps_to_the_setting() {
    let ((url, _port), api) = (net::refusing(), Api::script([ok()]));
    let valkey = Valkey::new(url.replace("http", "redis")).unwrap().replicas(5);
    let _busy = keep_busy(&replicas(1, &limited(valkey, RateLimit::per_second(100)), &api));
    more_calls(&api, 30).await;
    assert!(most_within(&api, secs(1)) <= 22, "{}", most_within(&api, secs(1)));
}

#[tokio::test(start_paused = true)]
async fn a_call_with_little_time_does_not_spend_it_all_on_a_silent_store() {
    let (silent, api) = (net::never_handshakes().await, Api::script([ok()]));
    let valkey = Valkey::new(format!("redis://{}", silent.address)).unwrap();
    gets_200(&api.client(limited(valkey, RateLimit::per_second(100)).deadline(ms(300)))).await;
    assert!(api.elapsed() <= ms(151));
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_quota_of_a_later_release_is_left_alone() {
    let (server, api) = (Server::start().await, Api::script([ok()]));
    let client = api.client(limited(server.valkey(), RateLimit::per_second(100)));
    gets_200(&client).await;
    sleep(ms(500)).await;
    let key = server.keys("quota").await.remove(0);
    assert_eq!(server.ask(&format!("hget {key} version")).await, "1");
    server.ask(&format!("hset {key} version 2")).await;
    let before = server.ask(&format!("hgetall {key}")).await;
    gets_200(&client).await;
    assert_eq!(server.ask(&format!("hgetall {key}")).await, before);
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn an_admin_page_can_see_that_the_store_is_down() {
    let mut server = Server::start().await;
    let resilience = quick().shared_state(server.valkey()).build().unwrap();
    server.counts(1).await;
    assert!(!resilience.is_store_down());
    server.kill();
    crate::until("it is seen to be down", async || resilience.is_store_down()).await;
    server.restart().await;
    crate::until("it is seen to be back", async || !resilience.is_store_down()).await;
}
