//! One limit's state for one partition, and the queue in front of it.

use std::sync::{Arc, MutexGuard, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::concurrency::{Cap, Slots};
use super::cost::Units;
use super::forecast::{Ahead, Backlog, Forecast};
use super::permit::{Grant, Permit};
use super::queue::{Demand, Queue, Waiter};
use super::rate::{Buckets, Pacer};
use super::{Limit, Rule};
use crate::state::{Fork, Retain};
use crate::util::sync::Lock;
use crate::util::time::after;

#[derive(Debug)]
pub(crate) struct Limiter {
    state: Lock<State>,
    /// Only a rate limit has them, and only if the server names its quotas.
    pub(super) buckets: OnceLock<Lock<Buckets>>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) queue: Queue,
    pub(super) meters: Meters,
}

/// A limit's [`Rule`] says which of these it uses.
#[derive(Debug)]
pub(super) struct Meters {
    pub(super) pacer: Pacer,
    pub(super) slots: Slots,
    pub(super) units: Units,
}

impl Limiter {
    pub(crate) fn new(now: Instant) -> Self {
        Self::with_pacer(Pacer::default(), now)
    }

    pub(super) fn with_pacer(pacer: Pacer, now: Instant) -> Self {
        Self::with(Meters { pacer, slots: Slots::new(now), units: Units::new(now) })
    }

    fn with(meters: Meters) -> Self {
        let state = Lock::new(State { queue: Queue::default(), meters });
        Self { state, buckets: OnceLock::new() }
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// The numbers of the calls in the queue, and in those of its buckets.
    pub(crate) fn waiters(&self) -> Vec<u64> {
        let mut numbers = self.lock().queue.numbers();
        numbers.extend(self.all_buckets().iter().flat_map(|it| it.waiters()));
        numbers
    }

    /// What is left of the longest pause that the server has asked for.
    pub(crate) fn paused_for(&self, now: Instant) -> Option<Duration> {
        let of_buckets = self.all_buckets().iter().filter_map(|it| it.paused_for(now)).max();
        let Meters { pacer, units, .. } = &self.lock().meters;
        let until = pacer.paused_until.max(units.paused_until);
        until.filter(|&until| now < until).map(|until| until - now).max(of_buckets)
    }

    /// The requests a second that `limit` allows now, if it is a rate limit.
    pub(crate) fn rate(&self, limit: &Limit, now: Instant) -> Option<f64> {
        let Rule::Rate(pace) = &limit.rule else { return None };
        let interval = self.lock().meters.pacer.interval(pace, now);
        Some(Duration::from_secs(1).div_duration_f64(interval.max(Duration::from_nanos(1))))
    }

    /// The calls in flight that `limit` allows now, if it is a concurrency limit.
    pub(crate) fn concurrency(&self, limit: &Limit) -> Option<u32> {
        let Rule::Concurrency(cap) = limit.rule else { return None };
        Some(self.lock().meters.slots.limit(cap))
    }

    fn all_buckets(&self) -> Vec<Arc<Self>> {
        self.buckets.get().map(|buckets| buckets.lock().limiters()).unwrap_or_default()
    }
}

impl Retain for Limiter {
    fn must_retain(&self, now: Instant) -> bool {
        self.all_buckets().iter().any(|it| it.must_retain(now))
            || self.lock().meters.is_holding_back(now)
    }
}

impl Fork for Limiter {
    fn fork(&self, now: Instant) -> Option<Self> {
        let buckets = self.buckets.get().map(|buckets| Lock::new(buckets.lock().clone()));
        let meters = &self.lock().meters;
        let Meters { pacer, slots, units } = meters;
        let has_learned = !pacer.learned.is_new() || slots.has_learned() || buckets.is_some();
        (has_learned || meters.is_holding_back(now)).then(|| Self {
            buckets: buckets.map(OnceLock::from).unwrap_or_default(),
            ..Self::with(Meters { pacer: pacer.clone(), slots: slots.fork(), units: units.clone() })
        })
    }
}

impl Meters {
    /// Succeeds if the limit has room. Otherwise gives the time to look again, unless the wait ends
    /// only when a slot is given back.
    fn check(&mut self, rule: &Rule, demand: Demand, now: Instant) -> Result<(), Option<Instant>> {
        if let Some(cap) = rule.cap(demand) {
            self.slots.check(cap, now)?;
        }
        let due = match rule {
            Rule::Cost(refill) => self.units.due(refill, demand.cost).unwrap_or(now),
            Rule::Rate(pace) => self.pacer.next(pace, now),
            Rule::Concurrency(_) => now,
        };
        if due <= now { Ok(()) } else { Err(Some(due)) }
    }

    /// Takes what the call needs, if the limit has room. The call began to wait when it `arrived`.
    #[inline]
    fn take(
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

    fn forecast(&self, rule: &Rule, ahead: Backlog, demand: Demand, now: Instant) -> Forecast {
        let for_slot = rule.cap(demand).map(|cap| self.slots.forecast(cap, ahead.calls, now));
        for_slot.unwrap_or_default().max(match rule {
            Rule::Cost(refill) => self.units.forecast(refill, ahead.cost, demand.cost, now),
            Rule::Rate(pace) => self.pacer.forecast(pace, ahead.calls, now),
            Rule::Concurrency(_) => Forecast::default(),
        })
    }

    /// Whether forgetting them would let a request out early.
    fn is_holding_back(&self, now: Instant) -> bool {
        self.pacer.is_holding_back(now) || self.units.is_holding_back(now)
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

/// A limiter, with the limit that it is to apply.
#[derive(Clone, Debug)]
pub(super) struct Gate {
    pub(super) limiter: Arc<Limiter>,
    pub(super) limit: Limit,
}

impl Gate {
    /// Takes a permit, if the limit has room and no call is waiting.
    #[inline]
    pub(super) fn try_acquire(self, demand: Demand, now: Instant) -> Option<Permit> {
        let grant = {
            let State { queue, meters } = &mut *self.limiter.lock();
            let grant =
                queue.is_clear().then(|| meters.take(&self.limit.rule, demand, now, now))??;
            queue.record_idle();
            grant
        };
        Some(Permit::new(self, grant))
    }

    /// The wait to plan for, if a call joins the queue now. `None` if the queue is full.
    ///
    /// `ahead` is what the call's earlier limits have before it, and becomes what this one has.
    pub(super) fn wait(&self, demand: Demand, ahead: &mut Ahead, now: Instant) -> Option<Duration> {
        let State { queue, meters } = &*self.limiter.lock();
        *ahead = ahead.max(queue.ahead_of(demand.priority));
        let behind = |backlog| meters.forecast(&self.limit.rule, backlog, demand, now);
        let forecast = Forecast { least: behind(ahead.least).least, most: behind(ahead.most).most };
        (!queue.is_full(demand.priority)).then(|| forecast.to_plan_for(queue.age(now)))
    }

    /// Puts the call in the queue. Succeeds if it is the head and the limit has room. Otherwise
    /// gives the time to look again, if there is one.
    pub(super) fn contend(
        &self,
        waiter: &Arc<Waiter>,
        until: Instant,
        now: Instant,
    ) -> Result<(), Option<Instant>> {
        let (State { queue, meters }, rule) = (&mut *self.limiter.lock(), &self.limit.rule);
        queue.put(waiter, until, true);
        if !queue.is_head(waiter) {
            return Err(None);
        }
        // The head is woken by every answer, so it is the first to know of a pause or a lower rate.
        let room = meters.check(rule, waiter.demand, now);
        queue.record_room(room.is_ok(), now);
        room.inspect_err(|_| {
            queue.dismiss_late_calls(|ahead, demand| {
                after(now, meters.forecast(rule, ahead, demand, now).least)
            });
        })
    }

    /// Takes a permit for the head, unless something has changed since [`Self::contend`].
    pub(super) fn acquire(&self, waiter: &Waiter, now: Instant) -> Option<Permit> {
        let meters = &mut self.limiter.lock().meters;
        let grant = meters.take(&self.limit.rule, waiter.demand, waiter.arrived, now)?;
        Some(Permit::new(self.clone(), grant))
    }
}
