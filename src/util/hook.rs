//! Holding a user's function, and knowing when one is running.

use std::fmt;
use std::sync::Arc;

tokio::task_local! {
    static IS_RUNNING: ();
}

/// Runs a hook that a call waits for while it holds its permits.
pub(crate) async fn run<F: Future>(start: impl FnOnce() -> F) -> F::Output {
    IS_RUNNING.scope((), async { start().await }).await
}

/// Whether this code was called by such a hook.
#[inline]
pub(crate) fn is_running() -> bool {
    IS_RUNNING.try_with(|()| ()).is_ok()
}

/// A function of the user's, in a form that lets the struct around it derive `Clone` and `Debug`.
pub(crate) struct Hook<F: ?Sized>(pub(crate) Arc<F>);

impl<F: ?Sized> Clone for Hook<F> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<F: ?Sized> fmt::Debug for Hook<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
