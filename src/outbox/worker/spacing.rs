//! Spacing out the writes that a bare 503 puts in doubt.
//!
//! Some limiters throttle with a 503 that shows no refusal. Each write without a key that meets one
//! fails as `outcome_unknown`, so at full speed most of a backlog would. After the first, a worker
//! therefore sends such writes to that destination one at a time. The gap between them doubles with
//! each such 503, and shrinks so slowly that about one write in 140 meets another.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::error::Elapsed;
use tokio::time::{Instant, sleep_until, timeout};

use crate::outbox::model::Destination;
use crate::util::sync::Lock;

const FIRST_GAP: Duration = Duration::from_millis(50);
/// A gap that shrinks below this ends the spacing.
const MIN_GAP: Duration = Duration::from_millis(1);
const MAX_GAP: Duration = Duration::from_secs(60);
/// Each write that meets no 503 multiplies the gap by this.
const SHRINK: f64 = 0.995;
/// The gap also halves in this time, so that a quiet destination does not keep a long one.
const HALF_LIFE: Duration = Duration::from_secs(5 * 60);
/// More 503s in a row show an outage and not a limit. The destination's rest deals with that.
const MAX_DOUBLINGS: u32 = 3;
/// A delivery that would wait longer goes back to the backlog, so that it delays no shutdown.
const MAX_WAIT: Duration = Duration::from_secs(2);
const MAX_DESTINATIONS: usize = 1024;

#[derive(Default)]
pub(crate) struct Spacings(Lock<HashMap<Destination, Arc<Mutex<Spacing>>>>);

pub(crate) struct Spacing {
    gap: Duration,
    /// The gap counts from here.
    since: Instant,
    doublings: u32,
}

/// The right to send the next write to a destination whose writes are spaced.
pub(crate) type Permit = OwnedMutexGuard<Spacing>;

impl Spacing {
    fn record(&mut self, met_503: bool, left_at: Instant) {
        if !met_503 {
            let half_lives = (left_at - self.since).div_duration_f64(HALF_LIFE);
            self.gap = self.gap.mul_f64(SHRINK * 0.5_f64.powf(half_lives));
            self.doublings = 0;
        } else if self.doublings < MAX_DOUBLINGS {
            self.gap = (self.gap * 2).min(MAX_GAP);
            self.doublings += 1;
        }
        self.since = left_at;
    }
}

impl Spacings {
    /// Waits until a write may go to `destination`. Returns no permit if its writes are not spaced.
    pub(crate) async fn wait(&self, destination: &Destination) -> Result<Option<Permit>, Elapsed> {
        let Some(spacing) = self.0.lock().get(destination).cloned() else { return Ok(None) };
        let permit = async {
            let permit = spacing.lock_owned().await;
            sleep_until(permit.since + permit.gap).await;
            Some(permit)
        };
        timeout(MAX_WAIT, permit).await
    }

    /// Records the result of a write, which has a permit only if its destination was already
    /// spaced. Returns whether spacing begins now.
    pub(crate) fn record(
        &self,
        destination: &Destination,
        permit: Option<Permit>,
        met_503: bool,
        left_at: Instant,
    ) -> bool {
        if let Some(mut spacing) = permit {
            spacing.record(met_503, left_at);
            if spacing.gap < MIN_GAP {
                self.0.lock().remove(destination);
            }
            return false;
        }
        // A 503 to a write that left before the spacing began shows nothing new.
        let mut all = self.0.lock();
        if !met_503 || all.contains_key(destination) {
            return false;
        }
        if all.len() >= MAX_DESTINATIONS {
            let unused =
                all.iter().filter_map(|(key, spacing)| Some((spacing.try_lock().ok()?.since, key)));
            if let Some(oldest) = unused.min().map(|(_, key)| key.clone()) {
                all.remove(&oldest);
            }
        }
        let spacing = Spacing { gap: FIRST_GAP, since: Instant::now(), doublings: 0 };
        all.insert(destination.clone(), Arc::new(Mutex::new(spacing)));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn destination(number: usize) -> Destination {
        Destination::new(b"https://example.com", &number.to_string())
    }

    /// Sends one write, and returns how long it waited, or `None` if it was not spaced.
    async fn send(spacings: &Spacings, met_503: bool) -> Option<u128> {
        let began = Instant::now();
        let permit = spacings.wait(&destination(0)).await.unwrap();
        let waited = permit.as_ref().map(|_| began.elapsed().as_millis());
        spacings.record(&destination(0), permit, met_503, Instant::now());
        waited
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_doubles_the_gap_only_three_times() {
        let (spacings, mut waits) = (Spacings::default(), Vec::new());
        for _ in 0..6 {
            waits.push(send(&spacings, true).await);
        }
        assert_eq!(waits, [None, Some(50), Some(100), Some(200), Some(400), Some(400)]);
    }

    #[tokio::test(start_paused = true)]
    async fn spacing_ends_after_many_writes_or_a_long_time_without_a_503() {
        let (spacings, mut spaced) = (Spacings::default(), 0);
        send(&spacings, true).await;
        while send(&spacings, false).await.is_some() {
            spaced += 1;
        }
        assert!((750..800).contains(&spaced), "{spaced}");

        send(&spacings, true).await;
        tokio::time::advance(6 * HALF_LIFE).await;
        assert_eq!([send(&spacings, false).await, send(&spacings, false).await], [Some(0), None]);
    }

    #[tokio::test(start_paused = true)]
    async fn one_write_goes_at_a_time() {
        let spacings = Spacings::default();
        send(&spacings, true).await;
        let _in_flight = spacings.wait(&destination(0)).await.unwrap();
        assert!(spacings.wait(&destination(0)).await.is_err());
        assert!(spacings.wait(&destination(1)).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_table_forgets_the_destination_that_was_used_longest_ago() {
        let spacings = Spacings::default();
        for number in 0..=MAX_DESTINATIONS {
            spacings.record(&destination(number), None, true, Instant::now());
            tokio::time::advance(MIN_GAP).await;
        }
        assert_eq!(spacings.0.lock().len(), MAX_DESTINATIONS);
        assert_eq!(send(&spacings, false).await, None);
    }
}
