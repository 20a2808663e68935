//! Order statistics, which one disturbed round cannot move.

use std::fmt;

/// Measurements, in ascending order.
pub(crate) struct Sample(Vec<f64>);

impl FromIterator<f64> for Sample {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

impl Sample {
    pub(crate) fn quantile(&self, share: f64) -> f64 {
        self.0[((self.0.len() - 1) as f64 * share.clamp(0.0, 1.0)).round() as usize]
    }

    pub(crate) fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The median's 95% confidence interval. The count of values below the true median is
    /// binomial, whatever their distribution.
    pub(crate) fn interval(&self) -> (f64, f64) {
        let margin = 1.96 * 0.5 / (self.0.len() as f64).sqrt();
        (self.quantile(0.5 - margin), self.quantile(0.5 + margin))
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (low, high) = self.interval();
        write!(f, "{:.3} ({low:.3} to {high:.3})", self.median())
    }
}
