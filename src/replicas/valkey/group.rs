//! What a replica knows about one group of keys.
//!
//! A cluster keeps each group on one node. So each group is up or down, and can lose data, by
//! itself.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use super::token::SpentMarks;
use super::{StoreError, StoreKey};
use crate::util::sync::Lock;

/// A key's group is the first hex digit of its digest.
pub(crate) const GROUPS: usize = 16;

/// Each [`Lane`] has this many requests in flight, and the others queue. So the timeout on an
/// answer measures the store, and not the replica's own backlog.
const MAX_IN_FLIGHT: usize = 32;
/// A request that has queued for this long fails as if the store were down.
const LONGEST_QUEUE_WAIT: Duration = Duration::from_secs(10);

/// A mark is remembered until it is in every snapshot, which by default takes an hour at most.
const REMEMBER_MARKS_FOR: Duration = Duration::from_secs(60 * 60);
/// A group remembers the marks of this many tenants, which bounds its memory.
const MAX_REMEMBERED: usize = 1000;

pub(crate) struct Group {
    lanes: [Semaphore; 3],
    pub(crate) health: Lock<Health>,
    /// Spent refresh tokens that the user's storage may still give to another replica.
    spent: Lock<BTreeMap<StoreKey, (SpentMarks, Instant)>>,
}

#[derive(Default)]
pub(crate) struct Health {
    /// When the first of the heartbeats that have failed was sent.
    pub(crate) down_since: Option<Instant>,
    /// The era that the last heartbeat has found. `era.lua` says what that is.
    pub(crate) era: Option<u64>,
}

/// Requests queue by their kind, so that many first calls delay no lock's renewal and no lease.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    Asking,
    Holding,
    Leasing,
}

impl Group {
    pub(crate) fn new() -> Self {
        let lanes = [(); 3].map(|()| Semaphore::new(MAX_IN_FLIGHT));
        Self { lanes, health: Lock::default(), spent: Lock::default() }
    }

    pub(crate) async fn enter(&self, lane: Lane) -> Result<SemaphorePermit<'_>, StoreError> {
        let permit = self.lanes[lane as usize].acquire();
        let permit = timeout(LONGEST_QUEUE_WAIT, permit).await.ok().and_then(Result::ok);
        permit.ok_or_else(|| StoreError(format!("earlier requests took {LONGEST_QUEUE_WAIT:?}")))
    }

    pub(crate) fn remember(&self, key: &StoreKey, marks: &SpentMarks) {
        let mut spent = self.spent.lock();
        spent.retain(|_, (_, at)| at.elapsed() < REMEMBER_MARKS_FOR);
        if spent.len() < MAX_REMEMBERED || spent.contains_key(key) {
            spent.insert(key.clone(), (marks.clone(), Instant::now()));
        }
    }

    pub(crate) fn forget(&self, key: &StoreKey) {
        self.spent.lock().remove(key);
    }

    pub(crate) fn remembered(&self) -> Vec<(StoreKey, SpentMarks)> {
        let spent = self.spent.lock();
        let recent = spent.iter().filter(|(_, (_, at))| at.elapsed() < REMEMBER_MARKS_FOR);
        recent.map(|(key, (marks, _))| (key.clone(), marks.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_memory_of_marks_is_bounded_in_number_and_in_time() {
        let group = Group::new();
        let remember = |n: usize| {
            group.remember(&StoreKey::of([&*n.to_string()]), &SpentMarks::default());
            group.remembered().len()
        };
        assert_eq!((0..=MAX_REMEMBERED).map(remember).max(), Some(MAX_REMEMBERED));
        tokio::time::advance(REMEMBER_MARKS_FOR).await;
        assert!(group.remembered().is_empty());
        assert_eq!(remember(MAX_REMEMBERED), 1);
    }
}
