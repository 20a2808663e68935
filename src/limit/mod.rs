//! Limits on requests a second, on calls in flight and on cost, and the queues in front of them.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`rate`], [`concurrency`], [`cost`] | A limit's settings and its state machine |
//! | [`queue`] | Decides which waiting call is next |
//! | [`watchdog`] | Takes a call out of its queue if it is not being polled |
//! | [`forecast`] | Bounds how long a call will wait |
//! | [`meter`] | Applies whichever kind of limit a call meets |
//! | [`usage`] | Adds the quota of all replicas to a meter |
//! | [`shared`] | Says what a limit that all replicas share needs from their store |
//! | [`limiter`] | Puts a queue in front of one limit, for one partition |
//! | [`chain`] | Takes a call through all its limits at once, or refuses it early |
//! | [`permit`] | Holds what an attempt was granted, and tells each limit what came of it |

mod chain;
mod concurrency;
mod cost;
mod forecast;
mod limiter;
mod meter;
mod permit;
mod queue;
mod rate;
#[cfg_attr(not(feature = "valkey"), expect(dead_code, unused_imports))]
pub(crate) mod shared;
mod usage;
mod watchdog;

pub(crate) use self::chain::{Chain, Places, Wait};
pub use self::concurrency::Concurrency;
pub(crate) use self::cost::Reserved;
pub use self::cost::{Cost, CostLimit};
pub(crate) use self::limiter::Limiter;
pub(crate) use self::permit::{LimitFeedback, Permits};
pub(crate) use self::queue::{Demand, Priority, Waiter};
#[cfg(feature = "serde")]
pub(crate) use self::rate::Rate;
pub use self::rate::RateLimit;
pub(crate) use self::rate::{Resource, ThrottledWhen, is_throttling};
pub(crate) use self::shared::Quotas;
use crate::report::{ConfigError, LimitKind};

/// A valid limit, as a [`Limiter`] applies it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Limit {
    pub(crate) rule: Rule,
    pub(crate) across_partitions: bool,
    pub(crate) is_shared: bool,
    pub(crate) is_of_route: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rule {
    Cost(cost::Refill),
    Rate(rate::Pace),
    Concurrency(concurrency::Cap),
}

impl Limit {
    fn new(rule: Rule, across_partitions: Option<bool>, shared: Option<bool>) -> Self {
        let across_partitions = across_partitions == Some(true);
        Self { rule, across_partitions, is_shared: shared == Some(true), is_of_route: false }
    }

    pub(crate) fn kind(&self) -> LimitKind {
        match self.rule {
            Rule::Cost(_) => LimitKind::Cost,
            Rule::Rate(_) => LimitKind::Rate,
            Rule::Concurrency(_) => LimitKind::Concurrency,
        }
    }

    /// Whether the two differ in their numbers at most, so that a call has the same queue in both.
    pub(crate) fn has_same_queues(&self, other: &Self) -> bool {
        self.kind() == other.kind() && *self == Self { rule: self.rule, ..*other }
    }

    pub(crate) fn applies_to(&self, demand: Demand) -> bool {
        match self.rule {
            Rule::Cost(_) => demand.cost > 0,
            Rule::Rate(_) => true,
            Rule::Concurrency(_) => demand.needs_slot(),
        }
    }

    /// Fails if the limit could never have room for the call.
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
