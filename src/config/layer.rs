//! The rules for a [`Layer`] that do not follow from one row of the table.

use super::Layer;
use crate::report::{ConfigError, require_above_zero};

impl Layer {
    /// This layer of a `Config`, laid over the builder's layer for the same level.
    ///
    /// An operator who lowers a rate must not give it to each tenant or replica by accident. So a
    /// limit or a breaker keeps the builder's `across_partitions` and `shared`, unless it has its
    /// own.
    pub(crate) fn over(&self, code: &Self) -> Self {
        let mut layer = self.or(code);
        if let (Some(Some(new)), Some(Some(old))) = (&mut layer.rate_limit, &code.rate_limit) {
            *new = new.clone().replacing(Some(old));
        }
        if let (Some(Some(new)), Some(Some(old))) = (&mut layer.cost_limit, &code.cost_limit) {
            new.shared = new.shared.or(old.shared);
        }
        macro_rules! keep_span {
            ($($field:ident)*) => {$(
                if let (Some(Some(new)), Some(Some(old))) = (&mut layer.$field, &code.$field) {
                    new.across_partitions = new.across_partitions.or(old.across_partitions);
                }
            )*};
        }
        keep_span!(circuit_breaker concurrency cost_limit);
        layer
    }

    /// Copies the hooks out of the rate limit and the breaker, so that they outlive a replacement.
    pub(crate) fn keep_hooks(&mut self) {
        if let Some(Some(limit)) = &self.rate_limit {
            self.throttled_when = limit.throttled_when.clone().or(self.throttled_when.take());
        }
        if let Some(Some(breaker)) = &self.circuit_breaker {
            self.on_circuit_change = breaker.on_change.clone().or(self.on_circuit_change.take());
        }
    }

    /// Checks any level but a call. A call may have a deadline of zero, since that is what is left
    /// when time has run out.
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        require_above_zero("deadline", self.deadline.flatten())?;
        require_above_zero("total_timeout", self.total_timeout.flatten())?;
        self.check_rows()
    }
}
