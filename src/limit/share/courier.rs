//! The task that makes one limiter's round trips, one at a time. It runs while there is any to make.

use std::mem;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use crate::limit::Rule;
use crate::limit::limiter::{Limiter, State};
use crate::limit::meters::Meters;
use crate::state::valkey::quota::{Answer, Ask};
use crate::state::valkey::{Key, Store};
use crate::util::time::after;

/// The least time from a round trip that failed to the next.
const REST: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct Courier {
    limiter: Weak<Limiter>,
    news: Arc<Notify>,
    is_running: bool,
}

enum Errand {
    Ask(Key, Ask),
    Wait(Instant),
}

impl Courier {
    pub(super) fn new(limiter: &Arc<Limiter>) -> Self {
        Self { limiter: Arc::downgrade(limiter), news: Arc::default(), is_running: false }
    }

    /// Tells the task that there may be something to do, and starts it if need be.
    pub(super) fn call(&mut self, store: &Arc<Store>) {
        if mem::replace(&mut self.is_running, true) {
            self.news.notify_one();
        } else if let Some(limiter) = self.limiter.upgrade() {
            store.spawn(run(limiter, Arc::clone(store), Arc::clone(&self.news)));
        }
    }
}

async fn run(limiter: Arc<Limiter>, store: Arc<Store>, news: Arc<Notify>) {
    loop {
        let Some(errand) = limiter.lock().next_errand(Instant::now()) else { return };
        match errand {
            Errand::Wait(until) => drop(timeout_at(until, news.notified()).await),
            Errand::Ask(key, ask) => {
                let answer = store.lease(&key, &ask).await.ok();
                {
                    let State { queue, meters } = &mut *limiter.lock();
                    meters.receive(&ask, answer.as_ref(), Instant::now());
                    queue.wake_head();
                }
                if answer.is_none() {
                    sleep(REST).await;
                }
            }
        }
    }
}

impl State {
    /// `None` ends the task.
    fn next_errand(&mut self, now: Instant) -> Option<Errand> {
        let paused_until = self.meters.paused_until();
        let Meters { pacer, share, .. } = &mut self.meters;
        let share = share.as_mut()?;
        match self.queue.is_clear() {
            true => share.stock.keep_for_head(0, now),
            false => share.stock.advance(now),
        }
        let pause = paused_until.filter(|&until| now < until && Some(until) > share.told_pause);
        match share.stock.next_errand(now) {
            _ if pause.is_some() => {}
            Some(time) if time <= now => {}
            next => {
                share.courier.is_running = next.is_some();
                return next.map(Errand::Wait);
            }
        }
        share.fallback.asked(now, now);
        let (order, correction) = share.stock.send();
        // The store has saved up a burst during an outage. The others may have used their parts too.
        let own_debt = share.fallback.uncounted_debt(share.own_part(pacer, now), now);
        let ask = Ask {
            bucket: share.bucket(pacer, now),
            order,
            correction,
            least_debt: own_debt * f64::from(share.store.replicas()),
            pause: pause.map(|until| until - now),
            lesson: match &share.rule {
                Rule::Rate(pace) => share.joint.lesson(pace, pacer),
                _ => None,
            },
        };
        share.told_pause = paused_until;
        Some(Errand::Ask(share.key.clone(), ask))
    }
}

impl Meters {
    fn receive(&mut self, ask: &Ask, answer: Option<&Answer>, now: Instant) {
        let has_new_pause =
            self.share.as_ref().is_some_and(|it| self.paused_until() > it.told_pause);
        let Self { pacer, units, share: Some(share), .. } = self else { return };
        let Some(answer) = answer else {
            share.told_pause = None;
            share.fallback.failed(now);
            return share.stock.fail(now);
        };
        share.fallback.answered(now);
        let theirs = share.stock.receive(answer, ask.bucket, now);
        if let Some(lesson) = ask.lesson {
            share.joint.hear(pacer, (lesson, answer), theirs, now);
        }
        if !answer.paused_for.is_zero() {
            match &share.rule {
                Rule::Cost(refill) => units.pause(refill, answer.paused_for, now),
                _ => {
                    pacer.paused_until = pacer.paused_until.max(Some(after(now, answer.paused_for)))
                }
            }
            // The store has not heard of a pause that began during this round trip.
            if !has_new_pause {
                share.told_pause = pacer.paused_until.max(units.paused_until);
            }
        }
    }
}
