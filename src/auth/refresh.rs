//! One run of the user's refresher, in a task of its own.
//!
//! The task belongs to the runtime of the call that started it, and that runtime may go idle. So
//! the time limit is kept here too, where a call on any runtime can enforce it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};

use super::error::RefreshError;
use super::settings::Auth;
use super::token::{RefreshContext, RefreshReason, Token};
use crate::report::{BoxError, Explanation};
use crate::util::hook;
use crate::util::time::after;

/// If the task has not begun after this long, a call starts it again on its own runtime.
const TIME_TO_BEGIN: Duration = Duration::from_secs(1);

/// A refresh that has been started.
pub(crate) struct Refresh {
    pub(crate) reason: RefreshReason,
    pub(crate) started: Instant,
    /// The task has been polled.
    pub(crate) has_begun: bool,
    /// The current token was refused, so calls wait for this refresh.
    pub(crate) is_replacing: bool,
    /// The token was forgotten meanwhile, so the result is not used.
    pub(crate) is_discarded: bool,
    /// Its sender is dropped when the task ends, however it ends.
    pub(crate) ended: watch::Receiver<()>,
    pub(crate) task: AbortHandle,
}

impl Refresh {
    pub(crate) fn spawn(
        auth: &Arc<Auth>,
        reason: RefreshReason,
        now: Instant,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let (running, ended) = watch::channel(());
        let task = tokio::spawn(hook::mark_refresh(auth.clone(), work.map(|()| drop(running))));
        Self {
            reason,
            started: now,
            has_begun: false,
            is_replacing: reason == RefreshReason::Refused,
            is_discarded: false,
            ended,
            task: task.abort_handle(),
        }
    }

    /// Whether its task was dropped, as happens when a runtime shuts down.
    pub(crate) fn is_lost(&self) -> bool {
        self.ended.has_changed().is_err()
    }

    /// When calls stop waiting for it.
    pub(crate) fn due(&self, auth: &Auth) -> Instant {
        let longest = auth.longest_refresh();
        after(self.started, if self.has_begun { longest } else { longest.min(TIME_TO_BEGIN) })
    }
}

/// Calls the refresher. Its time limit counts from `started`.
pub(crate) async fn call_refresher(
    auth: &Auth,
    context: RefreshContext,
    started: Instant,
) -> Result<Token, BoxError> {
    let fetching = AssertUnwindSafe((auth.refresher.0)(context)).catch_unwind();
    match timeout_at(after(started, auth.refresher_limit()), fetching).await {
        Ok(Ok(fetched)) => fetched,
        Ok(Err(_)) => Err(Explanation::new("the token refresher panicked").into()),
        Err(_) => Err(timed_out(auth)),
    }
}

pub(crate) fn timed_out(auth: &Auth) -> BoxError {
    let limit = auth.refresher_limit();
    let error = Explanation::new(format!(
        "the token refresher took longer than {limit:?} (`Auth::refresh_timeout`)"
    ));
    // A refresh that is cut off may have spent its grant. So waiting calls start another only if
    // the user chose this limit.
    if auth.refresh_timeout.is_some() {
        RefreshError::transient(error).into()
    } else {
        error.into()
    }
}
