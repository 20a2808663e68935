//! Passing all of a call's limits together.
//!
//! The permits must be taken at the same moment. If a call took one and then waited for another,
//! calls would pile up in between, and later leave faster than the first limit allows.
//!
//! So the limits are put in order, from the one that fewest calls share. A call first becomes the
//! head of the first queue, but takes nothing there. It then contends in the next queue, at the
//! place that its time of arrival gives it. When it is the head of all, it takes all. A slow route
//! thus never holds up its API's queue, and a busy API does not starve a route.

use std::sync::Arc;
use std::time::Duration;
use std::{iter, mem};

use smallvec::SmallVec;
use tokio::time::Instant;

use super::forecast::Ahead;
use super::limiter::{Limiter, Stage};
use super::permit::Permits;
use super::queue::{ABSENT_AFTER, Demand, Waiter};
use super::rate::Resource;
use super::{Limit, Rule};
use crate::report::LimitKind;
use crate::util::time::after;

/// The `retry_after` of a refusal when there is no forecast, as with a full queue.
const WAIT_WHEN_UNKNOWN: Duration = Duration::from_secs(1);

/// The limits that one attempt must pass, in order.
#[derive(Default)]
pub(crate) struct Chain(SmallVec<[Stage; 1]>);

impl Chain {
    /// Adds a limit. If the server counts `resource` under a named quota, its bucket comes first.
    #[inline]
    pub(crate) fn push(&mut self, limiter: Arc<Limiter>, limit: Limit, resource: Resource<'_>) {
        if let (Some(buckets), Rule::Rate(pace)) = (limiter.buckets.get(), limit.rule)
            && let Some(limiter) = buckets.lock().find(resource)
        {
            let limit = Limit { rule: Rule::Rate(pace.for_bucket()), is_shared: false, ..limit };
            self.0.push(Stage { limiter, limit });
        }
        self.0.push(Stage { limiter, limit });
    }

    /// Takes a permit at each stage, if all have room and no call is waiting.
    #[inline]
    pub(crate) fn try_acquire(self, demand: Demand, now: Instant) -> Option<Permits> {
        Permits::take_all(self.0.into_iter(), |stage| stage.try_acquire(demand, now))
    }
}

/// What a waiting call is to do next.
pub(crate) enum Wait {
    /// Go ahead, with these permits.
    Over(Permits),
    /// Sleep until then, or until the [`Waiter`] is woken, and ask again.
    Until(Instant),
    /// Let the calls that have been woken run, and ask again.
    Yield,
    Refused {
        by: LimitKind,
        retry_after: Duration,
    },
}

/// A call's places in the queues of its limits. Dropping it leaves them.
pub(crate) struct Places {
    waiter: Arc<Waiter>,
    places: Vec<Place>,
    /// When [`Self::check_presence`] woke the calls in front of this one.
    checked_at: Option<Instant>,
}

struct Place {
    stage: Stage,
    /// The call expects its longest wait at this stage. So it has an entry in this queue even while
    /// an earlier stage holds it back, and later calls count it in their forecasts.
    is_bottleneck: bool,
}

impl Places {
    pub(crate) fn new(waiter: Arc<Waiter>) -> Self {
        Self { waiter, places: Vec::new(), checked_at: None }
    }

    /// Takes the call's permits if it can, and otherwise queues it. The call gives up at `until`.
    ///
    /// The `stages` can differ each time, after a reload or when the server names a bucket. The
    /// call keeps its number, and so its place, even if it moves to another queue.
    pub(crate) fn advance(&mut self, stages: Chain, until: Instant, now: Instant) -> Wait {
        if self.waiter.take_dismissal() {
            // The queue's forecast may have counted absent calls. So the call starts as a new one.
            self.move_to(iter::empty());
        }
        let is_new = self.places.is_empty();
        let is_same = |(place, stage): (&Place, &Stage)| place.is_at(stage);
        if self.places.len() == stages.0.len() && self.places.iter().zip(&stages.0).all(is_same) {
            self.places.iter_mut().zip(stages.0).for_each(|(place, stage)| place.stage = stage);
        } else {
            let waits = self.waits(stages.0.iter(), now);
            let longest = waits.iter().copied().max().unwrap_or_default();
            if is_new && after(now, longest) >= until {
                let check = if now < until { self.check_presence(&stages, now) } else { None };
                return check.unwrap_or_else(|| refusal(stages.0.iter(), &waits));
            }
            self.checked_at = None;
            let places = stages.0.into_iter().zip(waits);
            self.move_to(
                places.map(|(stage, wait)| Place { stage, is_bottleneck: wait == longest }),
            );
        }
        if now >= until {
            self.leave();
            let stages = || self.places.iter().map(|place| &place.stage);
            return refusal(stages(), &self.waits(stages(), now));
        }
        match self.contend(until, now) {
            Ok(()) => self.acquire(now).map_or(Wait::Until(now), Wait::Over),
            Err(due) => Wait::Until(due.map_or(until, |due| due.min(until))),
        }
    }

    /// Whether the call is the head of a queue, and so watches a limit.
    pub(crate) fn is_head(&self) -> bool {
        self.places.iter().any(|place| place.stage.limiter.lock().queue.is_head(&self.waiter))
    }

    /// A forecast may count calls that are not being polled. So before this call is refused, the
    /// calls in front are woken. Gives the wait for them, or `None` once they have run or left.
    fn check_presence(&mut self, stages: &Chain, now: Instant) -> Option<Wait> {
        let stages = stages.0.iter();
        let Some(time) = self.checked_at else {
            self.checked_at = Some(now);
            let queues_checked = stages.filter(|stage| stage.check_presence(now)).count();
            return (queues_checked > 0).then_some(Wait::Yield);
        };
        let mut limiters = stages.map(|stage| &stage.limiter);
        let is_pending = limiters.any(|limiter| limiter.lock().queue.awaits_answer(time));
        is_pending.then(|| Wait::Until(now + ABSENT_AFTER))
    }

    /// Contends at each stage in turn, up to the first that holds the call back. The call leaves
    /// the queues after that one, unless one of them is its bottleneck.
    fn contend(&self, until: Instant, now: Instant) -> Result<(), Option<Instant>> {
        let mut places = self.places.iter();
        let result = places.try_for_each(|place| place.stage.contend(&self.waiter, until, now));
        for Place { stage, is_bottleneck } in places {
            let queue = &mut stage.limiter.lock().queue;
            if *is_bottleneck {
                queue.put(&self.waiter, until, false);
            } else {
                queue.remove(&self.waiter);
            }
        }
        result
    }

    fn acquire(&mut self, now: Instant) -> Option<Permits> {
        let take = |place: &Place| place.stage.acquire(&self.waiter, now);
        let permits = Permits::take_all(self.places.iter(), take)?;
        for place in mem::take(&mut self.places) {
            place.stage.limiter.lock().queue.serve(&self.waiter);
        }
        Some(permits)
    }

    /// The wait at each stage for a call that joins now.
    fn waits<'g>(&self, stages: impl Iterator<Item = &'g Stage>, now: Instant) -> Vec<Duration> {
        let mut ahead = Ahead::default();
        let mut last_spans_tenants = false;
        Vec::from_iter(stages.map(|stage| {
            // Calls in front at one stage also need the next, unless they are other tenants'.
            if last_spans_tenants && !stage.limit.across_partitions {
                ahead = Ahead::default();
            }
            last_spans_tenants = stage.limit.across_partitions;
            stage.wait(self.waiter.demand, &mut ahead, now).unwrap_or(Duration::MAX)
        }))
    }

    fn move_to(&mut self, places: impl Iterator<Item = Place>) {
        for old in mem::replace(&mut self.places, places.collect()) {
            if !self.places.iter().any(|new| new.is_at(&old.stage)) {
                old.stage.limiter.lock().queue.remove(&self.waiter);
            }
        }
        let limiters = self.places.iter().map(|place| Arc::downgrade(&place.stage.limiter));
        *self.waiter.limiters.lock() = limiters.collect();
    }

    fn leave(&self) {
        self.places.iter().for_each(|place| place.stage.limiter.lock().queue.remove(&self.waiter));
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Place {
    fn is_at(&self, stage: &Stage) -> bool {
        Arc::ptr_eq(&self.stage.limiter, &stage.limiter)
    }
}

/// The refusal names the stage with the longest wait.
fn refusal<'g>(stages: impl Iterator<Item = &'g Stage>, waits: &[Duration]) -> Wait {
    let slowest = waits.iter().zip(stages).map(|(&wait, stage)| (wait, stage.limit.kind())).max();
    let (wait, by) = slowest.unwrap_or((Duration::ZERO, LimitKind::Rate));
    let is_known = !wait.is_zero() && wait < Duration::MAX;
    Wait::Refused { by, retry_after: if is_known { wait } else { WAIT_WHEN_UNKNOWN } }
}
