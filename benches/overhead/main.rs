//! What a healthy call costs, beside no middleware, reqwest's built-in retry and reqwest-retry.
//!
//! `BENCH_ROUNDS=20` makes a short run, which leaves the chart alone.

mod chart;
mod contender;
mod rounds;
#[path = "../support/mod.rs"]
mod support;

use std::env;

use serde::{Deserialize, Serialize};

use self::contender::{Contender, Workload};
use self::rounds::Rounds;
use self::support::api::Healthy;
use self::support::child::{self, Server};
use self::support::report::Target::{Above, AtLeast, AtMost, Under};
use self::support::report::{self, Target};

const ROUNDS: usize = 150;

#[derive(Serialize, Deserialize)]
enum Role {
    Server,
}

fn main() {
    match child::role() {
        Some(Role::Server) => child::serve(Healthy),
        None if support::is_cargo_bench() => benchmark(),
        None => {}
    }
}

fn benchmark() {
    let chosen = env::var("BENCH_ROUNDS").ok();
    let count = chosen.as_ref().map_or(ROUNDS, |it| it.parse().expect("BENCH_ROUNDS is a number"));
    assert!(count > 0, "BENCH_ROUNDS must be at least 1");
    let server = Server::start(&Role::Server);

    let gets = Rounds::run(&server.url, &Workload::Get, count);
    print_costs("A GET with five headers", &gets);
    print_targets(&gets);
    // The chart shows a full run of the default build.
    if chosen.is_none() && !cfg!(feature = "metrics") {
        chart::draw(&gets).expect("the chart can be written");
    }

    let post = Workload::Post(vec![b'x'; 1 << 20].into());
    print_costs("A 1 MiB POST", &Rounds::run(&server.url, &post, count.div_ceil(4)));
}

fn print_costs(workload: &str, rounds: &Rounds) {
    report::header(
        &format!("{workload}, {} rounds", rounds.count()),
        &["Client", "Calls a second", "Over bare", "Over reqwest-retry", "Allocations over bare"],
    );
    for contender in Contender::ALL {
        report::row([
            contender.name().to_owned(),
            format!("{:.0}", rounds.calls_a_second(contender)),
            format!("{:.3}", rounds.throughput(contender, Contender::Bare).median()),
            rounds.throughput(contender, Contender::Retry).to_string(),
            rounds.allocations_over_bare(contender).to_string(),
        ]);
    }
}

fn print_targets(gets: &Rounds) {
    report::header("Targets for the GET", &["Measure", "Figure", "Must reach", "Aim"]);
    let row = |measure: &str, figure: f64, decimals: usize, targets: [Target; 2]| {
        let [must, aim] =
            targets.map(|it| format!("{it}: {}", report::verdict(it.is_met_by(figure))));
        report::row([measure, &format!("{figure:.decimals$}"), &must, &aim]);
    };
    let [plain, prepared] = [Contender::Plain, Contender::Prepared];
    let speed = |of| gets.throughput(of, Contender::Retry).median();
    let extra = |of| f64::from(gets.allocations_over_bare(of));
    row("Throughput over reqwest-retry's, plain", speed(plain), 3, [AtLeast(0.97), Above(1.0)]);
    row("The same, prepared", speed(prepared), 3, [AtLeast(0.93), AtLeast(1.0)]);
    row("Allocations over bare, plain", extra(plain), 0, [AtMost(15.0), Under(10.0)]);
    row("The same, prepared", extra(prepared), 0, [AtMost(27.0), Under(22.0)]);
}
