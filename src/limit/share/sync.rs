//! The task that makes one limiter's round trips, one at a time. It runs while there is any to
//! make.

use std::mem;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use crate::limit::Rule;
use crate::limit::limiter::{Limiter, State};
use crate::limit::usage::Usage;
use crate::state::valkey::quota::{LeaseRequest, LeaseResponse};
use crate::state::valkey::{Store, StoreKey};
use crate::util::time::after;

/// The least time from a round trip that failed to the next.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct SyncTask {
    limiter: Weak<Limiter>,
    news: Arc<Notify>,
    is_running: bool,
}

enum NextAction {
    Send(StoreKey, LeaseRequest),
    Wait(Instant),
}

impl SyncTask {
    pub(super) fn new(limiter: &Arc<Limiter>) -> Self {
        Self { limiter: Arc::downgrade(limiter), news: Arc::default(), is_running: false }
    }

    /// Tells the task that there may be something to do. Starts it if it is not running.
    pub(super) fn wake(&mut self, store: &Arc<Store>) {
        if mem::replace(&mut self.is_running, true) {
            self.news.notify_one();
        } else if let Some(limiter) = self.limiter.upgrade() {
            store.spawn(run(limiter, Arc::clone(store), Arc::clone(&self.news)));
        }
    }
}

async fn run(limiter: Arc<Limiter>, store: Arc<Store>, news: Arc<Notify>) {
    loop {
        let Some(action) = limiter.lock().next_action(Instant::now()) else { return };
        match action {
            NextAction::Wait(until) => drop(timeout_at(until, news.notified()).await),
            NextAction::Send(key, request) => {
                let response = store.lease(&key, &request).await.ok();
                {
                    let State { queue, usage } = &mut *limiter.lock();
                    usage.receive(&request, response.as_ref(), Instant::now());
                    queue.wake_head();
                }
                if response.is_none() {
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }
}

impl State {
    /// `None` ends the task.
    fn next_action(&mut self, now: Instant) -> Option<NextAction> {
        let paused_until = self.usage.paused_until();
        let Usage { pacer, share, .. } = &mut self.usage;
        let share = share.as_mut()?;
        match self.queue.is_clear() {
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
        let own_debt = share.fallback.uncounted_debt(share.own_part(pacer, now), now);
        let request = LeaseRequest {
            bucket: share.bucket(pacer, now),
            order,
            correction,
            least_debt: own_debt * f64::from(share.store.replicas()),
            pause: pause.map(|until| until - now),
            update: match &share.rule {
                Rule::Rate(pace) => share.shared_rate.update(pace, pacer),
                _ => None,
            },
        };
        share.told_pause = paused_until;
        Some(NextAction::Send(share.key.clone(), request))
    }
}

impl Usage {
    fn receive(&mut self, request: &LeaseRequest, response: Option<&LeaseResponse>, now: Instant) {
        let has_new_pause =
            self.share.as_ref().is_some_and(|it| self.paused_until() > it.told_pause);
        let Self { pacer, units, share: Some(share), .. } = self else { return };
        let Some(response) = response else {
            share.told_pause = None;
            share.fallback.failed(now);
            return share.leases.fail(now);
        };
        share.fallback.answered(now);
        let theirs = share.leases.receive(response, request.bucket, now);
        if let Some(update) = request.update {
            share.shared_rate.receive(pacer, update, response, theirs, now);
        }
        if !response.paused_for.is_zero() {
            match &share.rule {
                Rule::Cost(refill) => units.pause(refill, response.paused_for, now),
                _ => {
                    pacer.paused_until =
                        pacer.paused_until.max(Some(after(now, response.paused_for)))
                }
            }
            // The store has not heard of a pause that began during this round trip.
            if !has_new_pause {
                share.told_pause = pacer.paused_until.max(units.paused_until);
            }
        }
    }
}
