//! Whole jobs, with every client at its default settings: how many calls succeed, with how many
//! requests, and in what time.
//!
//! Name `paused` or `sockets` to run only that part. `JOBS_VARIANTS=1` prints each variant of a row.

mod batches;
mod contender;
mod lasting;
mod neighbours;
mod peers;
mod site;
#[path = "../support/mod.rs"]
mod support;
mod table;

use self::support::server::Link;

fn main() {
    if !support::is_cargo_bench() {
        return;
    }
    let named = Vec::from_iter(std::env::args().skip(1).filter(|name| !name.starts_with('-')));
    let default = ["paused".into(), "sockets".into()];
    for part in if named.is_empty() { &default[..] } else { &named } {
        match part.as_str() {
            "paused" => support::paused(on_paused_time()),
            "sockets" => support::runtime().block_on(on_sockets()),
            _ => panic!("the parts are `paused` and `sockets`, and not {part:?}"),
        }
    }
}

async fn on_paused_time() {
    table::start("On paused time");
    batches::restarts(Link::InProcess).await;
    batches::other_calls().await;
    batches::quotas(Link::InProcess).await;
    lasting::long_deadline().await;
    lasting::outage().await;
    neighbours::tiers().await;
    neighbours::shared_partition().await;
    neighbours::unpolled().await;
    batches::hard_cases().await;
}

async fn on_sockets() {
    table::start("On real sockets");
    batches::restarts(Link::Loopback).await;
    batches::quotas(Link::Loopback).await;
}
