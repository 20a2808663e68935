//! Load that keeps coming, whatever became of earlier calls.

use std::time::Duration;

use reqwest_middleware::RequestBuilder;
use reqwest_resilience::{History, StopReason};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::history_of;

/// The calls of one run, by the time at which each ended.
pub struct Offered(pub Vec<Ended>);

pub struct Ended {
    pub at: Duration,
    pub took: Duration,
    pub history: History,
}

/// Starts `per_second` calls in each of so many `seconds`, evenly spaced, and waits for them all.
pub async fn offer(
    per_second: u32,
    seconds: u32,
    request: impl Fn(u32) -> RequestBuilder,
) -> Offered {
    let (start, mut calls) = (Instant::now(), JoinSet::new());
    for number in 0..per_second * seconds {
        sleep_until(start + Duration::from_secs(number.into()) / per_second).await;
        let (began, call) = (Instant::now(), history_of(request(number)));
        calls.spawn(async move {
            let history = call.await;
            Ended { at: start.elapsed(), took: began.elapsed(), history }
        });
    }
    Offered(calls.join_all().await)
}

impl Offered {
    /// The calls that ended in these seconds.
    pub fn during(&self, seconds: std::ops::Range<u64>) -> impl Iterator<Item = &Ended> + Clone {
        self.0.iter().filter(move |call| seconds.contains(&call.at.as_secs()))
    }

    /// The successes a second.
    pub fn goodput(&self, seconds: std::ops::Range<u64>) -> f64 {
        let succeeded = |call: &&Ended| call.history.stop_reason() == StopReason::Success;
        self.during(seconds.clone()).filter(succeeded).count() as f64 / seconds.count() as f64
    }

    /// The calls that failed, but may have acted.
    pub fn in_doubt(&self, seconds: std::ops::Range<u64>) -> usize {
        let failed =
            self.during(seconds).filter(|it| it.history.stop_reason() != StopReason::Success);
        failed.filter(|call| call.history.may_have_acted()).count()
    }
}
