//! What a healthy call costs, beside no middleware, reqwest's built-in retry and reqwest-retry.
//!
//! `BENCH_ROUNDS=20` makes a short run, which leaves the chart alone.

mod chart;
mod contender;
mod rounds;
#[path = "../support/mod.rs"]
mod support;

use std::{env, thread};

use reqwest::Url;
use serde::{Deserialize, Serialize};

use self::contender::{Contender, Workload};
use self::rounds::Rounds;
use self::support::api::Healthy;
use self::support::child::{self, Server};
use self::support::report;
use self::support::report::Target::{AtLeast, AtMost};

const ROUNDS: usize = 600;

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
    let many_over_one = gets.throughput(Contender::ManyApis, Contender::OneApi);
    println!("\n100 APIs over one: {many_over_one}.");
    check_targets(&gets);
    // The chart shows a full run of the default build.
    if chosen.is_none() && !cfg!(feature = "metrics") {
        chart::draw(&gets).expect("the chart can be written");
    }

    let post = Workload::Post(vec![b'x'; 1 << 20].into());
    print_costs("A 1 MiB POST", &Rounds::run(&server.url, &post, count.div_ceil(15)));

    print_contention(&server.url, count.div_ceil(3));
}

/// GETs on a runtime with a thread for each core, from two to four.
fn print_contention(url: &Url, count: usize) {
    let threads = thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
    let rounds = Rounds::run_on(threads, &Contender::ON_THREADS, url, &Workload::Get, count);
    report::header(
        &format!("A GET with five headers on {threads} threads, {} rounds", rounds.count()),
        &["Client", "Calls a second", "Over reqwest-retry"],
    );
    for contender in Contender::ON_THREADS {
        report::row([
            contender.name().to_owned(),
            format!("{:.0}", rounds.calls_a_second(contender)),
            rounds.throughput(contender, Contender::Retry).to_string(),
        ]);
    }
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

fn check_targets(gets: &Rounds) {
    use Contender::*;
    for (ours, over, least) in [
        (Plain, Retry, 0.97),
        (Ours, Retry, 0.95),
        (Real, Retry, 0.91),
        (Everything, Retry, 0.80),
        (ManyApis, OneApi, 0.95),
    ] {
        let measure = format!("{}, over {}", ours.name(), over.name());
        report::check(&measure, gets.throughput(ours, over).median(), AtLeast(least));
    }
    for (ours, most) in [(Plain, 15.0), (Ours, 27.0)] {
        let measure = format!("{}, allocations over bare", ours.name());
        report::check(&measure, gets.allocations_over_bare(ours).into(), AtMost(most));
    }
}
