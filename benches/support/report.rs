//! Markdown tables for the manual, printed a row at a time. Missed targets go to standard error.

use std::fmt;

pub(crate) fn header(title: &str, columns: &[&str]) {
    println!("\n### {title}\n");
    row(columns);
    row(columns.iter().map(|_| "---"));
}

pub(crate) fn row(cells: impl IntoIterator<Item: fmt::Display>) {
    println!("| {} |", join(cells, " | "));
}

fn join(parts: impl IntoIterator<Item: fmt::Display>, separator: &str) -> String {
    parts.into_iter().map(|part| part.to_string()).collect::<Vec<_>>().join(separator)
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
    Exactly(f64),
}

impl Target {
    pub(crate) fn is_met_by(self, figure: f64) -> bool {
        match self {
            Self::AtLeast(bound) => figure >= bound,
            Self::AtMost(bound) => figure <= bound,
            Self::Under(bound) => figure < bound,
            Self::Exactly(bound) => figure == bound,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(bound) => write!(f, "at least {bound}"),
            Self::AtMost(bound) => write!(f, "at most {bound}"),
            Self::Under(bound) => write!(f, "under {bound}"),
            Self::Exactly(bound) => write!(f, "{bound}"),
        }
    }
}

pub(crate) fn check(measure: &str, figure: f64, target: Target) {
    if !target.is_met_by(figure) {
        eprintln!("MISSED: {measure}: {figure:.3}, where the target is {target}");
    }
}

/// A figure to read from a `T`, and how to write it.
pub(crate) struct Measure<T> {
    read: fn(&T) -> f64,
    decimals: usize,
    /// Follows the number directly, so it brings its own space.
    unit: &'static str,
    target: Option<Target>,
}

impl<T> Measure<T> {
    pub(crate) const fn new(read: fn(&T) -> f64, decimals: usize, unit: &'static str) -> Self {
        Self { read, decimals, unit, target: None }
    }

    pub(crate) const fn must_be(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    fn show(&self, result: &T) -> String {
        match (self.read)(result) {
            f64::INFINITY => "never".into(),
            figure => format!("{figure:.*}{}", self.decimals, self.unit),
        }
    }
}

/// Starts a table of [`compare`]'s rows.
pub(crate) fn comparison(title: &str, peers: &[&str]) {
    header(title, &[&["Scenario", "This crate"], peers].concat());
}

/// One scenario's row. A peer without a result could not do what was asked.
pub(crate) fn compare<T>(
    scenario: &str,
    measures: &[Measure<T>],
    ours: &T,
    peers: impl IntoIterator<Item = Option<T>>,
) {
    compare_or("fails", scenario, measures, ours, peers);
}

/// The same, with this text for a peer that is `missing`.
pub(crate) fn compare_or<T>(
    missing: &str,
    scenario: &str,
    measures: &[Measure<T>],
    ours: &T,
    peers: impl IntoIterator<Item = Option<T>>,
) {
    let cell = |result: &T| join(measures.iter().map(|measure| measure.show(result)), "; ");
    let peers = peers.into_iter().map(|result| result.as_ref().map_or(missing.into(), cell));
    row([scenario.into(), cell(ours)].into_iter().chain(peers));
    for measure in measures {
        if let Some(target) = measure.target {
            check(&format!("{scenario} ({})", measure.unit.trim()), (measure.read)(ours), target);
        }
    }
}
