//! One attempt at one endpoint.

use tokio::time::Instant;

use super::health::Epoch;
use super::{Endpoint, EndpointHealth, EndpointSignal};

/// Counts as a call in flight at its endpoint until it is dropped.
pub(crate) struct EndpointPermit<'a> {
    pub(crate) endpoint: &'a Endpoint,
    /// It tests an endpoint that is being avoided, and no other attempt will do so for a while.
    pub(crate) is_trial: bool,
    epoch: Epoch,
    /// Set from the moment that the request is sent until its result is recorded.
    sent_at: Option<Instant>,
}

impl<'a> EndpointPermit<'a> {
    /// `health` belongs to `endpoint`. The caller has locked it.
    pub(super) fn new(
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

    /// Takes the attempt's result. If that has left the endpoint out or taken it back, tells
    /// whether it is left out now.
    pub(crate) fn record(&mut self, signal: EndpointSignal, now: Instant) -> Option<bool> {
        let time = now - self.sent_at.take().unwrap_or(now);
        let mut health = self.endpoint.state.health.lock();
        health.record(self.epoch, signal, time, now).then(|| health.is_left_out())
    }
}

impl Drop for EndpointPermit<'_> {
    fn drop(&mut self) {
        if self.sent_at.is_some() {
            self.record(EndpointSignal::Unfinished, Instant::now());
        }
        self.endpoint.state.health.lock().end();
    }
}
