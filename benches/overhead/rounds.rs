//! Interleaved rounds, and the paired ratios that they give.

use std::collections::BTreeMap;

use rand::seq::SliceRandom;
use reqwest::Url;

use crate::contender::{Contender, Runner, Workload};
use crate::support::stats::Sample;

/// Where a client's buffers and sockets happen to lie shifts its speed for as long as it lives, so
/// each set of rounds has new clients.
const ROUNDS_A_SET: usize = 5;

type Round = BTreeMap<Contender, f64>;

pub(crate) struct Rounds {
    calls_a_second: Vec<Round>,
    allocations: Vec<Round>,
}

impl Rounds {
    pub(crate) fn run(url: &Url, workload: &Workload, count: usize) -> Self {
        Self::run_on(1, &Contender::ALL, url, workload, count)
    }

    /// Each contender gets a runtime with this many `threads`.
    pub(crate) fn run_on(
        threads: usize,
        contenders: &[Contender],
        url: &Url,
        workload: &Workload,
        count: usize,
    ) -> Self {
        let mut rounds = Self { calls_a_second: Vec::new(), allocations: Vec::new() };
        for _ in 0..count.div_ceil(ROUNDS_A_SET) {
            let warm_up = |&contender| Runner::warmed_up(contender, url, workload, threads);
            let mut runners = Vec::from_iter(contenders.iter().map(warm_up));
            let mut round = |measure: fn(&Runner) -> f64| {
                runners.shuffle(&mut rand::rng());
                runners.iter().map(|runner| (runner.contender, measure(runner))).collect()
            };
            rounds.calls_a_second.extend((0..ROUNDS_A_SET).map(|_| round(Runner::calls_a_second)));
            // Counts hardly vary, so a few rounds of them are enough. The counter sees one thread.
            if threads == 1 && rounds.allocations.len() < 3 {
                rounds.allocations.push(round(Runner::allocations_a_call));
            }
        }
        rounds
    }

    pub(crate) fn count(&self) -> usize {
        self.calls_a_second.len()
    }

    pub(crate) fn calls_a_second(&self, of: Contender) -> f64 {
        Sample::from_iter(self.calls_a_second.iter().map(|round| round[&of])).median()
    }

    pub(crate) fn throughput(&self, of: Contender, over: Contender) -> Sample {
        self.calls_a_second.iter().map(|round| round[&of] / round[&over]).collect()
    }

    /// Rounded, since the pool and the tasks of a round add a fraction to each call.
    pub(crate) fn allocations_over_bare(&self, of: Contender) -> i32 {
        let extra = self.allocations.iter().map(|round| round[&of] - round[&Contender::Bare]);
        Sample::from_iter(extra).median().round() as i32
    }
}
