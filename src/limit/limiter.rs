//! The queue in front of a partition's pacer.
//!
//! A fair semaphore of one is the queue: its holder is the head, and only the head watches the
//! pacer. The rest cost nothing while they wait, and leave by being dropped.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use crate::limit::pacer::{Pacer, Signal, Turn};
use crate::limit::quota::Quota;
use crate::limit::settings::RateLimit;
use crate::state::Retain;
use crate::util::sync::Lock;

/// The most calls that may wait in one partition.
const MAX_QUEUE: usize = 100_000;
/// What a call is told when the cap on attempts in flight refused it, since nobody knows their end.
const WHILE_FULL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Limiter {
    pub(crate) settings: RateLimit,
    pacer: Lock<Pacer>,
    head: Semaphore,
    in_flight: Semaphore,
    queued: AtomicUsize,
    /// Tells the head that its turn may have moved.
    rescheduled: Notify,
    /// Tells the whole queue that its turns are further off.
    paused: Notify,
}

impl Limiter {
    pub(crate) fn new(settings: RateLimit, max_pause: Duration, now: Instant) -> Self {
        let slots = settings.max_in_flight.map_or(usize::MAX, |slots| slots as usize);
        Self {
            pacer: Lock::new(Pacer::new(&settings, max_pause, now)),
            head: Semaphore::new(1),
            in_flight: Semaphore::new(slots.min(Semaphore::MAX_PERMITS)),
            queued: AtomicUsize::new(0),
            rescheduled: Notify::new(),
            paused: Notify::new(),
            settings,
        }
    }

    /// A turn, if one is free now and nobody is waiting.
    pub(crate) fn try_acquire(&self, now: Instant) -> Option<RatePermit<'_>> {
        if self.queued.load(Relaxed) > 0 {
            return None;
        }
        let slot = self.in_flight.try_acquire().ok()?;
        let turn = self.pacer.lock().take(now, now).ok()?;
        Some(RatePermit { limiter: self, turn, used: false, _slot: slot })
    }

    /// Waits for a turn. As soon as there can be none before `limit`, says when to come back.
    pub(crate) async fn acquire(&self, limit: Instant) -> Result<RatePermit<'_>, Duration> {
        let arrived = Instant::now();
        let ahead = self.queued.fetch_add(1, Relaxed);
        let _place = Place(&self.queued);
        if ahead < MAX_QUEUE && self.pacer.lock().estimate(ahead, arrived) < limit {
            let permit = tokio::select! {
                biased;
                () = self.too_late_for(limit) => None,
                permit = self.wait_in_line(arrived) => permit,
            };
            if let Some(permit) = permit {
                return Ok(permit);
            }
        }
        let now = Instant::now();
        let wait = self.pacer.lock().estimate(self.queued.load(Relaxed) - 1, now) - now;
        Err(if wait.is_zero() { WHILE_FULL } else { wait })
    }

    /// `None` would mean a closed semaphore, and these are never closed.
    async fn wait_in_line(&self, arrived: Instant) -> Option<RatePermit<'_>> {
        let _head = self.head.acquire().await.ok()?;
        let slot = self.in_flight.acquire().await.ok()?;
        loop {
            let turn = self.pacer.lock().take(arrived, Instant::now());
            match turn {
                Ok(turn) => {
                    return Some(RatePermit { limiter: self, turn, used: false, _slot: slot });
                }
                Err(due) => _ = timeout_at(due, self.rescheduled.notified()).await,
            }
        }
    }

    /// Ends at `limit`, or when a pause reaches past it.
    async fn too_late_for(&self, limit: Instant) {
        loop {
            let paused = pin!(self.paused.notified());
            if self.pacer.lock().next(Instant::now()) >= limit
                || timeout_at(limit, paused).await.is_err()
            {
                return;
            }
        }
    }
}

impl Retain for Limiter {
    fn must_retain(&self, now: Instant) -> bool {
        self.pacer.lock().is_holding_back(now)
    }
}

struct Place<'a>(&'a AtomicUsize);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// A turn, and a slot in flight. Dropping it frees the slot, and the turn too if it was not used.
#[derive(Debug)]
pub(crate) struct RatePermit<'a> {
    limiter: &'a Limiter,
    turn: Turn,
    used: bool,
    _slot: SemaphorePermit<'a>,
}

impl RatePermit<'_> {
    pub(crate) fn mark_used(&mut self) {
        self.used = true;
    }

    /// Tells the pacer of the answer.
    pub(crate) fn record(&self, signal: Signal, headers: &HeaderMap, now: Instant) {
        let Limiter { pacer, rescheduled, paused, .. } = self.limiter;
        if !pacer.lock().learns_from(signal) {
            return;
        }
        let quota = Quota::parse(headers, SystemTime::now());
        if pacer.lock().record(&self.turn, signal, quota, now) {
            paused.notify_waiters();
        }
        rescheduled.notify_one();
    }
}

impl Drop for RatePermit<'_> {
    fn drop(&mut self) {
        if !self.used {
            self.limiter.pacer.lock().give_back(&self.turn);
            self.limiter.rescheduled.notify_one();
        }
    }
}
