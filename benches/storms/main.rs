//! Many calls at once against servers that fail or throttle: how many succeed, and what load the
//! server has to bear for it.

mod contender;
mod faults;
mod quotas;
mod server;
#[path = "../support/mod.rs"]
mod support;
mod tiers;

use std::time::Duration;

use self::contender::{Contender, start_table};
use self::quotas::Quota;
use self::server::Link;

const FAST: Quota =
    Quota { requests: 100, window: Duration::from_secs(1), round_trip: Duration::ZERO };
const SLOW: Quota = Quota { requests: 60, window: Duration::from_secs(60), ..FAST };
const DISTANT: Quota = Quota { round_trip: Duration::from_millis(200), ..FAST };

fn main() {
    if support::is_cargo_bench() {
        support::runtime().block_on(on_loopback());
        support::runtime().block_on(on_paused_time());
    }
}

async fn on_loopback() {
    start_table("On loopback", Contender::ALL);
    faults::dead().await;
    faults::flaky().await;
    faults::blip().await;
    faults::outage().await;
    FAST.compare("100 a second", Contender::ALL, Link::Loopback).await;
    quotas::no_quota().await;
    tiers::dead_backend().await;
}

async fn on_paused_time() {
    tokio::time::pause();
    start_table("On paused time", Contender::MIDDLEWARE);
    SLOW.compare("60 a minute", Contender::MIDDLEWARE, Link::InProcess).await;
    DISTANT.compare("100 a second, 200 ms away", Contender::MIDDLEWARE, Link::InProcess).await;
}
