//! The slow tail, a download that keeps breaking, and the rate and memory of large transfers.

mod feed;
mod file;
mod hedging;
mod resuming;
mod streaming;
#[path = "../support/mod.rs"]
mod support;

use serde::{Deserialize, Serialize};

use self::file::FileServer;
use self::streaming::Transfer;
use self::support::{child, report};

#[derive(Serialize, Deserialize)]
enum Role {
    Server { size: u64 },
    Client { transfer: Transfer, size: u64, url: String },
}

fn main() {
    match child::role() {
        Some(Role::Server { size }) => child::serve(FileServer::new(size, 0)),
        Some(Role::Client { transfer, size, url }) => {
            let runtime = support::runtime();
            let task = runtime.spawn(async move { transfer.run(size, &url).await });
            child::tell_parent(&runtime.block_on(task).unwrap());
        }
        None if support::is_cargo_bench() => benchmark(),
        None => {}
    }
}

fn benchmark() {
    if support::is_chosen("faults") {
        report::comparison("Slow replies and cut connections", &["reqwest-retry"]);
        support::runtime().block_on(async {
            hedging::slow_tail().await;
            hedging::all_slow().await;
            resuming::cut_download().await;
        });
    }
    report::comparison("Streamed transfers, against bare reqwest", &["reqwest-retry"]);
    streaming::compare_all();
}
