//! How the outbox takes part in a call.

use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::report::History;

/// The last step of admission, for a caller that must record a request before it may leave.
pub(crate) trait Checkpoint: Send + Sync {
    /// The call has reached a `Resilience`, which has this setting.
    fn entered(&self, max_retry_after: Duration);

    /// The attempt has to wait for something else first.
    fn held_up(&self);

    /// Completes when the request may leave. To forbid that, the caller drops the call.
    fn pass(&self) -> BoxFuture<'_, ()>;

    /// Whether the caller will make the call again, after it has ended in this way.
    fn will_repeat(&self, history: &History) -> bool;
}
