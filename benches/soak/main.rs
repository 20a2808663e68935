//! Long runs and crowds: whether memory, tasks and sockets stay flat, and time in proportion.
//!
//! Each run has a process of its own. The crowd needs `ulimit -n` above 10,100.

mod servers;
#[path = "../support/mod.rs"]
mod support;
mod usage;
mod workload;

use serde::{Deserialize, Serialize};

use self::servers::{Faulty, Gate};
use self::support::api;
use self::support::child::{self, Server};
use self::support::report::Target::{AtLeast, AtMost, Exactly};
use self::support::report::{self, Target};
use self::usage::{Growth, Usage};
use self::workload::{CALLS_A_RELOAD, Contender, Workload};

const SHORT: u32 = 100_000;
const LONG: u32 = 1_000_000;
const CROWD: u32 = 10_000;
/// A leak of one small allocation a call would take memory far past this.
const FLAT: Target = AtMost(1.25);
/// The pool keeps each spare connection until a fault closes it, so a longer run peaks higher.
const POOL_FLAT: Target = AtMost(1.5);
const IN_PROPORTION: Target = AtMost(12.5);

#[derive(Serialize, Deserialize)]
enum Role {
    FaultyServer,
    GateServer,
    Client { workload: Workload, calls: u32, url: String },
}

fn main() {
    match child::role() {
        Some(Role::FaultyServer) => child::serve(Faulty),
        Some(Role::GateServer) => child::serve(Gate::opening_at(CROWD)),
        Some(Role::Client { workload, calls, url }) => {
            let run = Usage::of(calls, workload.run(calls, url.parse().unwrap()));
            child::tell_parent(&support::runtime().block_on(run));
        }
        None if support::is_cargo_bench() => benchmark(),
        None => {}
    }
}

fn benchmark() {
    report::comparison("Long runs and crowds", &["reqwest-retry"]);
    mixed_faults();
    crowd();
    report::comparison("Partitions and reloads", &[]);
    growth(Workload::Partitions, 1, "partitions");
    growth(Workload::Reloads, CALLS_A_RELOAD, "reloads");
}

fn run(workload: Workload, calls: u32, server: Option<Role>) -> Usage {
    let server = server.as_ref().map(Server::start);
    let url = server.as_ref().map_or_else(api::nowhere, |server| server.url.clone()).into();
    child::run(&Role::Client { workload, calls, url })
}

fn mixed_faults() {
    let [short, long] = [SHORT, LONG].map(|calls| {
        let [ours, peer] = Contender::ALL
            .map(|it| run(Workload::MixedFaults(it), calls, Some(Role::FaultyServer)));
        let measures = [
            Usage::SUCCESS_RATE.must_be(AtLeast(99.5)),
            Usage::SECONDS,
            Usage::MEMORY,
            Usage::TASKS,
            Usage::SOCKETS,
        ];
        report::compare(&format!("Mixed faults, {calls} calls"), &measures, &ours, [Some(peer)]);
        (ours, peer)
    });
    let measures = [
        Growth::TIME.must_be(IN_PROPORTION),
        Growth::MEMORY.must_be(FLAT),
        Growth::TASKS.must_be(POOL_FLAT),
        Growth::SOCKETS.must_be(POOL_FLAT),
    ];
    let (ours, peer) = (Growth(short.0, long.0), Growth(short.1, long.1));
    report::compare("Ten times the calls", &measures, &ours, [Some(peer)]);
}

fn crowd() {
    let [ours, peer] =
        Contender::ALL.map(|it| run(Workload::Crowd(it), CROWD, Some(Role::GateServer)));
    let measures = [Usage::SUCCESS_RATE.must_be(Exactly(100.0)), Usage::SECONDS, Usage::MEMORY];
    report::compare(&format!("{CROWD} calls in flight"), &measures, &ours, [Some(peer)]);
}

/// Runs a workload that needs no socket, and makes one of its `things` in so many calls.
fn growth(workload: Workload, calls_each: u32, things: &str) {
    let [short, long] = [SHORT, LONG].map(|calls| {
        let usage = run(workload, calls, None);
        let measures = [Usage::SUCCESS_RATE.must_be(Exactly(100.0)), Usage::SECONDS, Usage::MEMORY];
        report::compare(&format!("{} {things}", calls / calls_each), &measures, &usage, []);
        usage
    });
    let measures = [Growth::TIME.must_be(IN_PROPORTION), Growth::MEMORY.must_be(FLAT)];
    report::compare(&format!("Ten times the {things}"), &measures, &Growth(short, long), []);
}
