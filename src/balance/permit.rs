//! One attempt at one endpoint.

use tokio::time::Instant;

use super::health::Epoch;
use super::{Endpoint, EndpointHealth};
use crate::report::ServerState;

/// Counts as a call in flight at its endpoint until it is dropped.
pub(crate) struct EndpointPermit<'a> {
    pub(crate) endpoint: &'a Endpoint,
    /// The attempt tests an endpoint that is being avoided. No other attempt will do so for a
    /// while.
    pub(crate) is_trial: bool,
    epoch: Epoch,
    /// Set from the moment that the request is sent until its result is recorded.
    sent_at: Option<Instant>,
}

impl<'a> EndpointPermit<'a> {
    /// `health` belongs to `endpoint`. The caller has locked it.
    pub(crate) fn new(
        endpoint: &'a Endpoint,
        health: &mut EndpointHealth,
        is_trial: bool,
        now: Instant,
    ) -> Self {
        Self { endpoint, is_trial, epoch: health.begin(now), sent_at: None }
    }

    pub(crate) fn send(&mut self, now: Instant) {
        self.sent_at = Some(now);
    }

    /// Records the attempt's result. Returns `Some(true)` if that ejected the endpoint, and
    /// `Some(false)` if it restored it. Its time counts up to `end`.
    pub(crate) fn record(
        &mut self,
        server: ServerState,
        end: Instant,
        now: Instant,
    ) -> Option<bool> {
        let time = end - self.sent_at.take().unwrap_or(end);
        let mut health = self.endpoint.state.health.lock();
        health.record(self.epoch, server, time, now).then(|| health.is_left_out())
    }
}

impl Drop for EndpointPermit<'_> {
    fn drop(&mut self) {
        if self.sent_at.is_some() {
            let now = Instant::now();
            self.record(ServerState::Unknown, now, now);
        }
        self.endpoint.state.health.lock().end();
    }
}
