//! Endpoints that fail or slow down, beside tower's balancer. All runs use real sockets and time.

mod contender;
mod region;
mod scenarios;
#[path = "../support/mod.rs"]
mod support;

use self::support::report;

fn main() {
    if !support::is_cargo_bench() {
        return;
    }
    report::comparison("Several endpoints", &["tower's p2c with peak EWMA"]);
    support::runtime().block_on(async {
        scenarios::one_of_three_fails().await;
        scenarios::one_of_eleven_slows_down().await;
        scenarios::writes_while_replies_are_lost().await;
    });
}
