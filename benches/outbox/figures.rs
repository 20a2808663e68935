//! Timing, and printing the medians of several rounds.

use std::time::{Duration, Instant};

use crate::Result;

pub(crate) async fn timed(work: impl Future<Output = Result<()>>) -> Result<Duration> {
    let started = Instant::now();
    work.await?;
    Ok(started.elapsed())
}

pub(crate) fn per_second(count: usize, time: Duration) -> f64 {
    count as f64 / time.as_secs_f64()
}

/// The lowest, the median and the highest.
pub(crate) fn spread(values: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [values[0], values[values.len() / 2], values[values.len() - 1]]
}

/// Figures and their baselines, a pair from each round.
#[derive(Default)]
pub(crate) struct Pairs(Vec<(f64, f64)>);

impl Pairs {
    pub(crate) fn push(&mut self, figure: f64, baseline: f64) {
        self.0.push((figure, baseline));
    }

    pub(crate) fn print(&self, label: &str, unit: &str) {
        let of = |pick: fn(&(f64, f64)) -> f64| spread(self.0.iter().map(pick));
        let ([_, figure, _], [_, baseline, _]) = (of(|it| it.0), of(|it| it.1));
        let [low, ratio, high] = of(|it| it.0 / it.1);
        let places = if unit == "ms" { 2 } else { 0 };
        println!(
            "  {label:<50} {figure:>7.places$} against {baseline:>6.places$} {unit:<3} \
             {ratio:>6.2} ({low:.2} to {high:.2})"
        );
    }
}
