//! The task that takes absent calls out of a queue. It runs while any call waits there.
//!
//! No waiting call can do this job, since any of them may stop being polled. And a runtime may go
//! idle or shut down, so each runtime on which a call waits has a watchdog of its own.

use std::sync::{Arc, Weak};

use tokio::runtime::{Handle, Id};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::Limiter;
use super::queue::Waiter;
use crate::util::time::{FOREVER, after};

/// The watchdogs of one queue.
#[derive(Debug, Default)]
pub(crate) struct Watchdogs(Vec<Watchdog>);

#[derive(Debug)]
struct Watchdog {
    runtime: Id,
    /// Only the task holds this strongly, so it is gone once the runtime has shut down.
    wake: Weak<Notify>,
    /// When the task will next look at the queue. `None` if it has been woken.
    looks_at: Option<Instant>,
}

impl Watchdogs {
    /// Starts a watchdog for `limiter` on the current runtime, unless it has one there.
    pub(crate) fn start(&mut self, limiter: &Arc<Limiter>) {
        let runtime = Handle::current();
        self.0.retain(|watchdog| watchdog.wake.strong_count() > 0);
        if self.0.iter().all(|watchdog| watchdog.runtime != runtime.id()) {
            let wake = Arc::default();
            let id = runtime.id();
            self.0.push(Watchdog { runtime: id, wake: Arc::downgrade(&wake), looks_at: None });
            runtime.spawn(watch(Arc::clone(limiter), id, wake));
        }
    }

    /// Wakes each watchdog that would sleep past `time`.
    pub(crate) fn look_by(&mut self, time: Instant) {
        for Watchdog { wake, looks_at, .. } in &mut self.0 {
            if looks_at.take_if(|at| *at > time).is_some()
                && let Some(wake) = wake.upgrade()
            {
                wake.notify_one();
            }
        }
    }
}

async fn watch(limiter: Arc<Limiter>, runtime: Id, wake: Arc<Notify>) {
    loop {
        let now = Instant::now();
        let absent = limiter.lock().queue.remove_absent(now);
        for other in limiters_of(&absent) {
            if !Arc::ptr_eq(&other, &limiter) {
                other.lock().queue.set_aside(&absent, now);
            }
        }
        let next = {
            let queue = &mut limiter.lock().queue;
            if queue.is_empty() {
                return queue.watchdogs.0.retain(|watchdog| watchdog.runtime != runtime);
            }
            let next = queue.next_absence().unwrap_or(after(now, FOREVER));
            let own = queue.watchdogs.0.iter_mut().find(|watchdog| watchdog.runtime == runtime);
            let Some(own) = own else { return };
            *own.looks_at.insert(next)
        };
        let _ = timeout_at(next, wake.notified()).await;
    }
}

/// Each limiter that any of the `waiters` waits for, once.
fn limiters_of(waiters: &[Arc<Waiter>]) -> impl Iterator<Item = Arc<Limiter>> {
    let mut all = Vec::from_iter(waiters.iter().flat_map(|waiter| waiter.limiters.lock().clone()));
    all.sort_by_key(Weak::as_ptr);
    all.dedup_by_key(|limiter| limiter.as_ptr());
    all.into_iter().filter_map(|limiter| limiter.upgrade())
}
