//! Detecting that another `Resilience` comes earlier in the same middleware stack.
//!
//! In that case the inner one runs while the outer one's attempt is being polled. But the same is
//! true when a middleware between the two makes a separate call. The difference is that one call
//! has one `Extensions`, so this compares their addresses. A marker inside the `Extensions` would
//! cost every call two allocations and outlive the call.

use std::ptr;

use http::Extensions;

use super::client::KnownClients;
use super::progress::CURRENT_ATTEMPT;
use crate::idempotency::Repeat;

/// What an inner `Resilience` can learn about the attempt that is polling it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OuterAttempt {
    pub(crate) repeat: Repeat,
    /// The addresses that identify the attempt's call and its `Resilience`.
    extensions: usize,
    client: usize,
}

impl OuterAttempt {
    pub(crate) fn new(repeat: Repeat, extensions: &Extensions, client: &KnownClients) -> Self {
        let extensions = ptr::from_ref(extensions).addr();
        let client = ptr::from_ref(client).addr();
        Self { repeat, extensions, client }
    }

    /// Whether this code runs inside an attempt of the same `Resilience`, which is waiting for it.
    pub(crate) fn is_of(client: &KnownClients) -> bool {
        let running = CURRENT_ATTEMPT.try_with(|progress| progress.outer.client);
        running.is_ok_and(|address| address == ptr::from_ref(client).addr())
    }

    pub(crate) fn of(extensions: &Extensions) -> Option<Self> {
        let running = CURRENT_ATTEMPT.try_with(|progress| progress.outer).ok()?;
        (running.extensions == ptr::from_ref(extensions).addr()).then_some(running)
    }
}
