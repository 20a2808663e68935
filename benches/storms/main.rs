//! Many calls at once against servers that fail or throttle: how many succeed, and what load the
//! server has to bear for it.
//!
//! Name `bursts` or `lasting` to run only that part. `sockets` repeats some of the lasting load in
//! real time, and runs only if it is named.

mod contender;
mod faults;
mod lasting;
mod quotas;
#[path = "../support/mod.rs"]
mod support;
mod tiers;

use std::time::Duration;

use self::contender::{Contender, start_table};
use self::quotas::Quota;
use self::support::server::Link;

const FAST: Quota =
    Quota { requests: 100, window: Duration::from_secs(1), round_trip: Duration::ZERO };
const SLOW: Quota = Quota { requests: 60, window: Duration::from_secs(60), ..FAST };
const DISTANT: Quota = Quota { round_trip: Duration::from_millis(200), ..FAST };

fn main() {
    if !support::is_cargo_bench() {
        return;
    }
    let named = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with('-')));
    let default = ["bursts".into(), "lasting".into()];
    for part in if named.is_empty() { &default[..] } else { &named } {
        match part.as_str() {
            "bursts" => {
                support::runtime().block_on(on_loopback());
                support::paused(on_paused_time());
            }
            "lasting" => support::paused(lasting::on_paused_time()),
            "sockets" => support::runtime().block_on(lasting::on_sockets()),
            _ => panic!("the parts are `bursts`, `lasting` and `sockets`, and not {part:?}"),
        }
    }
}

async fn on_loopback() {
    start_table("On loopback", Contender::ALL);
    faults::flaky().await;
    faults::blip().await;
    faults::outage().await;
    FAST.compare("100 a second", Contender::ALL, Link::Loopback).await;
    quotas::no_quota().await;
    tiers::dead_backend().await;
}

async fn on_paused_time() {
    start_table("On paused time", Contender::MIDDLEWARE);
    SLOW.compare("60 a minute", Contender::MIDDLEWARE, Link::InProcess).await;
    DISTANT.compare("100 a second, 200 ms away", Contender::MIDDLEWARE, Link::InProcess).await;
}
