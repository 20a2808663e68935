//! The queue in front of a partition's pacer.
//!
//! Calls wait in the order in which they arrived. Only the head of the queue watches the pacer.
//! The others sleep until they become the head or run out of time, and leave by being dropped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::Limit;
use super::pacer::{Pacer, Signal, Turn};
use super::quota::Quota;
use crate::state::{Fork, Retain};
use crate::util::sync::Lock;

/// The most calls that may wait in one queue.
const MAX_QUEUE: usize = 100_000;

/// The state of one rate limit, for one partition.
#[derive(Debug)]
pub(crate) struct Limiter(Lock<LimiterState>);

#[derive(Debug)]
struct LimiterState {
    pacer: Pacer,
    in_flight: u32,
    /// By [`Waiter::number`], so the first entry is the head.
    queue: BTreeMap<u64, QueueEntry>,
}

#[derive(Debug)]
struct QueueEntry {
    until: Instant,
    /// A pause reaches past `until`.
    is_late: bool,
    wake: Arc<Notify>,
}

/// A call that waits for a turn.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Waiter {
    /// Unique, and higher for a call that began to wait later.
    pub(crate) number: u64,
    pub(crate) arrived: Instant,
    /// The call gives up at this time.
    pub(crate) until: Instant,
}

impl Limiter {
    pub(crate) fn new(now: Instant) -> Self {
        Self::with(Pacer::new(now))
    }

    fn with(pacer: Pacer) -> Self {
        Self(Lock::new(LimiterState { pacer, in_flight: 0, queue: BTreeMap::new() }))
    }

    /// The numbers of the calls in the queue.
    pub(crate) fn waiters(&self) -> Vec<u64> {
        self.0.lock().queue.keys().copied().collect()
    }

    pub(super) fn queued(&self) -> usize {
        self.0.lock().queue.len()
    }

    /// What is left of a pause that the server asked for.
    pub(crate) fn paused_for(&self, now: Instant) -> Option<Duration> {
        self.0.lock().pacer.paused_until.filter(|&until| now < until).map(|until| until - now)
    }

    /// The requests a second that `limit` allows now.
    pub(crate) fn rate(&self, limit: &Limit, now: Instant) -> f64 {
        let interval = self.0.lock().pacer.interval(limit, now);
        Duration::from_secs(1).div_duration_f64(interval.max(Duration::from_nanos(1)))
    }
}

impl Retain for Limiter {
    fn must_retain(&self, now: Instant) -> bool {
        self.0.lock().pacer.is_holding_back(now)
    }
}

impl Fork for Limiter {
    fn fork(&self, now: Instant) -> Option<Self> {
        let pacer = &self.0.lock().pacer;
        (pacer.is_holding_back(now) || pacer.has_learned()).then(|| Self::with(pacer.clone()))
    }
}

impl LimiterState {
    fn has_room(&self, limit: &Limit) -> bool {
        limit.max_in_flight.is_none_or(|max| self.in_flight < max)
    }

    fn is_head(&self, number: u64) -> bool {
        self.queue.first_key_value().is_some_and(|(&head, _)| head == number)
    }

    fn take(&mut self, limit: &Limit, arrived: Instant, now: Instant) -> Option<Turn> {
        let turn = self.has_room(limit).then(|| self.pacer.take(limit, arrived, now))??;
        self.in_flight += 1;
        Some(turn)
    }

    fn wake_head(&self) {
        if let Some((_, head)) = self.queue.first_key_value() {
            head.wake.notify_one();
        }
    }

    /// Wakes the calls that would give up before the next turn, so that they give up now.
    fn wake_late_calls(&mut self, next_turn: Instant) {
        for entry in self.queue.values_mut().filter(|entry| entry.until <= next_turn) {
            entry.is_late = true;
            entry.wake.notify_one();
        }
    }
}

/// A limiter, with the limit that it is to apply.
#[derive(Clone, Debug)]
pub(crate) struct RateGate {
    pub(crate) limiter: Arc<Limiter>,
    pub(crate) limit: Limit,
}

impl RateGate {
    /// Takes a turn, if one is due now and no call is waiting.
    #[inline]
    pub(super) fn try_acquire(self, now: Instant) -> Option<RatePermit> {
        let turn = {
            let mut state = self.limiter.0.lock();
            state.queue.is_empty().then(|| state.take(&self.limit, now, now))??
        };
        Some(RatePermit { gate: self, turn, is_used: false })
    }

    /// Whether a call with `ahead` others before it can expect a turn in time.
    pub(super) fn can_serve(&self, waiter: &Waiter, ahead: usize) -> bool {
        ahead < MAX_QUEUE
            && waiter.arrived + self.time_to_turn(ahead, waiter.arrived) < waiter.until
    }

    /// How long a call with `ahead` others before it can expect to wait.
    pub(super) fn time_to_turn(&self, ahead: usize, now: Instant) -> Duration {
        self.limiter.0.lock().pacer.estimate(&self.limit, ahead, now) - now
    }

    /// Joins the queue, unless even the next turn would come too late.
    pub(super) fn join(&self, waiter: Waiter) -> Option<QueuePlace<'_>> {
        let (mut state, now) = (self.limiter.0.lock(), Instant::now());
        if state.pacer.next(&self.limit, now) >= waiter.until {
            return None;
        }
        let wake = Arc::new(Notify::new());
        let entry = QueueEntry { until: waiter.until, is_late: false, wake: Arc::clone(&wake) };
        state.queue.insert(waiter.number, entry);
        Some(QueuePlace { gate: self, waiter, wake, since: now })
    }
}

/// A call's place in a queue. Dropping it leaves the queue.
pub(super) struct QueuePlace<'a> {
    gate: &'a RateGate,
    waiter: Waiter,
    wake: Arc<Notify>,
    /// Since when this queue, and nothing else, has held the call back.
    pub(super) since: Instant,
}

impl QueuePlace<'_> {
    /// Waits for a turn, and takes it. `None` if the call runs out of time.
    pub(super) async fn acquire(self) -> Option<RatePermit> {
        loop {
            self.ready().await?;
            if let Some(permit) = self.try_take() {
                return Some(permit);
            }
        }
    }

    /// Waits until the call is the head and its turn is due. `None` if it runs out of time.
    pub(super) async fn ready(&self) -> Option<()> {
        let (RateGate { limiter, limit }, Waiter { number, until, .. }) = (self.gate, self.waiter);
        loop {
            let wake_at = {
                let (state, now) = (limiter.0.lock(), Instant::now());
                if now >= until || state.queue.get(&number).is_none_or(|it| it.is_late) {
                    return None;
                }
                let is_next = state.is_head(number) && state.has_room(limit);
                match is_next.then(|| state.pacer.next(limit, now)) {
                    Some(due) if due <= now => return Some(()),
                    Some(due) => due.min(until),
                    None => until,
                }
            };
            let _ = timeout_at(wake_at, self.wake.notified()).await;
        }
    }

    /// Takes the turn, unless something has changed since [`Self::ready`].
    pub(super) fn try_take(&self) -> Option<RatePermit> {
        let RateGate { limiter, limit } = self.gate;
        let mut turn = limiter.0.lock().take(limit, self.waiter.arrived, Instant::now())?;
        turn.waiting_since = self.since;
        Some(RatePermit { gate: self.gate.clone(), turn, is_used: false })
    }
}

impl Drop for QueuePlace<'_> {
    fn drop(&mut self) {
        let mut state = self.gate.limiter.0.lock();
        let was_head = state.is_head(self.waiter.number);
        state.queue.remove(&self.waiter.number);
        if was_head {
            state.wake_head();
        }
    }
}

/// A turn, and a slot in flight. Dropping it frees the slot, and the turn too if it was not used.
#[derive(Debug)]
pub(super) struct RatePermit {
    gate: RateGate,
    turn: Turn,
    is_used: bool,
}

impl RatePermit {
    pub(super) fn mark_used(&mut self) {
        self.is_used = true;
    }

    /// Tells the pacer about the answer.
    pub(super) fn record(&self, signal: Signal, headers: &HeaderMap, now: Instant) {
        let RateGate { limiter, limit } = &self.gate;
        if !signal.matters_to(limit) {
            return;
        }
        let quota = Quota::parse(headers, SystemTime::now());
        let mut state = limiter.0.lock();
        if state.pacer.record(limit, &self.turn, signal, quota, now) {
            let next_turn = state.pacer.next(limit, now);
            state.wake_late_calls(next_turn);
        }
    }
}

impl Drop for RatePermit {
    fn drop(&mut self) {
        let mut state = self.gate.limiter.0.lock();
        state.in_flight -= 1;
        if !self.is_used {
            state.pacer.give_back(&self.turn);
        }
        // A slot is free, and the answer may have changed the rate.
        state.wake_head();
    }
}
