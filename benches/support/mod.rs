//! What the benchmarks share.

#![allow(dead_code, reason = "each benchmark uses a part of it")]

pub(crate) mod api;
pub(crate) mod child;
pub(crate) mod clients;
pub(crate) mod load;
pub(crate) mod process;
pub(crate) mod report;
pub(crate) mod server;
pub(crate) mod stats;

use tokio::runtime::{Builder, Runtime};

/// `cargo test --all-targets` runs benchmarks too, unoptimised and without this flag.
pub(crate) fn is_cargo_bench() -> bool {
    std::env::args().any(|argument| argument == "--bench")
}

/// One thread, so that a client and a server's process each have a core even on a small machine.
pub(crate) fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `scenarios` on one thread, in simulated time.
pub(crate) fn paused(scenarios: impl Future<Output = ()>) {
    let mut runtime = Builder::new_current_thread();
    runtime.enable_all().start_paused(true).build().unwrap().block_on(scenarios);
}

/// Whether the command line has a word that is part of `name`, or has no word.
pub(crate) fn is_chosen(name: &str) -> bool {
    let mut words = std::env::args().skip(1).filter(|word| !word.starts_with('-')).peekable();
    words.peek().is_none() || words.any(|word| name.contains(&word))
}
