//! Learning one adaptive rate in several replicas.
//!
//! Each replica learns as if it sent all requests: it counts the others' permits among its own.
//! With each round trip it tells the store how it has changed the rate, and takes the store's rate.

use tokio::time::Instant;

use crate::limit::shared::{Pace, Pacer};
use crate::replicas::valkey::quota::{LeaseResponse, RateUpdate, StoredRate};

#[derive(Debug, Default)]
pub(crate) struct SharedRate {
    last_seen: Option<StoredRate>,
    /// The last cut that the store knows of, or has been sent.
    published_cut: Option<Instant>,
}

impl SharedRate {
    /// What to tell the store, if the rate is adaptive.
    pub(crate) fn update(&mut self, pace: &Pace, pacer: &Pacer) -> Option<RateUpdate> {
        let adaptive = &pacer.learned.adaptive;
        let to = adaptive.rate();
        let is_cut = adaptive.last_cut() > self.published_cut;
        self.published_cut = adaptive.last_cut();
        let from = self.last_seen.unwrap_or(StoredRate { per_second: to, cuts: 0 });
        pace.interval.is_none().then_some(RateUpdate { from, to, is_cut })
    }

    /// Takes the store's response to `update`. `their_permits` is the number of permits that other
    /// replicas have leased since the last response.
    pub(crate) fn receive(
        &mut self,
        pacer: &mut Pacer,
        update: RateUpdate,
        response: &LeaseResponse,
        their_permits: u64,
        now: Instant,
    ) {
        let Some(stored) = response.stored_rate else { return };
        self.last_seen = Some(stored);
        pacer.permits_taken = pacer.permits_taken.saturating_add(their_permits);
        let adaptive = &mut pacer.learned.adaptive;
        if adaptive.last_cut() > self.published_cut {
            // This replica has made a cut during the round trip, and will report it next.
            adaptive.set_rate(adaptive.rate().min(stored.per_second));
            return;
        }
        adaptive.set_rate(stored.per_second + (adaptive.rate() - update.to).max(0.0));
        if stored.cuts > update.from.cuts && !update.is_cut {
            adaptive.follow_cut(response.paused_for, now);
            self.published_cut = Some(now);
        }
    }
}
