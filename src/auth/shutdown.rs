//! Ending a process without losing a refresh token.
//!
//! A refresh runs in a task, often while no call waits for it. If the process ends between the
//! issuer's reply and the storage's write, the next one sends a refresh token that is spent.

use tokio::sync::watch;

use super::error::RefreshError;

/// Tracks the work of one `Auth` that must not be cut off. The channel's value says whether the
/// shutdown has begun.
#[derive(Clone, Default)]
pub(crate) struct Shutdown(watch::Sender<bool>);

/// A shutdown waits until this is dropped.
pub(crate) struct ShutdownGuard {
    _receiver: watch::Receiver<bool>,
}

impl Shutdown {
    pub(crate) fn guard(&self) -> ShutdownGuard {
        ShutdownGuard { _receiver: self.0.subscribe() }
    }

    /// Fails if the shutdown has begun.
    pub(crate) fn check(&self) -> Result<(), RefreshError> {
        if *self.0.borrow() {
            return Err(RefreshError::blocked(
                "no token is refreshed after `Resilience::shutdown`",
            ));
        }
        Ok(())
    }

    /// Begins at once. The future completes when no work is left.
    pub(crate) fn begin(&self) -> impl Future<Output = ()> {
        self.0.send_replace(true);
        self.0.closed()
    }
}
