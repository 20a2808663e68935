//! Which quota in the store a limiter stands for.
//!
//! Replicas must agree on that although their settings may differ, as during a deploy. So a quota
//! is named by the requests that it covers, and not by its rate or by an API's name.

use std::sync::Arc;

use tokio::time::Instant;

use super::Share;
use super::fallback::Fallback;
use super::leased::LeasedUnits;
use super::sync::SyncTask;
use crate::limit::rate::SharedRate;
use crate::limit::usage::Usage;
use crate::limit::{Limit, LimitKind, Limiter};
use crate::state::valkey::{Store, StoreKey};

/// The quotas of one table of limiters.
#[derive(Clone, Debug)]
pub(crate) struct Quotas {
    store: Arc<Store>,
    /// What the table is for, from the widest level to its own.
    path: Vec<Box<str>>,
}

impl Quotas {
    /// For the requests outside every API.
    pub(crate) fn new(store: &Arc<Store>) -> Self {
        Self { store: Arc::clone(store), path: Vec::new() }
    }

    pub(crate) fn is_store_down(&self) -> bool {
        self.store.down_since().is_some()
    }

    /// For the requests to an origin, an API or a route, which `place` describes.
    pub(crate) fn within(&self, place: &str) -> Self {
        let path = self.path.iter().cloned().chain([place.into()]).collect();
        Self { store: Arc::clone(&self.store), path }
    }

    /// Lets the `limiter` of a `partition` share `limit`, which is from this `generation` of the
    /// settings.
    pub(crate) fn join(
        &self,
        limiter: &Arc<Limiter>,
        limit: &Limit,
        generation: u64,
        partition: Option<&str>,
        now: Instant,
    ) {
        let Usage { pacer, share, .. } = &mut limiter.lock().usage;
        if share.as_ref().is_some_and(|share| share.generation >= generation) {
            return;
        }
        let kind = if limit.kind() == LimitKind::Cost { "cost" } else { "rate" };
        let path = self.path.iter().map(|place| &**place);
        let key = StoreKey::of([kind, partition.unwrap_or_default()].into_iter().chain(path));
        match share {
            Some(share) => {
                let before = share.bucket(pacer, now);
                share.key = key;
                share.generation = generation;
                share.rule = limit.rule;
                if share.bucket(pacer, now) != before {
                    share.leases.cancel_booking(now);
                    share.sync.wake(&share.store);
                }
            }
            None => {
                *share = Some(Box::new(Share {
                    store: Arc::clone(&self.store),
                    key,
                    generation,
                    rule: limit.rule,
                    leases: LeasedUnits::new(now),
                    fallback: Fallback::new(now),
                    shared_rate: SharedRate::default(),
                    told_pause: None,
                    sync: SyncTask::new(limiter),
                }));
            }
        }
    }
}
