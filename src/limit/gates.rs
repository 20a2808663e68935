//! Passing a route's rate limit and its API's together.
//!
//! The two turns must be taken at the same moment. If a call took one and then waited for the
//! other, calls would pile up in between, and later leave faster than the first limit allows.
//!
//! So a call first becomes the head of its route's queue, but takes no turn there. It then joins
//! the API's queue, at the place that its time of arrival gives it. When the API's turn comes, it
//! takes both. A slow route thus never holds up the API's queue, and a busy API does not starve a
//! route.

use std::time::Duration;

use http::HeaderMap;
use tokio::time::Instant;

use super::limiter::{RateGate, RatePermit, Waiter};
use super::pacer::{CATCH_UP, Signal};

/// The wait that a call is told when `max_in_flight` refused it, since no attempt's end is known.
const WAIT_WHEN_FULL: Duration = Duration::from_secs(1);

/// The rate limits that one attempt must pass.
pub(crate) struct RateGates {
    pub(crate) route: Option<RateGate>,
    /// The limit of the API, or else of the origin or the client.
    pub(crate) api: Option<RateGate>,
}

/// An attempt's permit from each of its [`RateGates`].
#[derive(Debug)]
pub(crate) struct RatePermits {
    route: Option<Box<RatePermit>>,
    api: Option<RatePermit>,
}

impl RateGates {
    /// Takes a turn at each gate, if all are due now and no call is waiting.
    #[inline]
    pub(crate) fn try_acquire(self, now: Instant) -> Option<RatePermits> {
        let route = match self.route {
            Some(gate) => Some(Box::new(gate.try_acquire(now)?)),
            None => None,
        };
        let api = match self.api {
            Some(gate) => Some(gate.try_acquire(now)?),
            None => None,
        };
        Some(RatePermits { route, api })
    }

    /// Whether a call that joins the queues now can expect its turns in time.
    pub(crate) fn can_serve(&self, waiter: &Waiter) -> bool {
        self.with_calls_ahead().all(|(gate, ahead)| gate.can_serve(waiter, ahead))
    }

    /// The wait to tell a call that was refused.
    pub(crate) fn retry_after(&self, now: Instant) -> Duration {
        let waits = self.with_calls_ahead().map(|(gate, ahead)| gate.time_to_turn(ahead, now));
        waits.max().filter(|wait| !wait.is_zero()).unwrap_or(WAIT_WHEN_FULL)
    }

    /// Waits for a turn at each gate. `None` if the call runs out of time.
    pub(crate) async fn acquire(&self, waiter: Waiter) -> Option<RatePermits> {
        let Some(route) = &self.route else {
            return Some(RatePermits { route: None, api: self.acquire_api(waiter).await? });
        };
        let mut place = route.join(waiter)?;
        loop {
            place.ready().await?;
            let ready_at = Instant::now();
            let api = self.acquire_api(waiter).await?;
            if ready_at.elapsed() > CATCH_UP {
                // The API's limit was the slower one, so the route must not learn a faster rate.
                place.since = ready_at;
            }
            // The route may have been paused meanwhile. Dropping `api` then gives its turn back.
            if let Some(route) = place.try_take() {
                return Some(RatePermits { route: Some(Box::new(route)), api });
            }
        }
    }

    /// The inner `None` means that there is no such gate.
    async fn acquire_api(&self, waiter: Waiter) -> Option<Option<RatePermit>> {
        match &self.api {
            Some(gate) => gate.join(waiter)?.acquire().await.map(Some),
            None => Some(None),
        }
    }

    /// Each gate, with the number of calls that will pass it before a new call does.
    fn with_calls_ahead(&self) -> impl Iterator<Item = (&RateGate, usize)> {
        let queued = |gate: &Option<RateGate>| gate.as_ref().map_or(0, |it| it.limiter.queued());
        let at_route = queued(&self.route);
        // The calls in the route's queue need the API's turns too. Its head may be in both queues.
        let at_api = queued(&self.api) + at_route.saturating_sub(1);
        [(&self.route, at_route), (&self.api, at_api)]
            .into_iter()
            .filter_map(|(gate, ahead)| Some((gate.as_ref()?, ahead)))
    }
}

impl RatePermits {
    #[inline]
    pub(crate) fn mark_used(&mut self) {
        self.route.as_deref_mut().into_iter().chain(&mut self.api).for_each(RatePermit::mark_used);
    }

    /// Tells each pacer about the answer.
    #[inline]
    pub(crate) fn record(&self, signal: Signal, headers: &HeaderMap, now: Instant) {
        for permit in self.route.as_deref().into_iter().chain(&self.api) {
            permit.record(signal, headers, now);
        }
    }
}
