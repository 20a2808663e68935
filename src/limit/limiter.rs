//! One limit's state for one partition, and the queue in front of it.

use std::sync::{Arc, MutexGuard, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::forecast::{Ahead, Forecast};
use super::meter::Meter;
use super::permit::Permit;
use super::queue::{Demand, Queue, Waiter};
use super::rate::Buckets;
use super::usage::{Head, Usage};
use super::{Limit, Rule};
use crate::report::LimitKind;
use crate::state::Retain;
use crate::util::sync::Lock;
use crate::util::time::after;

#[derive(Debug)]
pub(crate) struct Limiter {
    state: Lock<LimiterState>,
    /// The quotas that the server names, if it names any. Only a rate limit has them.
    pub(crate) buckets: OnceLock<Lock<Buckets>>,
}

#[derive(Debug)]
pub(crate) struct LimiterState {
    pub(crate) queue: Queue,
    pub(crate) usage: Usage,
}

impl Limiter {
    pub(crate) fn new(kind: LimitKind, now: Instant) -> Self {
        Self::with(Meter::new(kind, now))
    }

    pub(crate) fn with(meter: Meter) -> Self {
        let usage = Usage { meter, shared: None };
        Self {
            state: Lock::new(LimiterState { queue: Queue::default(), usage }),
            buckets: OnceLock::new(),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, LimiterState> {
        self.state.lock()
    }

    /// The numbers of the calls in the queue, and in those of its buckets.
    pub(crate) fn waiters(&self) -> Vec<u64> {
        let mut numbers = self.lock().queue.numbers();
        numbers.extend(self.all_buckets().iter().flat_map(|bucket| bucket.waiters()));
        numbers
    }

    /// What is left of the longest pause that the server has asked for.
    pub(crate) fn paused_for(&self, now: Instant) -> Option<Duration> {
        let until = self.lock().usage.meter.paused_until();
        let own = until.filter(|&until| now < until).map(|until| until - now);
        self.all_buckets().iter().filter_map(|bucket| bucket.paused_for(now)).chain(own).max()
    }

    /// The requests a second that `limit` allows now, if it is a rate limit.
    pub(crate) fn rate(&self, limit: &Limit, now: Instant) -> Option<f64> {
        let Rule::Rate(pace) = &limit.rule else { return None };
        let interval = self.lock().usage.meter.pacer().interval(pace, now);
        Some(Duration::from_secs(1).div_duration_f64(interval.max(Duration::from_nanos(1))))
    }

    /// The calls in flight that `limit` allows now, if it is a concurrency limit.
    pub(crate) fn concurrency(&self, limit: &Limit) -> Option<u32> {
        let Rule::Concurrency(cap) = limit.rule else { return None };
        Some(self.lock().usage.meter.slots().limit(cap))
    }

    fn all_buckets(&self) -> Vec<Arc<Self>> {
        self.buckets.get().map(|buckets| buckets.lock().limiters()).unwrap_or_default()
    }
}

impl Retain for Limiter {
    fn must_retain(&self, now: Instant) -> bool {
        self.all_buckets().iter().any(|bucket| bucket.must_retain(now))
            || self.lock().usage.meter.is_holding_back(now)
    }

    /// The copy shares the original's buckets, since the server counts the calls of both in them.
    fn fork(&self, now: Instant) -> Option<Self> {
        let buckets = self.buckets.get().map(|buckets| Lock::new(buckets.lock().clone()));
        let meter = &self.lock().usage.meter;
        (meter.has_learned() || buckets.is_some() || meter.is_holding_back(now)).then(|| Self {
            buckets: buckets.map(OnceLock::from).unwrap_or_default(),
            ..Self::with(meter.fork())
        })
    }
}

/// A limiter, with the limit that it is to apply.
#[derive(Clone, Debug)]
pub(crate) struct Stage {
    pub(crate) limiter: Arc<Limiter>,
    pub(crate) limit: Limit,
}

impl Stage {
    /// Takes a permit, if the limit has room and no call is waiting.
    #[inline]
    pub(crate) fn try_acquire(self, demand: Demand, now: Instant) -> Option<Permit> {
        let grant = {
            let LimiterState { queue, usage } = &mut *self.limiter.lock();
            if !queue.is_clear() {
                return None;
            }
            let grant = usage.take(&self.limit, demand, now, now)?;
            queue.record_idle();
            grant
        };
        Some(Permit::new(self, grant))
    }

    /// The wait to plan for, if a call joins the queue now. `None` if the queue is full.
    ///
    /// `ahead` holds the backlog in front of the call at its earlier limits. This raises it to the
    /// backlog at this limit, if that is larger.
    pub(crate) fn wait(&self, demand: Demand, ahead: &mut Ahead, now: Instant) -> Option<Duration> {
        let LimiterState { queue, usage } = &*self.limiter.lock();
        *ahead = ahead.max(queue.ahead_of(demand.priority));
        let behind = |backlog| usage.forecast(&self.limit, backlog, demand, now);
        let forecast = Forecast { least: behind(ahead.least).least, most: behind(ahead.most).most };
        (!queue.is_full(demand.priority)).then(|| forecast.to_plan_for(queue.age(now)))
    }

    /// Puts the call in the queue. Succeeds if it is the head and the limit has room. Otherwise
    /// gives the time to look again, if there is one.
    pub(crate) fn contend(
        &self,
        waiter: &Arc<Waiter>,
        until: Instant,
        now: Instant,
    ) -> Result<(), Option<Instant>> {
        let (LimiterState { queue, usage }, limit) = (&mut *self.limiter.lock(), &self.limit);
        queue.put(waiter, until, true);
        queue.watchdogs.start(&self.limiter);
        if !queue.is_head(waiter) {
            return Err(None);
        }
        // Every answer wakes the head, so it is the first to see a pause or a lower rate.
        let head = Head { waiter, until, backlog: queue.contending() };
        let room = usage.check(limit, head, now);
        queue.record_room(room.is_ok(), now);
        let Err(due) = room else { return Ok(()) };
        if let Some(due) = due {
            queue.expect(waiter.rank(), due);
        }
        let earliest = |ahead, demand| after(now, usage.forecast(limit, ahead, demand, now).least);
        queue.dismiss_late_calls(earliest);
        Err(due)
    }

    /// Wakes calls that wait here, to see if they are being polled. Gives `false` if none wait.
    pub(crate) fn check_presence(&self, now: Instant) -> bool {
        let queue = &mut self.limiter.lock().queue;
        let has_calls = !queue.is_clear();
        if has_calls {
            queue.watchdogs.start(&self.limiter);
            queue.check_presence(now);
        }
        has_calls
    }

    /// Takes a permit for the head, unless something has changed since [`Self::contend`].
    pub(crate) fn acquire(&self, waiter: &Waiter, now: Instant) -> Option<Permit> {
        let usage = &mut self.limiter.lock().usage;
        let grant = usage.take(&self.limit, waiter.demand, waiter.arrived, now)?;
        Some(Permit::new(self.clone(), grant))
    }
}
