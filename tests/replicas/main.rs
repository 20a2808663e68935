//! Limits and tokens that replicas share, through a real server. Each `Resilience` is one replica.
//!
//! The tests that need a server are ignored unless asked for. They need `redis-server`, `redis-cli`,
//! `valkey-server` and `cc` on the `PATH`. `.ci/tools` installs the servers.
//!
//! ```text
//! cargo test --workspace --all-features --test replicas -- --include-ignored
//! ```
//!
//! The store's clock cannot be paused. So these tests check what must not happen however slow the
//! machine is, and leave it to the benchmark to show how much of a quota is used.

#![cfg(unix)]
#![expect(unreachable_pub, reason = "nothing in a test binary is reachable")]

mod clocks;
mod clusters;
mod connecting;
mod crowds;
mod limits;
mod outages;
mod relay;
mod rotation;
mod server;
mod setbacks;
mod stored;
#[allow(dead_code, unused_imports, reason = "these tests need only a part of it")]
#[path = "../it/support/mod.rs"]
mod support;
mod tokens;

use std::fmt::Debug;
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::join_all;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{Resilience, ResilienceBuilder};
use support::{Api, ms, secs};
use tokio::task::JoinSet;

/// Where the in-process API is.
const URL: &str = "http://127.0.0.1:1";
const KEY: [u8; 32] = [7; 32];

/// Waits for `condition`, and fails the test if that takes a minute.
async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < secs(60), "waited in vain until {what}");
        tokio::time::sleep(ms(10)).await;
    }
}

/// Runs a test for all `cases` at once, since each mostly waits.
async fn for_each<C: Copy + Debug>(cases: impl IntoIterator<Item = C>, test: impl AsyncFn(C)) {
    let run = async |case| AssertUnwindSafe(test(case)).catch_unwind().await.err().map(|_| case);
    let failed = Vec::from_iter(join_all(cases.into_iter().map(run)).await.into_iter().flatten());
    assert!(failed.is_empty(), "it failed for {failed:?}");
}

async fn more_calls(api: &Api, count: usize) {
    let goal = api.count() + count;
    until("more calls have gone", async || api.count() >= goal).await;
}

fn replicas(count: usize, builder: &ResilienceBuilder, api: &Api) -> Vec<ClientWithMiddleware> {
    (0..count).map(|_| api.client(builder.clone())).collect()
}

async fn gets_200(client: &ClientWithMiddleware) {
    assert_eq!(client.get(URL).send().await.unwrap().status(), 200);
}

/// Keeps four calls waiting in each client, with its number in their header `replica`.
fn keep_busy(clients: &[ClientWithMiddleware]) -> JoinSet<()> {
    let callers = clients.iter().cloned().enumerate().flat_map(|caller| vec![caller; 4]);
    JoinSet::from_iter(callers.map(|(number, client)| async move {
        loop {
            client.get(URL).header("replica", number).send().await.unwrap();
        }
    }))
}

/// The most requests that the API has had within any time of this `length`.
fn most_within(api: &Api, length: Duration) -> usize {
    let times = api.times();
    let from =
        |at: usize| times[at..].partition_point(|time| *time < times[at] + length.as_millis());
    (0..times.len()).map(from).max().unwrap_or(0)
}

fn forget(resilience: &Resilience) {
    resilience.forget_token(&URL.parse().unwrap());
}
