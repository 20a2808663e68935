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
//! | [`quotas`] | Names each limit in the store |
//!
//! A *unit* is a request for a rate limit, and a unit of cost for a cost limit.

mod fallback;
mod leased;
mod quotas;
mod sync;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::fallback::Fallback;
use self::leased::{LeasedUnits, Needs};
pub(crate) use self::quotas::Quotas;
use self::sync::SyncTask;
use super::Rule;
use super::forecast::{Forecast, QueueLoad};
use super::permit::Grant;
use super::queue::Demand;
use super::rate::{Pacer, SharedRate};
use super::usage::{Head, Usage};
use crate::state::valkey::quota::{BucketRate, HORIZON};
use crate::state::valkey::{Store, StoreKey};
use crate::util::time::seconds;

#[derive(Debug)]
pub(super) struct Share {
    store: Arc<Store>,
    key: StoreKey,
    /// The generation of the settings that the `key` and the `rule` are from.
    generation: u64,
    rule: Rule,
    leases: LeasedUnits,
    fallback: Fallback,
    shared_rate: SharedRate,
    /// The end of the last pause that the store knows of.
    told_pause: Option<Instant>,
    sync: SyncTask,
}

impl Share {
    fn units(&self, demand: Demand) -> u64 {
        if matches!(self.rule, Rule::Cost(_)) { demand.cost } else { 1 }
    }

    fn total(&self, backlog: QueueLoad) -> u64 {
        match self.rule {
            Rule::Cost(_) => backlog.cost.try_into().unwrap_or(u64::MAX),
            _ => backlog.calls,
        }
    }

    fn bucket(&self, pacer: &Pacer, now: Instant) -> BucketRate {
        match &self.rule {
            Rule::Cost(refill) => refill.bucket(),
            Rule::Rate(pace) => pacer.bucket(pace, now),
            Rule::Concurrency(_) => unreachable!("a concurrency limit is never shared"),
        }
    }

    fn own_part(&self, pacer: &Pacer, now: Instant) -> BucketRate {
        fallback::part_of(self.bucket(pacer, now), self.store.replicas())
    }

    fn order(&mut self, needs: Needs, pacer: &Pacer, now: Instant) {
        if self.leases.order(needs, self.bucket(pacer, now), now) {
            self.fallback.asked(self.store.down_since().unwrap_or(now), now);
            self.sync.wake(&self.store);
        }
    }

    /// When a call may have `units`. `None` if that is up to the store.
    fn due(&self, units: u64, own: BucketRate, now: Instant) -> Option<Instant> {
        let own_due = || self.fallback.due(units, own, now);
        if self.leases.has(units) {
            Some(self.fallback.settles(now).map_or(now, |settles| own_due().min(settles)))
        } else {
            self.leases.next_lease().or_else(|| Some(self.fallback.starts(now)?.max(own_due())))
        }
    }
}

impl Usage {
    /// Gives `now` if the head may go, and otherwise the time to look again.
    pub(super) fn check_share(&mut self, head: Head<'_>, now: Instant) -> Instant {
        let Some(share) = &mut self.share else { return now };
        let need = share.units(head.waiter.demand);
        let waiting = share.total(head.backlog);
        share.leases.keep_for_head(need, now);
        share.order(Needs { need, waiting, max_wait: head.until - now }, &self.pacer, now);
        if !share.leases.has(need) {
            share.fallback.hurry(head.waiter.arrived, head.until);
        }
        let due = share.due(need, share.own_part(&self.pacer, now), now);
        due.into_iter().chain(share.leases.next_order(now)).min().unwrap_or(head.until)
    }

    #[inline(never)]
    pub(super) fn take_shared(
        &mut self,
        rule: &Rule,
        demand: Demand,
        arrived: Instant,
        now: Instant,
    ) -> Option<Grant> {
        let share = self.share.as_mut()?;
        let units = share.units(demand);
        let own = share.own_part(&self.pacer, now);
        share.leases.advance(now);
        share.due(units, own, now).filter(|&due| due <= now)?;

        let mut grant = self.take_local(rule, demand, arrived, now)?;
        let share = self.share.as_mut()?;
        share.fallback.charge(units as f64, own, now);
        if !share.leases.take(units, now) && share.fallback.go_without_lease(now) {
            share.leases.correct(units as f64, now);
        }
        if let Grant::Turn(turn, _) = &mut grant
            && share.leases.has_waited_for_lease(arrived)
        {
            turn.mark_held_back();
        }
        // Calls that go without a lease must still ask the store, to find out when it is back.
        let waiting = if share.fallback.is_on(now) { units } else { 0 };
        share.order(Needs { need: units, waiting, max_wait: HORIZON }, &self.pacer, now);
        Some(grant)
    }

    pub(super) fn give_back_share(&mut self, grant: &Grant) {
        let (Some(share), now) = (&mut self.share, Instant::now()) else { return };
        let units = if let &Grant::Units(units) = grant { units } else { 1 };
        share.fallback.charge(-(units as f64), share.own_part(&self.pacer, now), now);
        if !share.fallback.is_on(now) {
            share.leases.give_back(units);
            share.sync.wake(&share.store);
        }
    }

    pub(super) fn correct_share(&mut self, units: f64, now: Instant) {
        let Some(share) = &mut self.share else { return };
        share.fallback.charge(units, share.own_part(&self.pacer, now), now);
        if !share.fallback.is_on(now) && share.leases.correct(units, now) {
            share.sync.wake(&share.store);
        }
    }

    pub(super) fn share_pause(&mut self) {
        let until = self.paused_until();
        if let Some(share) = self.share.as_mut().filter(|share| until > share.told_pause) {
            share.leases.drop_leases();
            share.sync.wake(&share.store);
        }
    }

    pub(super) fn forecast_share(
        &self,
        ahead: QueueLoad,
        demand: Demand,
        now: Instant,
    ) -> Forecast {
        let Some(share) = &self.share else { return Forecast::default() };
        let (ahead, units) = (share.total(ahead), share.units(demand));
        if share.leases.has(ahead.saturating_add(units)) {
            return Forecast::default();
        }
        let all = share.bucket(&self.pacer, now);
        let own = share.own_part(&self.pacer, now);
        let (first, rate) = match share.fallback.is_on(now) {
            true => (share.fallback.due(units, own, now) - now, own.per_second),
            false => (
                share.leases.wait(now),
                own.per_second.max(all.per_second * share.leases.portion()),
            ),
        };
        let least = match share.rule {
            _ if share.fallback.is_on(now) => Duration::ZERO,
            // The calls of other replicas may give much of their estimates back.
            Rule::Cost(_) if share.leases.next_lease().is_none() => first / 3,
            _ => first,
        };
        Forecast { least, most: first.saturating_add(seconds(ahead as f64 / rate)) }
    }
}
