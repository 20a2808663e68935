//! Telling that another `Resilience` comes earlier in the same middleware stack.
//!
//! The outer one's attempt is being polled, but so it is when a middleware between the two makes a
//! call of its own. What tells them apart is that one call has one `Extensions`. Its address is
//! compared, since a marker inside it would cost every call two allocations and outlive the call.

use std::ptr;

use http::Extensions;

use super::progress::CURRENT_ATTEMPT;
use crate::retry::Repeat;

/// The attempt of the outer `Resilience`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OuterAttempt {
    pub(crate) repeat: Repeat,
    extensions: usize,
}

impl OuterAttempt {
    pub(crate) fn new(repeat: Repeat, extensions: &Extensions) -> Self {
        Self { repeat, extensions: ptr::from_ref(extensions).addr() }
    }

    pub(crate) fn of(extensions: &Extensions) -> Option<Self> {
        let running = CURRENT_ATTEMPT.try_with(|progress| progress.outer).ok()?;
        (running.extensions == ptr::from_ref(extensions).addr()).then_some(running)
    }
}
