//! Load that lasts: calls keep arriving, whatever became of the earlier ones.

mod capacity;
mod chart;
mod client;
mod limits;
mod llm;
mod quotas;
mod run;
mod shared_server;

use crate::support::report;
use crate::support::server::Link;

pub(crate) async fn on_paused_time() {
    start_table("Above a fixed limit");
    limits::overload().await;
    limits::priorities().await;
    start_table("An unknown capacity");
    capacity::overload().await;
    capacity::changing().await;
    capacity::healthy().await;
    start_table("Quotas");
    quotas::hidden().await;
    quotas::advertised().await;
    llm::tokens().await;
    chart::draw().await.expect("the chart can be written");
}

/// This crate alone, with all scenarios at once, since each takes five real minutes.
pub(crate) async fn on_sockets() {
    report::comparison("On real sockets", &[]);
    tokio::join!(limits::confirm(Link::Loopback), capacity::confirm(Link::Loopback));
}

fn start_table(title: &str) {
    report::comparison(title, &["reqwest-retry", "tower"]);
}
