//! The heartbeat. It counts the replicas, finds out which groups of keys are down, and puts back
//! the marks that a group may have lost.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::StoreError;
use super::group::GROUPS;
use super::script::BEAT;
use super::store::Link;
use crate::util::time::millis;

/// This is well under the default lock life, within which lost marks must be put back.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A replica is counted until it has missed this many heartbeats.
const BEATS_TO_LIVE: u32 = 3;
/// A cluster is asked for its nodes this often, so that others are known when one fails.
const DISCOVER_EVERY: Duration = Duration::from_secs(5);

/// One group's answer to a heartbeat.
struct Beat {
    /// Only the first group counts the replicas.
    replicas: Option<u32>,
    is_new_era: bool,
}

impl Link {
    pub(crate) async fn keep_beating(self: Arc<Self>) {
        let id = Uuid::new_v4().simple().to_string();
        let mut counts = VecDeque::new();
        let mut is_steady = false;
        loop {
            // On a single server, one group speaks for all while nothing changes.
            let groups = if is_steady && !self.router.is_cluster { 1 } else { GROUPS };
            let was_down = self.is_down();
            let beats = join_all((0..groups).map(|group| self.beat(group, &id))).await;
            is_steady = beats.iter().all(|beat| beat.as_ref().is_ok_and(|beat| !beat.is_new_era));
            // While a node hangs, heartbeats are late and the count would be too low.
            if let Ok(Beat { replicas: Some(count), .. }) = beats[0]
                && !self.is_down()
            {
                // After an outage, the others need a moment to be counted again.
                counts.truncate(BEATS_TO_LIVE as usize);
                counts.push_front(count);
                *self.replicas.lock() = counts.iter().copied().fold(1, u32::max);
            }
            if was_down && !self.is_down() {
                *self.warned_at.lock() = None;
                tracing::info!(target: "reqwest_resilience", "shared store answers again");
            }
            #[cfg(feature = "metrics")]
            set_gauge(!self.is_down());
            // If the one group has shown a change, all the others are asked at once.
            if is_steady || groups == GROUPS {
                sleep(HEARTBEAT).await;
            }
        }
    }

    pub(crate) async fn keep_discovering(self: Arc<Self>) {
        if !self.router.is_cluster {
            return;
        }
        loop {
            let result = self.router.discover_nodes().await.inspect_err(|error| self.warn(error));
            sleep(if result.is_ok() { DISCOVER_EVERY } else { HEARTBEAT }).await;
        }
    }

    async fn beat(&self, group: usize, id: &str) -> Result<Beat, StoreError> {
        let (sent, health) = (Instant::now(), &self.groups[group].health);
        let arguments = (id, millis(HEARTBEAT * BEATS_TO_LIVE));
        let keys: &[_] = if group == 0 { &["era", "replicas"] } else { &["era"] };
        let answer = self.run(&BEAT, group, keys, arguments).await;
        let is_new_era = {
            let mut health = health.lock();
            health.down_since = answer.is_err().then(|| health.down_since.unwrap_or(sent));
            answer.as_ref().is_ok_and(|&(_, era)| health.era != Some(era))
        };
        let (replicas, era) = answer?;
        if is_new_era {
            let spent = self.groups[group].remembered();
            let results = join_all(spent.iter().map(|(key, marks)| self.put_back(key, marks)));
            results.await.into_iter().collect::<Result<(), _>>()?;
            health.lock().era = Some(era);
        }
        Ok(Beat { replicas, is_new_era })
    }
}

/// The gauge is set only once a second, so it can be described each time.
#[cfg(feature = "metrics")]
fn set_gauge(is_up: bool) {
    const STORE_UP: &str = "resilience.store.up";
    let description = "1 while the store of `shared_state` answers, and otherwise 0.";
    metrics::describe_gauge!(STORE_UP, description);
    metrics::gauge!(STORE_UP).set(u8::from(is_up));
}
