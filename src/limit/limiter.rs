//! One limit's state for one partition, and the queue in front of it.

use std::sync::{Arc, MutexGuard, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::forecast::{Ahead, Forecast};
use super::permit::Permit;
use super::queue::{Demand, Queue, Waiter};
use super::rate::{Buckets, Pacer};
use super::usage::{Head, Usage};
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
    pub(super) usage: Usage,
}

impl Limiter {
    pub(crate) fn new(now: Instant) -> Self {
        Self::with_pacer(Pacer::default(), now)
    }

    pub(super) fn with_pacer(pacer: Pacer, now: Instant) -> Self {
        Self::with(Usage::new(pacer, now))
    }

    fn with(usage: Usage) -> Self {
        let state = Lock::new(State { queue: Queue::default(), usage });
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
        let until = self.lock().usage.paused_until();
        until.filter(|&until| now < until).map(|until| until - now).max(of_buckets)
    }

    /// The requests a second that `limit` allows now, if it is a rate limit.
    pub(crate) fn rate(&self, limit: &Limit, now: Instant) -> Option<f64> {
        let Rule::Rate(pace) = &limit.rule else { return None };
        let interval = self.lock().usage.pacer.interval(pace, now);
        Some(Duration::from_secs(1).div_duration_f64(interval.max(Duration::from_nanos(1))))
    }

    /// The calls in flight that `limit` allows now, if it is a concurrency limit.
    pub(crate) fn concurrency(&self, limit: &Limit) -> Option<u32> {
        let Rule::Concurrency(cap) = limit.rule else { return None };
        Some(self.lock().usage.slots.limit(cap))
    }

    fn all_buckets(&self) -> Vec<Arc<Self>> {
        self.buckets.get().map(|buckets| buckets.lock().limiters()).unwrap_or_default()
    }
}

impl Retain for Limiter {
    fn must_retain(&self, now: Instant) -> bool {
        self.all_buckets().iter().any(|it| it.must_retain(now))
            || self.lock().usage.is_holding_back(now)
    }
}

impl Fork for Limiter {
    fn fork(&self, now: Instant) -> Option<Self> {
        let buckets = self.buckets.get().map(|buckets| Lock::new(buckets.lock().clone()));
        let usage = &self.lock().usage;
        let Usage { pacer, slots, .. } = usage;
        let has_learned = !pacer.learned.is_new() || slots.has_learned() || buckets.is_some();
        (has_learned || usage.is_holding_back(now)).then(|| Self {
            buckets: buckets.map(OnceLock::from).unwrap_or_default(),
            ..Self::with(usage.fork())
        })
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
            let State { queue, usage } = &mut *self.limiter.lock();
            let grant = queue.is_clear().then(|| usage.take(&self.limit, demand, now, now))??;
            queue.record_idle();
            grant
        };
        Some(Permit::new(self, grant))
    }

    /// The wait to plan for, if a call joins the queue now. `None` if the queue is full.
    ///
    /// `ahead` is what the call's earlier limits have before it, and becomes what this one has.
    pub(super) fn wait(&self, demand: Demand, ahead: &mut Ahead, now: Instant) -> Option<Duration> {
        let State { queue, usage } = &*self.limiter.lock();
        *ahead = ahead.max(queue.ahead_of(demand.priority));
        let behind = |backlog| usage.forecast(&self.limit, backlog, demand, now);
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
        let (State { queue, usage }, limit) = (&mut *self.limiter.lock(), &self.limit);
        queue.put(waiter, until, true);
        if !queue.is_head(waiter) {
            return Err(None);
        }
        // The head is woken by every answer, so it is the first to know of a pause or a lower rate.
        let head = Head { waiter, until, backlog: queue.contending() };
        let room = usage.check(limit, head, now);
        queue.record_room(room.is_ok(), now);
        room.inspect_err(|_| {
            queue.dismiss_late_calls(|ahead, demand| {
                after(now, usage.forecast(limit, ahead, demand, now).least)
            });
        })
    }

    /// Takes a permit for the head, unless something has changed since [`Self::contend`].
    pub(super) fn acquire(&self, waiter: &Waiter, now: Instant) -> Option<Permit> {
        let usage = &mut self.limiter.lock().usage;
        let grant = usage.take(&self.limit, waiter.demand, waiter.arrived, now)?;
        Some(Permit::new(self.clone(), grant))
    }
}
