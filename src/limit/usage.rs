//! The state of one limit for one partition, whatever its kind.
//!
//! A shared limit applies the whole rate here, as a local one does. Its calls also need units that
//! the store has leased to this replica.

use tokio::time::Instant;

use super::concurrency::{Cap, Slots};
use super::cost::{Refill, Units};
use super::forecast::{Forecast, QueueLoad};
use super::permit::Grant;
use super::queue::{Demand, Waiter};
use super::rate::Pacer;
#[cfg(feature = "valkey")]
use super::share::Share;
use super::{Limit, Rule};

/// How much of a limit is in use. The limit's [`Rule`] says which of these fields count.
#[derive(Debug)]
pub(super) struct Usage {
    pub(super) pacer: Pacer,
    pub(super) slots: Slots,
    pub(super) units: Units,
    #[cfg(feature = "valkey")]
    pub(super) share: Option<Box<Share>>,
}

/// The call that is next in a queue.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "valkey"), expect(dead_code))]
pub(super) struct Head<'a> {
    pub(super) waiter: &'a Waiter,
    /// It gives up at this time.
    pub(super) until: Instant,
    /// It, and the calls behind it.
    pub(super) backlog: QueueLoad,
}

impl Usage {
    pub(super) fn new(pacer: Pacer, now: Instant) -> Self {
        Self::of(pacer, Slots::new(now), Units::new(now))
    }

    /// A copy of what has been learned, without what calls hold.
    pub(super) fn fork(&self) -> Self {
        Self::of(self.pacer.clone(), self.slots.fork(), self.units.clone())
    }

    fn of(pacer: Pacer, slots: Slots, units: Units) -> Self {
        Self {
            pacer,
            slots,
            units,
            #[cfg(feature = "valkey")]
            share: None,
        }
    }

    /// Succeeds if the limit has room. Otherwise gives the time to look again, unless the wait ends
    /// only when a slot is given back.
    pub(super) fn check(
        &mut self,
        limit: &Limit,
        head: Head<'_>,
        now: Instant,
    ) -> Result<(), Option<Instant>> {
        let demand = head.waiter.demand;
        if let Some(cap) = limit.rule.cap(demand) {
            self.slots.check(cap, now)?;
        }
        let due = self.due(&limit.rule, demand, now);
        #[cfg(feature = "valkey")]
        let due = if limit.is_shared { due.max(self.check_share(head, now)) } else { due };
        if due <= now { Ok(()) } else { Err(Some(due)) }
    }

    /// Takes what the call needs, if the limit has room. The call began to wait when it `arrived`.
    #[inline]
    pub(super) fn take(
        &mut self,
        limit: &Limit,
        demand: Demand,
        arrived: Instant,
        now: Instant,
    ) -> Option<Grant> {
        #[cfg(feature = "valkey")]
        if limit.is_shared {
            return self.take_shared(&limit.rule, demand, arrived, now);
        }
        self.take_local(&limit.rule, demand, arrived, now)
    }

    #[inline]
    pub(super) fn take_local(
        &mut self,
        rule: &Rule,
        demand: Demand,
        arrived: Instant,
        now: Instant,
    ) -> Option<Grant> {
        if let Some(cap) = rule.cap(demand) {
            self.slots.check(cap, now).ok()?;
        }
        Some(match rule {
            Rule::Cost(refill) => Grant::Units(self.units.take(refill, demand.cost, now)?),
            Rule::Rate(pace) => {
                let turn = self.pacer.take(pace, arrived, now)?;
                // It counts even without a cap, since a reload can add one.
                Grant::Turn(
                    turn,
                    demand.needs_slot().then(|| self.slots.take(None, arrived < now, now)),
                )
            }
            Rule::Concurrency(cap) => Grant::Slot(self.slots.take(Some(*cap), arrived < now, now)),
        })
    }

    /// Frees the slot of a `grant`, and all the rest too unless a request has used it.
    #[inline]
    pub(super) fn give_back(&mut self, limit: &Limit, grant: &Grant, is_used: bool) {
        match (&limit.rule, grant) {
            (Rule::Rate(pace), Grant::Turn(turn, slot)) => {
                if !is_used {
                    self.pacer.give_back(turn);
                }
                if let Some(slot) = slot {
                    self.slots.give_back(slot, is_used && pace.max_in_flight.is_some());
                }
            }
            (_, Grant::Slot(slot)) => self.slots.give_back(slot, is_used),
            (Rule::Cost(refill), &Grant::Units(units)) if !is_used => {
                self.units.correct(refill, units, 0, Instant::now());
            }
            _ => {}
        }
        #[cfg(feature = "valkey")]
        if limit.is_shared && !is_used {
            self.give_back_share(grant);
        }
    }

    /// Replaces a charge of `old` units, for a request that was sent, with one of `new`.
    #[cfg_attr(not(feature = "valkey"), expect(unused_variables))]
    pub(super) fn correct(
        &mut self,
        refill: &Refill,
        is_shared: bool,
        old: u64,
        new: u64,
        now: Instant,
    ) {
        self.units.correct(refill, old, new, now);
        #[cfg(feature = "valkey")]
        if is_shared {
            self.correct_share(new as f64 - old as f64, now);
        }
    }

    /// Tells the other replicas of a pause that has just begun, if the limit is shared.
    #[cfg_attr(not(feature = "valkey"), expect(unused_variables))]
    pub(super) fn publish_pause(&mut self, is_shared: bool) {
        #[cfg(feature = "valkey")]
        if is_shared {
            self.share_pause();
        }
    }

    pub(super) fn forecast(
        &self,
        limit: &Limit,
        ahead: QueueLoad,
        demand: Demand,
        now: Instant,
    ) -> Forecast {
        let for_slot = limit.rule.cap(demand).map(|cap| self.slots.forecast(cap, ahead.calls, now));
        let forecast = for_slot.unwrap_or_default().max(match &limit.rule {
            Rule::Cost(refill) => self.units.forecast(refill, ahead.cost, demand.cost, now),
            Rule::Rate(pace) => self.pacer.forecast(pace, ahead.calls, now),
            Rule::Concurrency(_) => Forecast::default(),
        });
        #[cfg(feature = "valkey")]
        if limit.is_shared {
            return forecast.max(self.forecast_share(ahead, demand, now));
        }
        forecast
    }

    pub(super) fn paused_until(&self) -> Option<Instant> {
        self.pacer.paused_until.max(self.units.paused_until)
    }

    /// Whether forgetting this state would let a request out early.
    pub(super) fn is_holding_back(&self, now: Instant) -> bool {
        self.pacer.is_holding_back(now) || self.units.is_holding_back(now)
    }

    fn due(&self, rule: &Rule, demand: Demand, now: Instant) -> Instant {
        match rule {
            Rule::Cost(refill) => self.units.due(refill, demand.cost).unwrap_or(now),
            Rule::Rate(pace) => self.pacer.next(pace, now),
            Rule::Concurrency(_) => now,
        }
    }
}

impl Rule {
    /// The cap on slots that a call must keep to.
    #[inline]
    fn cap(&self, demand: Demand) -> Option<Cap> {
        let cap = match self {
            Self::Cost(_) => None,
            Self::Rate(pace) => pace.max_in_flight.map(Cap::Fixed),
            Self::Concurrency(cap) => Some(*cap),
        };
        cap.filter(|_| demand.needs_slot())
    }
}
