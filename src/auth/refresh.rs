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

use super::{Auth, RefreshContext, RefreshError, RefreshReason, Token, source};
use crate::report::BoxError;
use crate::util::time::after;

const DEFAULT_LIMIT: Duration = Duration::from_secs(120);

/// If the task has not begun after this long, a call starts it again on its own runtime.
const TIME_TO_BEGIN: Duration = Duration::from_secs(1);

tokio::task_local! {
    /// The `Auth`s whose refreshes wait for this task.
    static REFRESHING: Vec<Arc<Auth>>;
}

/// Whether this task is `auth`'s refresher. Its calls would deadlock if they waited for a token.
pub(super) fn is_refreshing(auth: &Arc<Auth>) -> bool {
    REFRESHING.try_with(|all| all.iter().any(|one| Arc::ptr_eq(one, auth))).unwrap_or(false)
}

/// Whether this task is any refresher, which other calls may be waiting for.
pub(crate) fn in_refresher() -> bool {
    REFRESHING.try_with(|_| ()).is_ok()
}

/// A refresh that has been started.
pub(super) struct Refresh {
    pub(super) reason: RefreshReason,
    pub(super) started: Instant,
    /// The refresher has been called.
    pub(super) has_begun: bool,
    /// The current token was refused, so calls wait for this refresh.
    pub(super) is_replacing: bool,
    /// The token was forgotten meanwhile, so the result is not used.
    pub(super) is_discarded: bool,
    /// Its sender is dropped when the task ends, however it ends.
    pub(super) ended: watch::Receiver<()>,
    pub(super) task: AbortHandle,
}

impl Refresh {
    pub(super) fn spawn(
        auth: &Arc<Auth>,
        reason: RefreshReason,
        now: Instant,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let mut waiting = REFRESHING.try_with(Vec::clone).unwrap_or_default();
        waiting.push(Arc::clone(auth));
        let (running, ended) = watch::channel(());
        let task = tokio::spawn(REFRESHING.scope(waiting, work.map(|()| drop(running))));
        let is_replacing = reason == RefreshReason::Refused;
        Self {
            reason,
            started: now,
            has_begun: false,
            is_replacing,
            is_discarded: false,
            ended,
            task: task.abort_handle(),
        }
    }

    /// Whether its task was dropped, as happens when a runtime shuts down.
    pub(super) fn is_lost(&self) -> bool {
        self.ended.has_changed().is_err()
    }

    /// When calls stop waiting for it.
    pub(super) fn due(&self, auth: &Auth) -> Instant {
        let longest = longest(auth);
        after(self.started, if self.has_begun { longest } else { longest.min(TIME_TO_BEGIN) })
    }
}

/// Calls the refresher. Its time counts `from` then.
pub(super) async fn call_refresher(
    auth: &Auth,
    context: RefreshContext,
    from: Instant,
) -> Result<Token, BoxError> {
    let fetching = AssertUnwindSafe((auth.refresher.0)(context)).catch_unwind();
    match timeout_at(after(from, limit(auth)), fetching).await {
        Ok(Ok(fetched)) => fetched,
        Ok(Err(_)) => Err("the token refresher panicked".into()),
        Err(_) => Err(timed_out(auth)),
    }
}

/// The limit on a refresh, with all that comes before and after the refresher.
pub(super) fn longest(auth: &Auth) -> Duration {
    limit(auth).saturating_add(source::overhead(auth))
}

pub(super) fn timed_out(auth: &Auth) -> BoxError {
    let error =
        format!("the token refresher took over {:?} (`Auth::refresh_timeout`)", limit(auth));
    // Only a user who chose the limit has said that a refresh may be cut off and repeated.
    if auth.refresh_timeout.is_some() {
        RefreshError::transient(error).into()
    } else {
        error.into()
    }
}

fn limit(auth: &Auth) -> Duration {
    auth.refresh_timeout.unwrap_or(DEFAULT_LIMIT)
}
