//! The settings that one level gives.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use crate::breaker::{CircuitBreaker, OnChange};
use crate::limit::{Concurrency, CostLimit, RateLimit, ThrottledWhen};
use crate::report::{ConfigError, require, require_above_zero};
use crate::retry::{Backoff, Classifier, Hedge, Repeat, RetryBudget};
use crate::util::hook::Hook;

/// Declares the fields once, so that `or` cannot miss one.
macro_rules! layer {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        /// Each field is `None` if this level leaves it to the next. An inner `None` turns the
        /// setting off.
        #[derive(Clone, Debug, Default)]
        pub(crate) struct Layer {
            $($(#[$doc])* pub(crate) $field: Option<$type>,)*
        }

        impl Layer {
            /// This layer, with what it leaves unset taken from `base`.
            pub(super) fn or(&self, base: &Self) -> Self {
                Self { $($field: self.$field.as_ref().or(base.$field.as_ref()).cloned(),)* }
            }
        }
    };
}

layer! {
    connect_timeout: Duration,
    read_timeout: Duration,
    deadline: Option<Duration>,
    total_timeout: Option<Duration>,
    max_attempts: u32,
    max_retries_on_500: u32,
    backoff: Backoff,
    max_retry_after: Duration,
    repeat: Repeat,
    strict_rejections: bool,
    idempotency_keys: bool,
    idempotency_header: HeaderName,
    read_only: bool,
    classifier: Hook<Classifier>,
    classifier_peek: usize,
    retry_budget: RetryBudget,
    circuit_breaker: Option<CircuitBreaker>,
    /// Kept apart from the breaker, so that a level can replace its numbers and keep the hook.
    on_circuit_change: Hook<OnChange>,
    rate_limit: Option<RateLimit>,
    /// Kept apart from the limit, for the same reason.
    throttled_when: Hook<ThrottledWhen>,
    concurrency: Option<Concurrency>,
    cost_limit: Option<CostLimit>,
    cost: u64,
    background: bool,
    max_queue_wait: Option<Duration>,
    hedge: Option<Hedge>,
    kill_switch: bool,
    replay_limit: usize,
    read_ahead_limit: usize,
    service: Arc<str>,
    full_urls_in_errors: bool,
    cache_isolation: bool,
}

impl Layer {
    /// This layer of a `Config`, laid over the `code`'s layer for the same level.
    ///
    /// An operator who lowers a rate must not give it to each tenant or replica by accident. So a
    /// limit or a breaker that does not say what it spans keeps what the code said.
    pub(super) fn over(&self, code: &Self) -> Self {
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

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        require_above_zero("connect_timeout", self.connect_timeout)?;
        require_above_zero("read_timeout", self.read_timeout)?;
        require_above_zero("deadline", self.deadline.flatten())?;
        require_above_zero("total_timeout", self.total_timeout.flatten())?;
        require(self.max_attempts != Some(0), "max_attempts", 0, "must be at least 1")?;
        self.backoff.iter().try_for_each(Backoff::validate)?;
        self.retry_budget.iter().try_for_each(RetryBudget::validate)?;
        self.circuit_breaker.iter().flatten().try_for_each(CircuitBreaker::validate)?;
        self.rate_limit.iter().flatten().try_for_each(RateLimit::validate)?;
        self.concurrency.iter().flatten().try_for_each(Concurrency::validate)?;
        self.cost_limit.iter().flatten().try_for_each(CostLimit::validate)?;
        self.hedge.iter().flatten().try_for_each(Hedge::validate)
    }
}
