//! The task that makes one limiter's round trips, one at a time. It ends when none is left to make.

use std::mem;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::Share;
use crate::limit::shared::{LimiterState, Meter, Usage};
use crate::limit::{Limiter, Rule};
use crate::replicas::valkey::quota::{LeaseRequest, LeaseResponse};
use crate::replicas::valkey::{Store, StoreKey};
use crate::util::time::after;

/// A store that refuses connections fails at once. Without this pause, the task would spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct SyncTask {
    limiter: Weak<Limiter>,
    notify: Arc<Notify>,
    is_running: bool,
}

enum NextAction {
    Send(StoreKey, LeaseRequest),
    Wait(Instant),
}

impl SyncTask {
    pub(crate) fn new(limiter: &Arc<Limiter>) -> Self {
        Self { limiter: Arc::downgrade(limiter), notify: Arc::default(), is_running: false }
    }

    /// Tells the task that there may be something to do. Starts it if it is not running.
    pub(crate) fn wake(&mut self, store: &Arc<Store>) {
        if mem::replace(&mut self.is_running, true) {
            self.notify.notify_one();
        } else if let Some(limiter) = self.limiter.upgrade() {
            store.spawn(run(limiter, Arc::clone(store), Arc::clone(&self.notify)));
        }
    }
}

async fn run(limiter: Arc<Limiter>, store: Arc<Store>, notify: Arc<Notify>) {
    loop {
        let Some(action) = next_action(&mut limiter.lock(), Instant::now()) else { return };
        match action {
            NextAction::Wait(until) => drop(timeout_at(until, notify.notified()).await),
            NextAction::Send(key, request) => {
                let sent = Instant::now();
                let response = store.lease(&key, &request).await.ok();
                {
                    let LimiterState { queue, usage } = &mut *limiter.lock();
                    let Some(share) = Share::of(&mut usage.shared) else { return };
                    share.receive(&mut usage.meter, &request, response.as_ref(), Instant::now());
                    if response.is_some() && share.key == key {
                        share.last_request = Some(sent);
                    }
                    queue.wake_head();
                }
                if response.is_none() {
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }
}

/// `None` ends the task.
fn next_action(limiter: &mut LimiterState, now: Instant) -> Option<NextAction> {
    let Usage { meter, shared } = &mut limiter.usage;
    let share = Share::of(shared)?;
    if limiter.queue.is_clear() {
        share.leases.keep_for_head(0, now);
    }
    share.leases.advance(now);
    let pause = meter.paused_until().filter(|&end| now < end && Some(end) > share.published_pause);
    let next = share.leases.next_action(now);
    if pause.is_none() && next.is_none_or(|time| time > now) {
        share.sync.is_running = next.is_some();
        return next.map(NextAction::Wait);
    }
    let request = share.request(meter, pause.map(|end| end - now), now);
    Some(NextAction::Send(share.key.clone(), request))
}

impl Share {
    fn request(
        &mut self,
        meter: &mut Meter,
        pause: Option<Duration>,
        now: Instant,
    ) -> LeaseRequest {
        self.fallback.asked(now, now);
        self.published_pause = meter.paused_until();
        let (order, correction) = self.leases.send();
        // In an outage the store saves up a burst, though each replica may have used its own part.
        let own_debt = self.fallback.uncounted_debt(self.own_part(meter, now), now);
        LeaseRequest {
            bucket: self.bucket(meter, now),
            order,
            correction,
            least_debt: own_debt * f64::from(self.store.replicas()),
            pause,
            update: match &self.rule {
                Rule::Rate(pace) => self.shared_rate.update(pace, meter.pacer()),
                _ => None,
            },
            last_request: self.last_request,
        }
    }

    /// Applies the store's response to `request`. There is none if the round trip failed.
    fn receive(
        &mut self,
        meter: &mut Meter,
        request: &LeaseRequest,
        response: Option<&LeaseResponse>,
        now: Instant,
    ) {
        let Some(response) = response else {
            self.published_pause = None;
            self.fallback.failed(now);
            return self.leases.fail(now);
        };
        let has_new_pause = meter.paused_until() > self.published_pause;
        self.fallback.answered(now);
        let theirs = self.leases.receive(response, request.bucket, now);
        if let Some(update) = request.update {
            self.shared_rate.receive(meter.pacer(), update, response, theirs, now);
        }
        if !response.paused_for.is_zero() {
            match &self.rule {
                Rule::Cost(refill) => meter.units().pause(refill, response.paused_for, now),
                _ => meter.pacer().pause_until(after(now, response.paused_for)),
            }
            // The store has not heard of a pause that began during this round trip.
            if !has_new_pause {
                self.published_pause = meter.paused_until();
            }
        }
    }
}
