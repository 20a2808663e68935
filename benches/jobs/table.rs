//! A row of the table: each client's results over the variants of one job.

use std::fmt::Debug;

use futures_util::future::join_all;

use crate::contender::Contender;
use crate::support::report::{self, Target};

#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub(crate) calls: f64,
    pub(crate) successes: f64,
    pub(crate) requests: f64,
    pub(crate) seconds: f64,
}

/// A figure of a run, with its decimals and its unit.
pub(crate) type Figure = (fn(&Run) -> f64, usize, &'static str);

pub(crate) const SUCCESSES: Figure = (|run| run.successes, 0, " succeed");
pub(crate) const REQUESTS: Figure = (|run| run.requests, 0, " requests");
pub(crate) const SECONDS: Figure = (|run| run.seconds, 1, " s");
pub(crate) const WHOLE_JOB: &[Figure] = &[SUCCESSES, REQUESTS, SECONDS];

pub(crate) fn start(title: &str) {
    report::header(title, &[&["Job"][..], &Contender::ALL.map(Contender::name)].concat());
}

pub(crate) struct Row<V> {
    job: &'static str,
    /// The runs are in the order of [`Contender::ALL`].
    variants: Vec<(V, Vec<Run>)>,
}

impl<V: Copy + Debug> Row<V> {
    /// The clients run side by side, each against a server of its own.
    pub(crate) async fn run(
        job: &'static str,
        variants: impl IntoIterator<Item = V>,
        run: impl AsyncFn(Contender, V) -> Run,
    ) -> Self {
        let mut row = Self { job, variants: Vec::new() };
        for variant in variants {
            let runs = join_all(Contender::ALL.map(|contender| run(contender, variant))).await;
            row.variants.push((variant, runs));
        }
        row
    }

    /// Prints the range of each figure.
    pub(crate) fn print(self, figures: &[Figure]) -> Self {
        print_row(self.job, &self.variants, figures);
        if std::env::var_os("JOBS_VARIANTS").is_some() {
            for variant in self.variants.chunks(1) {
                print_row(&format!("{:?}", variant[0].0), variant, figures);
            }
        }
        self
    }

    /// Checks each of our runs. `figure` gets it, reqwest-retry's, and the variant.
    pub(crate) fn check(
        self,
        measure: &str,
        target: Target,
        figure: impl Fn(Contender, &Run, &Run, V) -> Option<f64>,
    ) -> Self {
        for (variant, runs) in &self.variants {
            let peer = &runs[Contender::Retry as usize];
            for (contender, run) in Contender::ALL.into_iter().zip(runs) {
                if let Some(figure) = figure(contender, run, peer, *variant)
                    && contender.is_ours()
                {
                    let name =
                        format!("{}; {variant:?}; {}: {measure}", self.job, contender.name());
                    report::check(&name, figure, target);
                }
            }
        }
        self
    }

    pub(crate) fn must_finish(self, share: f64) -> Self {
        self.check("share that succeeds", Target::AtLeast(share), |_, run, _, _| {
            Some(run.successes / run.calls)
        })
    }

    /// Our requests may be this many times reqwest-retry's.
    pub(crate) fn must_send_at_most(self, times: f64) -> Self {
        self.check("requests over the peer's", Target::AtMost(times), |_, run, peer, _| {
            Some(run.requests / peer.requests)
        })
    }
}

fn print_row<V>(job: &str, variants: &[(V, Vec<Run>)], figures: &[Figure]) {
    let range = |column: usize, &(read, decimals, unit): &Figure| {
        let values = || variants.iter().map(|(_, runs)| read(&runs[column]));
        let ends = [values().fold(f64::INFINITY, f64::min), values().fold(0.0, f64::max)];
        let mut ends = ends.map(|value| format!("{value:.decimals$}")).to_vec();
        ends.dedup();
        ends.join(" to ") + unit
    };
    let cell = |column| Vec::from_iter(figures.iter().map(|it| range(column, it))).join("; ");
    report::row([job.to_owned()].into_iter().chain((0..Contender::ALL.len()).map(cell)));
}
