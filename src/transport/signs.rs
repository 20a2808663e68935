//! What an attempt learns about its client and about redirects, neither of which reqwest reports.
//!
//! One `Resilience` may serve several clients, and a user may replace any setting of
//! `client_builder`. So no rule of safety rests on what the client should be. Each attempt collects
//! signs of what it is.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::AttemptProgress;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Sign {
    /// The client is from `client_builder`.
    OurClient,
    /// Its redirect policy is still ours.
    OurPolicy,
    /// reqwest runs inside the attempt's own polls, and not in a task that a later middleware has
    /// spawned. So a redirect would show.
    InSight,
    /// We have let the request follow a redirect.
    Hop,
    /// The request's future woke itself, as reqwest's does when it follows a redirect.
    SelfWake,
    /// The outbox has taken charge of redirects, so one that is not followed stays the response.
    KeepsRedirects,
}

#[derive(Debug, Default)]
pub(crate) struct Signs {
    bits: AtomicU8,
    /// The attempt of an outer `Resilience`, which must know all that this one learns.
    outer: Option<Arc<AttemptProgress>>,
}

impl Signs {
    pub(crate) fn inside(outer: Option<Arc<AttemptProgress>>) -> Self {
        Self { bits: AtomicU8::new(0), outer }
    }

    pub(crate) fn note(&self, sign: Sign) {
        if !self.has(sign) {
            self.bits.fetch_or(1 << sign as u8, Relaxed);
            self.outer.iter().for_each(|outer| outer.signs.note(sign));
        }
    }

    pub(crate) fn has(&self, sign: Sign) -> bool {
        self.bits.load(Relaxed) & (1 << sign as u8) != 0
    }
}
