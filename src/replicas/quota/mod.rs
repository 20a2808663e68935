//! One replica's part in a limit that all replicas share.
//!
//! Calls queue here, and never wait on the store themselves. They take units that the store has
//! leased to this replica, and order more before those run out. A task on the store's thread makes
//! the round trips.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`leased`] | Holds the units that the store has leased, and decides when to order more |
//! | [`fallback`] | Keeps to an even part of the limit while the store is silent |
//! | [`sync`] | Sends orders, corrections and pauses to the store, and applies its responses |
//! | [`learned_rate`] | Lets replicas learn one adaptive rate together |
//!
//! A *unit* is a request for a rate limit, and a unit of cost for a cost limit.

mod fallback;
mod learned_rate;
mod leased;
mod sync;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::fallback::Fallback;
use self::learned_rate::SharedRate;
use self::leased::LeasedUnits;
use self::sync::SyncTask;
use crate::limit::shared::{Forecast, Head, Meter, QueueLoad, QuotaStore, SharedQuota, Usage};
use crate::limit::{Demand, Limit, Limiter, Rule};
use crate::replicas::valkey::quota::{BucketRate, HORIZON, Order};
use crate::replicas::valkey::{Store, StoreKey};
use crate::util::time::seconds;

/// One limiter's share of a quota in the store.
#[derive(Debug)]
struct Share {
    store: Arc<Store>,
    key: StoreKey,
    /// The generation of the settings that the `key` and the `rule` are from.
    generation: u64,
    rule: Rule,
    leases: LeasedUnits,
    fallback: Fallback,
    shared_rate: SharedRate,
    /// The end of the last pause that the store knows of.
    published_pause: Option<Instant>,
    /// When the last request that the store has answered was sent. A reload resets it.
    last_request: Option<Instant>,
    sync: SyncTask,
}

impl QuotaStore for Store {
    fn join(
        self: Arc<Self>,
        limiter: &Arc<Limiter>,
        limit: &Limit,
        generation: u64,
        name: &[&str],
        now: Instant,
    ) {
        let Usage { meter, shared } = &mut limiter.lock().usage;
        let key = || StoreKey::of(name.iter().copied());
        match Share::of(shared) {
            Some(share) if share.generation >= generation => {}
            Some(share) => {
                let before = share.bucket(meter, now);
                share.key = key();
                share.last_request = None;
                share.generation = generation;
                share.rule = limit.rule;
                if share.bucket(meter, now) != before {
                    share.leases.cancel_booking(now);
                    share.sync.wake(&share.store);
                }
            }
            None => {
                *shared = Some(Box::new(Share {
                    store: self,
                    key: key(),
                    generation,
                    rule: limit.rule,
                    leases: LeasedUnits::new(now),
                    fallback: Fallback::new(now),
                    shared_rate: SharedRate::default(),
                    published_pause: None,
                    last_request: None,
                    sync: SyncTask::new(limiter),
                }));
            }
        }
    }

    fn is_down(&self) -> bool {
        self.is_any_node_down()
    }
}

impl Share {
    /// A limiter holds its share as a trait object, so that one lock covers both.
    fn of(shared: &mut Option<Box<dyn SharedQuota>>) -> Option<&mut Self> {
        (shared.as_deref_mut()? as &mut dyn Any).downcast_mut()
    }

    fn units(&self, demand: Demand) -> u64 {
        if matches!(self.rule, Rule::Cost(_)) { demand.cost } else { 1 }
    }

    fn units_of(&self, backlog: QueueLoad) -> u64 {
        match self.rule {
            Rule::Cost(_) => backlog.cost.try_into().unwrap_or(u64::MAX),
            _ => backlog.calls,
        }
    }

    fn bucket(&self, meter: &Meter, now: Instant) -> BucketRate {
        match (&self.rule, meter) {
            (Rule::Cost(refill), _) => {
                BucketRate { per_second: refill.per_second, burst: refill.burst }
            }
            (Rule::Rate(pace), Meter::Rate(pacer)) => {
                let interval = pacer.interval(pace, now).as_secs_f64().max(1e-9);
                BucketRate { per_second: interval.recip(), burst: pace.burst.into() }
            }
            _ => unreachable!("a concurrency limit is never shared"),
        }
    }

    fn own_part(&self, meter: &Meter, now: Instant) -> BucketRate {
        fallback::part_of(self.bucket(meter, now), self.store.replicas())
    }

    fn order(&mut self, needs: Order, meter: &Meter, now: Instant) {
        if self.leases.order(needs, self.bucket(meter, now), now) {
            self.fallback.asked(self.store.down_since(&self.key).unwrap_or(now), now);
            self.sync.wake(&self.store);
        }
    }

    /// When a call may have `units`, from a lease or from the replica's `own` part of the limit.
    /// `None` if the store has yet to say.
    fn due(&self, units: u64, own: BucketRate, now: Instant) -> Option<Instant> {
        let own_due = || self.fallback.due(units, own, now);
        if self.leases.has(units) {
            Some(self.fallback.settling_until(now).map_or(now, |end| own_due().min(end)))
        } else {
            self.leases.next_lease().or_else(|| Some(self.fallback.starts(now)?.max(own_due())))
        }
    }
}

impl SharedQuota for Share {
    fn check(&mut self, head: Head<'_>, meter: &Meter, now: Instant) -> Instant {
        let Head { waiter, until, backlog } = head;
        let need = self.units(waiter.demand);
        self.leases.keep_for_head(need, now);
        self.order(Order { need, want: self.units_of(backlog), max_wait: until - now }, meter, now);
        if !self.leases.has(need) {
            self.fallback.hurry(waiter.arrived, until);
        }
        let due = self.due(need, self.own_part(meter, now), now);
        due.into_iter().chain(self.leases.next_order(now)).min().unwrap_or(until)
    }

    fn has_room(&mut self, demand: Demand, meter: &Meter, now: Instant) -> bool {
        self.leases.advance(now);
        self.due(self.units(demand), self.own_part(meter, now), now).is_some_and(|due| due <= now)
    }

    fn take(&mut self, demand: Demand, arrived: Instant, meter: &Meter, now: Instant) -> bool {
        let units = self.units(demand);
        self.fallback.charge(units as f64, self.own_part(meter, now), now);
        if !self.leases.take(units, now) && self.fallback.go_without_lease(now) {
            self.leases.correct(units as f64, now);
        }
        // Calls that go without a lease must still ask the store, to find out when it is back.
        let want = if self.fallback.is_on(now) { units } else { 0 };
        self.order(Order { need: units, want, max_wait: HORIZON }, meter, now);
        self.leases.has_waited_for_lease(arrived)
    }

    fn give_back(&mut self, units: u64, meter: &Meter, now: Instant) {
        self.fallback.charge(-(units as f64), self.own_part(meter, now), now);
        if !self.fallback.is_on(now) {
            self.leases.give_back(units);
            self.sync.wake(&self.store);
        }
    }

    fn correct(&mut self, units: f64, meter: &Meter, now: Instant) {
        self.fallback.charge(units, self.own_part(meter, now), now);
        if !self.fallback.is_on(now) && self.leases.correct(units, now) {
            self.sync.wake(&self.store);
        }
    }

    fn publish_pause(&mut self, until: Option<Instant>) {
        if until > self.published_pause {
            self.leases.drop_leases();
            self.sync.wake(&self.store);
        }
    }

    fn forecast(&self, ahead: QueueLoad, demand: Demand, meter: &Meter, now: Instant) -> Forecast {
        let (ahead, units) = (self.units_of(ahead), self.units(demand));
        if self.leases.has(ahead.saturating_add(units)) {
            return Forecast::default();
        }
        let own = self.own_part(meter, now);
        let behind = |first: Duration, rate| first.saturating_add(seconds(ahead as f64 / rate));
        if self.fallback.is_on(now) {
            let first = self.fallback.due(units, own, now) - now;
            return Forecast { least: Duration::ZERO, most: behind(first, own.per_second) };
        }
        let first = self.leases.wait(now);
        let rate = own.per_second.max(self.bucket(meter, now).per_second * self.leases.portion);
        let least = match self.rule {
            // The calls of other replicas may give much of their estimates back.
            Rule::Cost(_) if self.leases.next_lease().is_none() => first / 3,
            _ => first,
        };
        Forecast { least, most: behind(first, rate) }
    }
}
