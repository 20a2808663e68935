//! The state machine of one limit for one partition. Each kind of limit has one arm here.

use tokio::time::Instant;

use super::Rule;
use super::concurrency::{Slot, Slots};
use super::cost::Units;
use super::forecast::{Forecast, QueueLoad};
use super::queue::Demand;
use super::rate::{Pacer, RatePermit};
use crate::report::LimitKind;

const ONE_KIND: &str = "a limiter serves one kind of limit";

/// How much of a limit is in use. A [`Rule`] of the same kind gives it its numbers.
#[derive(Debug)]
pub(crate) enum Meter {
    Cost(Units),
    Rate(Pacer),
    Concurrency(Slots),
}

/// What a meter has given to one attempt.
#[derive(Debug)]
pub(crate) enum Grant {
    Units(u64),
    Rate(RatePermit),
    Slot(Slot),
}

impl Meter {
    pub(crate) fn new(kind: LimitKind, now: Instant) -> Self {
        match kind {
            LimitKind::Cost => Self::Cost(Units::new(now)),
            LimitKind::Rate => Self::Rate(Pacer::default()),
            LimitKind::Concurrency => Self::Concurrency(Slots::new(now)),
        }
    }

    /// A copy of what has been learned, without what calls hold.
    pub(crate) fn fork(&self) -> Self {
        match self {
            Self::Cost(units) => Self::Cost(units.clone()),
            Self::Rate(pacer) => Self::Rate(pacer.clone()),
            Self::Concurrency(slots) => Self::Concurrency(slots.fork()),
        }
    }

    /// When the limit has room for `demand`. `None` if that needs a slot to be given back.
    pub(crate) fn due(&mut self, rule: &Rule, demand: Demand, now: Instant) -> Option<Instant> {
        match (self, rule) {
            (Self::Cost(units), Rule::Cost(refill)) => units.due(refill, demand.cost).or(Some(now)),
            (Self::Rate(pacer), Rule::Rate(pace)) => Some(pacer.next(pace, now)),
            (Self::Concurrency(slots), &Rule::Concurrency(cap)) => slots.due(cap, now),
            _ => unreachable!("{ONE_KIND}"),
        }
    }

    /// Takes what the call needs, if the limit has room. `arrived` is when the call began to wait.
    #[inline]
    pub(crate) fn take(
        &mut self,
        rule: &Rule,
        demand: Demand,
        arrived: Instant,
        now: Instant,
    ) -> Option<Grant> {
        Some(match (self, rule) {
            (Self::Cost(units), Rule::Cost(refill)) => {
                Grant::Units(units.take(refill, demand.cost, now)?)
            }
            (Self::Rate(pacer), Rule::Rate(pace)) => Grant::Rate(pacer.take(pace, arrived, now)?),
            (Self::Concurrency(slots), &Rule::Concurrency(cap)) => {
                slots.due(cap, now).filter(|&due| due == now)?;
                Grant::Slot(slots.take(cap, arrived < now, now))
            }
            _ => unreachable!("{ONE_KIND}"),
        })
    }

    /// Frees a slot. Any other `grant` is given back only if no request has used it.
    pub(crate) fn give_back(&mut self, rule: &Rule, grant: &Grant, is_used: bool) {
        match (self, rule, grant) {
            (Self::Cost(units), Rule::Cost(refill), &Grant::Units(taken)) if !is_used => {
                units.correct(refill, taken, 0, Instant::now());
            }
            (Self::Rate(pacer), _, Grant::Rate(permit)) if !is_used => pacer.give_back(permit),
            (Self::Concurrency(slots), _, Grant::Slot(slot)) => slots.give_back(slot, is_used),
            _ => {}
        }
    }

    /// How long a call will wait. `ahead` is the load in front of it.
    pub(crate) fn forecast(
        &self,
        rule: &Rule,
        ahead: QueueLoad,
        demand: Demand,
        now: Instant,
    ) -> Forecast {
        match (self, rule) {
            (Self::Cost(units), Rule::Cost(refill)) => {
                units.forecast(refill, ahead.cost, demand.cost, now)
            }
            (Self::Rate(pacer), Rule::Rate(pace)) => pacer.forecast(pace, ahead.calls, now),
            (Self::Concurrency(slots), &Rule::Concurrency(cap)) => {
                slots.forecast(cap, ahead.calls, now)
            }
            _ => unreachable!("{ONE_KIND}"),
        }
    }

    pub(crate) fn paused_until(&self) -> Option<Instant> {
        match self {
            Self::Cost(units) => units.paused_until,
            Self::Rate(pacer) => pacer.paused_until,
            Self::Concurrency(_) => None,
        }
    }

    /// Whether forgetting this state would let a request out early.
    pub(crate) fn is_holding_back(&self, now: Instant) -> bool {
        match self {
            Self::Cost(units) => units.is_holding_back(now),
            Self::Rate(pacer) => pacer.is_holding_back(now),
            Self::Concurrency(_) => false,
        }
    }

    /// Whether an adaptive limit has moved from where it starts.
    pub(crate) fn has_learned(&self) -> bool {
        match self {
            Self::Cost(_) => false,
            Self::Rate(pacer) => pacer.learned.adaptive.has_learned(),
            Self::Concurrency(slots) => slots.adaptive.has_learned(),
        }
    }

    pub(crate) fn units(&mut self) -> &mut Units {
        if let Self::Cost(units) = self { units } else { unreachable!("{ONE_KIND}") }
    }

    pub(crate) fn pacer(&mut self) -> &mut Pacer {
        if let Self::Rate(pacer) = self { pacer } else { unreachable!("{ONE_KIND}") }
    }

    pub(crate) fn slots(&mut self) -> &mut Slots {
        if let Self::Concurrency(slots) = self { slots } else { unreachable!("{ONE_KIND}") }
    }
}
