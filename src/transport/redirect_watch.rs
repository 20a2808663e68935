//! Noticing that reqwest is about to follow a redirect, which it does not report.
//!
//! At a redirect, reqwest's future wakes itself by reference and returns `Pending`. It does so at no
//! other time, and the next request starts only in the next poll. So a waker of our own can notice
//! the redirect, and dropping the future then stops it.
//!
//! A later middleware that wakes itself imitates this sign, and one that spawns a task hides it.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, ThreadId};

use tokio::task::unconstrained;

use crate::util::sync::Lock;

/// A waker that passes each wake on, and notes whether one came from inside a poll.
#[derive(Debug, Default)]
pub(crate) struct RedirectWatch(Lock<Watched>);

#[derive(Debug, Default)]
struct Watched {
    task: Option<Waker>,
    polled_on: Option<ThreadId>,
    woke_itself: bool,
}

impl RedirectWatch {
    /// Polls `future` once, and sets the flag if it woke itself during that poll.
    #[inline(never)]
    pub(crate) fn poll<F: Future + Unpin>(
        self: &Arc<Self>,
        future: &mut F,
        woke_itself: &mut bool,
        cx: &Context<'_>,
    ) -> Poll<F::Output> {
        let (task, polled_on) = (Some(cx.waker().clone()), Some(thread::current().id()));
        *self.0.lock() = Watched { task, polled_on, woke_itself: false };
        let waker = Arc::clone(self).into();
        // Without `unconstrained`, tokio would give the same sign when the task's budget runs out.
        let polled = pin!(unconstrained(future)).poll(&mut Context::from_waker(&waker));
        let mut watched = self.0.lock();
        watched.polled_on = None;
        *woke_itself = watched.woke_itself;
        polled
    }

    fn task(&self) -> Waker {
        self.0.lock().task.clone().unwrap_or_else(|| Waker::noop().clone())
    }
}

impl Wake for RedirectWatch {
    fn wake(self: Arc<Self>) {
        self.task().wake();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        {
            let mut watched = self.0.lock();
            watched.woke_itself |= watched.polled_on.is_some_and(|id| id == thread::current().id());
        }
        // By reference too, since an outer `Resilience` may be watching.
        self.task().wake_by_ref();
    }
}
