//! A server that shares its capacity among all requests in flight, and refuses none.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use rand::RngExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, interval, sleep};

use super::run::{Script, rng_of};
use crate::support::api::{Answer, reply};

const ROUND_TRIP: Duration = Duration::from_millis(20);
const TICK: Duration = Duration::from_millis(2);
/// The work of a mean request.
const WORK: u64 = 1 << 30;

pub(super) struct SharedServer(Arc<Mutex<Jobs>>);

#[derive(Default)]
struct Jobs {
    /// The work that a request would have been given, had it been here from the start.
    progress: u64,
    /// By the progress at which each is done, and its number.
    running: BTreeMap<(u64, u64), oneshot::Sender<()>>,
    started: u64,
}

impl SharedServer {
    /// `capacity` gives the requests a second, at each time since now.
    pub(super) fn start(capacity: fn(Duration) -> f64) -> Self {
        let jobs = Arc::<Mutex<Jobs>>::default();
        let (weak, start) = (Arc::downgrade(&jobs), Instant::now());
        tokio::spawn(async move {
            let mut ticks = interval(TICK);
            while let (_, Some(jobs)) = (ticks.tick().await, weak.upgrade()) {
                let work = capacity(start.elapsed()) * TICK.as_secs_f64() * WORK as f64;
                jobs.lock().unwrap().share(work as u64);
            }
        });
        Self(jobs)
    }
}

impl Jobs {
    fn share(&mut self, mut work: u64) {
        while let count @ 1.. = self.running.len() as u64
            && let Some(first) = self.running.first_entry()
        {
            let each = (first.key().0 - self.progress).min(work / count);
            (self.progress, work) = (self.progress + each, work - each * count);
            if self.progress < first.key().0 {
                return;
            }
            let _ = first.remove().send(());
        }
    }
}

/// A request that its client abandons takes no more capacity.
struct Job<'a>(&'a Mutex<Jobs>, (u64, u64));

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.0.lock().unwrap().running.remove(&self.1);
    }
}

impl Script for SharedServer {
    async fn answer(&self, call: usize, _: Duration) -> Answer {
        let (finish, done) = oneshot::channel();
        let _job = {
            let jobs = &mut *self.0.lock().unwrap();
            jobs.started += 1;
            let key =
                (jobs.progress + rng_of(call).random_range(WORK / 2..=WORK * 3 / 2), jobs.started);
            jobs.running.insert(key, finish);
            Job(&self.0, key)
        };
        done.await.expect("the server outlives its requests");
        sleep(ROUND_TRIP).await;
        Ok(reply(StatusCode::OK))
    }
}
