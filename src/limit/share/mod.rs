//! One replica's part in a limit that all replicas share.
//!
//! Calls queue here, and never wait on the store themselves. They take units from a stock, and
//! order more before it runs out. A task on the store's thread makes the round trips.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`stock`] | Holds the units that the store has leased, and decides when to order more |
//! | [`fallback`] | Keeps to an even part of the limit while the store is silent |
//! | [`courier`] | Carries orders, corrections and pauses to the store, and its answers back |
//! | [`quotas`] | Names each limit in the store |
//!
//! A *unit* is a request for a rate limit, and a unit of cost for a cost limit.

mod courier;
mod fallback;
mod quotas;
mod stock;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::courier::Courier;
use self::fallback::Fallback;
pub(crate) use self::quotas::Quotas;
use self::stock::{Stock, Wish};
use super::Rule;
use super::forecast::{Backlog, Forecast};
use super::meters::{Head, Meters};
use super::permit::Grant;
use super::queue::Demand;
use super::rate::{Joint, Pacer};
use crate::state::valkey::quota::{Bucket, HORIZON};
use crate::state::valkey::{Key, Store};
use crate::util::time::seconds;

#[derive(Debug)]
pub(super) struct Share {
    store: Arc<Store>,
    key: Key,
    /// That of the settings which the `key` and the `rule` are from.
    generation: u64,
    rule: Rule,
    stock: Stock,
    fallback: Fallback,
    joint: Joint,
    /// The end of the last pause that the store knows of.
    told_pause: Option<Instant>,
    courier: Courier,
}

impl Share {
    fn units(&self, demand: Demand) -> u64 {
        if matches!(self.rule, Rule::Cost(_)) { demand.cost } else { 1 }
    }

    fn total(&self, backlog: Backlog) -> u64 {
        match self.rule {
            Rule::Cost(_) => backlog.cost.try_into().unwrap_or(u64::MAX),
            _ => backlog.calls,
        }
    }

    fn bucket(&self, pacer: &Pacer, now: Instant) -> Bucket {
        match &self.rule {
            Rule::Cost(refill) => refill.bucket(),
            Rule::Rate(pace) => pacer.bucket(pace, now),
            Rule::Concurrency(_) => unreachable!("a concurrency limit is never shared"),
        }
    }

    fn own_part(&self, pacer: &Pacer, now: Instant) -> Bucket {
        fallback::part_of(self.bucket(pacer, now), self.store.replicas())
    }

    fn order(&mut self, wish: Wish, pacer: &Pacer, now: Instant) {
        if self.stock.order(wish, self.bucket(pacer, now), now) {
            self.fallback.asked(self.store.down_since().unwrap_or(now), now);
            self.courier.call(&self.store);
        }
    }

    /// When a call may have `units`. `None` if that is up to the store.
    fn due(&self, units: u64, own: Bucket, now: Instant) -> Option<Instant> {
        let own_due = || self.fallback.due(units, own, now);
        if self.stock.has(units) {
            Some(self.fallback.settles(now).map_or(now, |settles| own_due().min(settles)))
        } else {
            self.stock.next_lease().or_else(|| Some(self.fallback.starts(now)?.max(own_due())))
        }
    }
}

impl Meters {
    /// Gives `now` if the head may go, and otherwise the time to look again.
    pub(super) fn check_share(&mut self, head: Head<'_>, now: Instant) -> Instant {
        let Some(share) = &mut self.share else { return now };
        let (need, waiting) = (share.units(head.waiter.demand), share.total(head.backlog));
        share.stock.keep_for_head(need, now);
        share.order(Wish { need, waiting, patience: head.until - now }, &self.pacer, now);
        if !share.stock.has(need) {
            share.fallback.hurry(head.waiter.arrived, head.until);
        }
        let due = share.due(need, share.own_part(&self.pacer, now), now);
        due.into_iter().chain(share.stock.next_order(now)).min().unwrap_or(head.until)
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
        let (units, own) = (share.units(demand), share.own_part(&self.pacer, now));
        share.stock.advance(now);
        share.due(units, own, now).filter(|&due| due <= now)?;

        let mut grant = self.take_local(rule, demand, arrived, now)?;
        let share = self.share.as_mut()?;
        share.fallback.charge(units as f64, own, now);
        if !share.stock.take(units, now) && share.fallback.go_without_lease(now) {
            share.stock.correct(units as f64, now);
        }
        if let Grant::Turn(turn, _) = &mut grant
            && share.stock.has_waited_for_lease(arrived)
        {
            turn.mark_held_back();
        }
        // Without a stock, the calls that go on the replica's own part must still try the store.
        let waiting = if share.fallback.is_on(now) { units } else { 0 };
        share.order(Wish { need: units, waiting, patience: HORIZON }, &self.pacer, now);
        Some(grant)
    }

    pub(super) fn give_back_share(&mut self, grant: &Grant) {
        let (Some(share), now) = (&mut self.share, Instant::now()) else { return };
        let units = if let &Grant::Units(units) = grant { units } else { 1 };
        share.fallback.charge(-(units as f64), share.own_part(&self.pacer, now), now);
        if !share.fallback.is_on(now) {
            share.stock.give_back(units);
            share.courier.call(&share.store);
        }
    }

    pub(super) fn correct_share(&mut self, units: f64, now: Instant) {
        let Some(share) = &mut self.share else { return };
        share.fallback.charge(units, share.own_part(&self.pacer, now), now);
        if !share.fallback.is_on(now) && share.stock.correct(units, now) {
            share.courier.call(&share.store);
        }
    }

    pub(super) fn share_pause(&mut self) {
        let until = self.paused_until();
        if let Some(share) = self.share.as_mut().filter(|share| until > share.told_pause) {
            share.stock.drop_leases();
            share.courier.call(&share.store);
        }
    }

    pub(super) fn forecast_share(&self, ahead: Backlog, demand: Demand, now: Instant) -> Forecast {
        let Some(share) = &self.share else { return Forecast::default() };
        let (ahead, units) = (share.total(ahead), share.units(demand));
        if share.stock.has(ahead.saturating_add(units)) {
            return Forecast::default();
        }
        let (all, own) = (share.bucket(&self.pacer, now), share.own_part(&self.pacer, now));
        let (first, rate) = match share.fallback.is_on(now) {
            true => (share.fallback.due(units, own, now) - now, own.per_second),
            false => {
                (share.stock.wait(now), own.per_second.max(all.per_second * share.stock.portion()))
            }
        };
        let least = match share.rule {
            _ if share.fallback.is_on(now) => Duration::ZERO,
            // The calls of other replicas may give much of their estimates back.
            Rule::Cost(_) if share.stock.next_lease().is_none() => first / 3,
            _ => first,
        };
        Forecast { least, most: first.saturating_add(seconds(ahead as f64 / rate)) }
    }
}
