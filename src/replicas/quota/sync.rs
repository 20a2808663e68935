//! The task that makes one limiter's round trips, one at a time. It runs while there is any to
//! make.

use std::mem;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::Share;
use crate::limit::shared::{LimiterState, Usage};
use crate::limit::{Limiter, Rule};
use crate::replicas::valkey::quota::{LeaseRequest, LeaseResponse};
use crate::replicas::valkey::{Store, StoreKey};
use crate::util::time::after;

/// The least time from a round trip that failed to the next.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct SyncTask {
    limiter: Weak<Limiter>,
    news: Arc<Notify>,
    is_running: bool,
}

enum NextAction {
    Send(StoreKey, LeaseRequest),
    Wait(Instant),
}

impl SyncTask {
    pub(crate) fn new(limiter: &Arc<Limiter>) -> Self {
        Self { limiter: Arc::downgrade(limiter), news: Arc::default(), is_running: false }
    }

    /// Tells the task that there may be something to do. Starts it if it is not running.
    pub(crate) fn wake(&mut self, store: &Arc<Store>) {
        if mem::replace(&mut self.is_running, true) {
            self.news.notify_one();
        } else if let Some(limiter) = self.limiter.upgrade() {
            store.spawn(run(limiter, Arc::clone(store), Arc::clone(&self.news)));
        }
    }
}

async fn run(limiter: Arc<Limiter>, store: Arc<Store>, news: Arc<Notify>) {
    loop {
        let Some(action) = next_action(&mut limiter.lock(), Instant::now()) else { return };
        match action {
            NextAction::Wait(until) => drop(timeout_at(until, news.notified()).await),
            NextAction::Send(key, request) => {
                let began = Instant::now();
                let response = store.lease(&key, &request).await.ok();
                {
                    let LimiterState { queue, usage } = &mut *limiter.lock();
                    receive(usage, &request, response.as_ref(), Instant::now());
                    if let Some(share) = Share::within(&mut usage.shared)
                        && response.is_some()
                        && share.key == key
                    {
                        share.last_request = Some(began);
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
    let paused_until = limiter.usage.meter.paused_until();
    let Usage { meter, shared } = &mut limiter.usage;
    let share = Share::within(shared)?;
    match limiter.queue.is_clear() {
        true => share.leases.keep_for_head(0, now),
        false => share.leases.advance(now),
    }
    let pause = paused_until.filter(|&until| now < until && Some(until) > share.told_pause);
    match share.leases.next_action(now) {
        _ if pause.is_some() => {}
        Some(time) if time <= now => {}
        next => {
            share.sync.is_running = next.is_some();
            return next.map(NextAction::Wait);
        }
    }
    share.fallback.asked(now, now);
    let (order, correction) = share.leases.send();
    // The store has saved up a burst during an outage. The others may have used their parts
    // too.
    let own_debt = share.fallback.uncounted_debt(share.own_part(meter, now), now);
    let request = LeaseRequest {
        bucket: share.bucket(meter, now),
        order,
        correction,
        least_debt: own_debt * f64::from(share.store.replicas()),
        pause: pause.map(|until| until - now),
        update: match &share.rule {
            Rule::Rate(pace) => share.shared_rate.update(pace, meter.pacer()),
            _ => None,
        },
        last_request: share.last_request,
    };
    share.told_pause = paused_until;
    Some(NextAction::Send(share.key.clone(), request))
}

fn receive(
    usage: &mut Usage,
    request: &LeaseRequest,
    response: Option<&LeaseResponse>,
    now: Instant,
) {
    let paused_until = usage.meter.paused_until();
    let Usage { meter, shared } = usage;
    let Some(share) = Share::within(shared) else { return };
    let has_new_pause = paused_until > share.told_pause;
    let Some(response) = response else {
        share.told_pause = None;
        share.fallback.failed(now);
        return share.leases.fail(now);
    };
    share.fallback.answered(now);
    let theirs = share.leases.receive(response, request.bucket, now);
    if let Some(update) = request.update {
        share.shared_rate.receive(meter.pacer(), update, response, theirs, now);
    }
    if !response.paused_for.is_zero() {
        match &share.rule {
            Rule::Cost(refill) => meter.units().pause(refill, response.paused_for, now),
            _ => meter.pacer().pause_until(after(now, response.paused_for)),
        }
        // The store has not heard of a pause that began during this round trip.
        if !has_new_pause {
            share.told_pause = meter.paused_until();
        }
    }
}
