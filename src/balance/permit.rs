//! One attempt at one endpoint.

use std::sync::Arc;

use tokio::time::Instant;

use super::health::Epoch;
use super::{Endpoint, EndpointHealth, EndpointState};
use crate::report::ServerState;

/// Counts as a call in flight at its endpoint until it is dropped.
pub(crate) struct EndpointPermit<'a> {
    pub(crate) endpoint: &'a Endpoint,
    /// The attempt tests an endpoint that is being avoided. No other will do so for a while.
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
    /// `Some(false)` if it restored it. The attempt's latency is measured up to `end`.
    pub(crate) fn record(
        &mut self,
        server: ServerState,
        has_open_body: bool,
        end: Instant,
        now: Instant,
    ) -> Option<bool> {
        let time = end - self.sent_at.take().unwrap_or(end);
        let mut health = self.endpoint.state.health.lock();
        health.record(self.epoch, server, has_open_body, time, now).then(|| health.is_left_out())
    }

    /// What a response whose body is open keeps of this permit.
    pub(crate) fn open_body(&self) -> EndpointBody {
        EndpointBody { state: Arc::clone(&self.endpoint.state), epoch: self.epoch }
    }
}

/// A response that its endpoint counts when its body ends.
pub(crate) struct EndpointBody {
    state: Arc<EndpointState>,
    epoch: Epoch,
}

impl EndpointBody {
    /// Returns the same as [`EndpointPermit::record`].
    pub(crate) fn end(self, is_broken: bool, now: Instant) -> Option<bool> {
        let mut health = self.state.health.lock();
        health.record_body(self.epoch, is_broken, now).then(|| health.is_left_out())
    }
}

impl Drop for EndpointPermit<'_> {
    fn drop(&mut self) {
        if self.sent_at.is_some() {
            let now = Instant::now();
            self.record(ServerState::Unknown, false, now, now);
        }
        self.endpoint.state.health.lock().end();
    }
}
