//! What a limit that all replicas share needs from their store. `replicas/` implements it.
//!
//! A *unit* is a request for a rate limit, and a unit of cost for a cost limit.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use smallvec::SmallVec;
use tokio::time::Instant;

pub(crate) use super::forecast::{Forecast, QueueLoad};
pub(crate) use super::limiter::LimiterState;
pub(crate) use super::meter::Meter;
pub(crate) use super::rate::{Pace, Pacer};
pub(crate) use super::usage::{Head, Usage};
use super::{Demand, Limit, Limiter};
use crate::report::LimitKind;

/// One limiter's part in a quota of all replicas.
///
/// Each method runs under the limiter's lock, and none waits for the store. `meter` is the
/// limiter's own, which knows the current rate.
pub(crate) trait SharedQuota: Any + Debug + Send {
    /// Gives `now` if the `head` of the queue may go, and otherwise the time to look again.
    fn check(&mut self, head: Head<'_>, meter: &Meter, now: Instant) -> Instant;

    fn has_room(&mut self, demand: Demand, meter: &Meter, now: Instant) -> bool;

    /// Takes the units for which there is room. Tells whether the call had to wait for the store's
    /// rate, so that a faster rate would have helped it.
    fn take(&mut self, demand: Demand, arrived: Instant, meter: &Meter, now: Instant) -> bool;

    /// Returns units that no request has used.
    fn give_back(&mut self, units: u64, meter: &Meter, now: Instant);

    /// Charges more units for a request that was sent, or fewer if `units` is negative.
    fn correct(&mut self, units: f64, meter: &Meter, now: Instant);

    /// Tells the other replicas that the limit is paused, unless they know it.
    fn publish_pause(&mut self, until: Option<Instant>);

    fn forecast(&self, ahead: QueueLoad, demand: Demand, meter: &Meter, now: Instant) -> Forecast;
}

/// The store that gives each limiter its [`SharedQuota`].
pub(crate) trait QuotaStore: Send + Sync {
    /// Connects `limiter` to the quota called `name`. Does nothing if the limiter already has this
    /// generation of the settings, or a later one.
    fn join(
        self: Arc<Self>,
        limiter: &Arc<Limiter>,
        limit: &Limit,
        generation: u64,
        name: &[&str],
        now: Instant,
    );

    fn is_down(&self) -> bool;
}

/// The store, and what the limits of one level of the settings are called in it.
///
/// Replicas must agree on the names although their settings may differ, as during a deploy. So a
/// quota is named by the requests that it covers, and not by its rate or by an API's name.
#[derive(Clone)]
pub(crate) struct Quotas {
    pub(crate) store: Arc<dyn QuotaStore>,
    origin: Option<Arc<str>>,
    api: Option<Arc<str>>,
    route: Option<Arc<str>>,
}

impl Quotas {
    /// Names the quotas of the requests outside every API.
    pub(crate) fn new(store: Arc<dyn QuotaStore>) -> Self {
        Self { store, origin: None, api: None, route: None }
    }

    /// Names the quota of an origin with its own rate limit. Its cost limit is still the client's.
    pub(crate) fn for_origin(self, origin: &str) -> Self {
        Self { origin: Some(origin.into()), ..self }
    }

    pub(crate) fn for_api(self, base_url: &str) -> Self {
        Self { origin: None, api: Some(base_url.trim_end_matches('/').into()), ..self }
    }

    pub(crate) fn for_route(self, requests: &str) -> Self {
        Self { route: Some(requests.into()), ..self }
    }

    /// Connects a partition's limiter to the shared quota for `limit`.
    pub(crate) fn join(
        &self,
        limiter: &Arc<Limiter>,
        limit: &Limit,
        generation: u64,
        partition: Option<&str>,
        now: Instant,
    ) {
        let is_cost = limit.kind() == LimitKind::Cost;
        let kind = if is_cost { "cost" } else { "rate" };
        let mut name = SmallVec::<[&str; 4]>::from_slice(&[kind, partition.unwrap_or_default()]);
        name.extend(self.origin.as_deref().filter(|_| !is_cost));
        name.extend(self.api.as_deref());
        name.extend(self.route.as_deref().filter(|_| limit.is_of_route));
        Arc::clone(&self.store).join(limiter, limit, generation, &name, now);
    }
}
