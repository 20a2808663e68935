//! One limit's state for one partition, and the queue in front of it.

use std::sync::{Arc, MutexGuard, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::forecast::{Ahead, Forecast};
use super::meters::{Head, Meters};
use super::permit::Permit;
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

impl Limiter {
    pub(crate) fn new(now: Instant) -> Self {
        Self::with_pacer(Pacer::default(), now)
    }

    pub(super) fn with_pacer(pacer: Pacer, now: Instant) -> Self {
        Self::with(Meters::new(pacer, now))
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
        let until = self.lock().meters.paused_until();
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
        let Meters { pacer, slots, .. } = meters;
        let has_learned = !pacer.learned.is_new() || slots.has_learned() || buckets.is_some();
        (has_learned || meters.is_holding_back(now)).then(|| Self {
            buckets: buckets.map(OnceLock::from).unwrap_or_default(),
            ..Self::with(meters.fork())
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
            let State { queue, meters } = &mut *self.limiter.lock();
            let grant = queue.is_clear().then(|| meters.take(&self.limit, demand, now, now))??;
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
        let behind = |backlog| meters.forecast(&self.limit, backlog, demand, now);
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
        let (State { queue, meters }, limit) = (&mut *self.limiter.lock(), &self.limit);
        queue.put(waiter, until, true);
        if !queue.is_head(waiter) {
            return Err(None);
        }
        // The head is woken by every answer, so it is the first to know of a pause or a lower rate.
        let head = Head { waiter, until, backlog: queue.contending() };
        let room = meters.check(limit, head, now);
        queue.record_room(room.is_ok(), now);
        room.inspect_err(|_| {
            queue.dismiss_late_calls(|ahead, demand| {
                after(now, meters.forecast(limit, ahead, demand, now).least)
            });
        })
    }

    /// Takes a permit for the head, unless something has changed since [`Self::contend`].
    pub(super) fn acquire(&self, waiter: &Waiter, now: Instant) -> Option<Permit> {
        let meters = &mut self.limiter.lock().meters;
        let grant = meters.take(&self.limit, waiter.demand, waiter.arrived, now)?;
        Some(Permit::new(self.clone(), grant))
    }
}
