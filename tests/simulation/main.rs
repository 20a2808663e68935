//! The crate's promises, checked in thousands of random worlds on paused time.
//!
//! ```text
//! seed -> scenario: settings, reloads, calls, and a script of faults for each call
//!      -> trace:    what the server saw and did, and what each caller was told
//!      -> oracle:   the promises, as rules over the trace
//! ```
//!
//! These worlds have a few calls each. [`overload`] has worlds with thousands, and no faults.
//! [`regions`] has an API with several endpoints, which fail one by one. [`jobs`] has batches of calls.
//!
//! It uses only the public API. A seed replays exactly, and a failure prints its seed and its trace.
//! A thousand of the small worlds play by default. The ignored tests, which CI runs, play 100,000.
//! `SIMULATION_SEEDS` chooses other seeds, for all four kinds of world:
//!
//! ```sh
//! SIMULATION_SEEDS=4711 cargo test --features testing --test simulation
//! SIMULATION_SEEDS=0..1000000 cargo test --features testing --test simulation promises -- --nocapture
//! ```

mod apis;
mod call;
mod caller;
mod coverage;
mod fault;
mod issuer;
mod jobs;
mod join;
mod logs;
mod oracle;
mod overload;
mod page;
mod random;
mod regions;
mod run;
mod scenario;
mod server;
mod settings;
mod signer;
mod trace;
mod wire;

use std::ops::Range;
use std::time::Duration;
use std::{env, panic};

use self::coverage::Coverage;
use self::run::run;

const RUNS: u64 = 1000;
/// The coverage is judged from this many runs on. In fewer, a rare state can be missing by chance.
const RUNS_FOR_COVERAGE: u64 = 10_000;

/// Stands in every path, query, header, key, token, partition name and hook's error.
const SECRET: &str = "s3cret";

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Sleeps, unless `wait` is zero. A timer of no length would last until the runtime's next tick.
async fn pause(wait: Duration) {
    if !wait.is_zero() {
        tokio::time::sleep(wait).await;
    }
}

fn seeds(runs: u64) -> Range<u64> {
    let Ok(text) = env::var("SIMULATION_SEEDS") else { return 0..runs };
    let seed = |text: &str| text.parse().expect("SIMULATION_SEEDS is like `7` or `0..100`");
    match text.split_once("..") {
        Some((start, end)) => seed(start)..seed(end),
        None => seed(&text)..seed(&text) + 1,
    }
}

#[test]
fn the_promises_hold_under_faults() {
    check_promises(seeds(RUNS));
}

/// The long run has two halves, so that it uses two cores.
#[test]
#[ignore = "slow: 50,000 seeds"]
fn the_promises_hold_in_the_first_half_of_the_long_run() {
    check_promises(0..50_000);
}

#[test]
#[ignore = "slow: 50,000 seeds"]
fn the_promises_hold_in_the_second_half_of_the_long_run() {
    check_promises(50_000..100_000);
}

fn check_promises(seeds: Range<u64>) {
    let mut coverage = Coverage::default();
    for seed in seeds {
        let Ok(trace) = panic::catch_unwind(|| run(seed)) else {
            panic!("SIMULATION_SEEDS={seed} panics");
        };
        if let Err(breach) = oracle::judge(&trace) {
            panic!("{trace}\nSIMULATION_SEEDS={seed} breaks {breach}");
        }
        coverage.add(&trace);
    }
    println!("{coverage}");
    if coverage.runs >= RUNS_FOR_COVERAGE {
        assert_eq!(coverage.too_rare(), [""; 0], "too few runs reach these states");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..200 {
        assert_eq!(run(seed).to_string(), run(seed).to_string(), "seed {seed}");
    }
}
