//! Limits on requests a second, on calls in flight and on cost, and the queues in front of them.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`rate`], [`concurrency`], [`cost`] | A limit's settings, and the state machine that applies them |
//! | [`queue`] | Decides which waiting call is next |
//! | [`usage`] | Applies whichever kind of limit a call meets |
//! | `share` | Leases a shared limit's units from the store, with the feature `valkey` |
//! | [`limiter`] | Puts a queue in front of one limit, for one partition |
//! | [`chain`] | Takes a call through all its limits at once, or refuses it early |
//! | [`permit`] | Holds what an attempt was granted, and tells each limit what came of it |

mod chain;
mod concurrency;
mod cost;
mod forecast;
mod limiter;
mod permit;
mod queue;
mod rate;
#[cfg(feature = "valkey")]
mod share;
mod usage;

pub(crate) use self::chain::{Chain, Places, Wait};
pub use self::concurrency::Concurrency;
pub(crate) use self::cost::Reserved;
pub use self::cost::{Cost, CostLimit};
pub(crate) use self::limiter::Limiter;
pub(crate) use self::permit::{BodySlots, LimitFeedback, Permits};
pub(crate) use self::queue::{Demand, Priority, Queue, Waiter};
#[cfg(feature = "serde")]
pub(crate) use self::rate::Rate;
pub use self::rate::RateLimit;
pub(crate) use self::rate::{Resource, Signal, ThrottledWhen, is_throttling};
#[cfg(feature = "valkey")]
pub(crate) use self::share::Quotas;
use crate::report::ConfigError;

/// A valid limit, as a [`Limiter`] applies it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    rule: Rule,
    pub(crate) across_partitions: bool,
    pub(crate) is_shared: bool,
}

#[derive(Clone, Copy, Debug)]
enum Rule {
    Cost(cost::Refill),
    Rate(rate::Pace),
    Concurrency(concurrency::Cap),
}

/// In the order in which a call passes the limits of one level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LimitKind {
    Cost,
    Rate,
    Concurrency,
}

impl Limit {
    #[inline]
    pub(crate) fn kind(&self) -> LimitKind {
        match self.rule {
            Rule::Cost(_) => LimitKind::Cost,
            Rule::Rate(_) => LimitKind::Rate,
            Rule::Concurrency(_) => LimitKind::Concurrency,
        }
    }

    #[inline]
    pub(crate) fn applies_to(&self, demand: Demand) -> bool {
        match self.rule {
            Rule::Cost(_) => demand.cost > 0,
            Rule::Rate(_) => true,
            Rule::Concurrency(_) => demand.needs_slot(),
        }
    }

    /// Fails if the limit could never have room for the call.
    #[inline]
    pub(crate) fn check_fit(&self, demand: Demand) -> Result<(), ConfigError> {
        match self.rule {
            Rule::Cost(refill) if demand.cost > refill.max_cost => {
                let rule = format!("can never fit the {} units of `cost_limit`", refill.max_cost);
                Err(ConfigError::new("cost", demand.cost, rule))
            }
            _ => Ok(()),
        }
    }
}

impl LimitKind {
    /// What an error calls it, and the name of its setting.
    pub(crate) fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Cost => ("cost limit", "cost_limit"),
            Self::Rate => ("rate limit", "rate_limit"),
            Self::Concurrency => ("concurrency limit", "concurrency"),
        }
    }
}
