//! Finding out whether reqwest followed a redirect, which it does not report.
//!
//! It matters for a write: after a redirect, a refusal is the answer to a later request, and the
//! write itself may have been applied. A changed URL is the main sign. But a later middleware may
//! add to the query, and an error keeps the first URL.
//!
//! So there is a second sign. When reqwest follows a redirect, its future wakes itself by reference
//! and returns `Pending`, which it does at no other time. [`RedirectWatch`] notices that. Other
//! code can do the same, so this sign is used only to rule a redirect out.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::{self, ThreadId};

use tokio::task::coop;
use url::{Position, Url};

use crate::util::origin;
use crate::util::sync::Lock;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Redirection {
    /// No redirect was followed.
    RuledOut,
    /// Nothing shows a redirect, but nothing rules one out.
    #[default]
    Unknown,
    Followed,
}

impl Redirection {
    /// For a request to `from`, whose response or error names the URL `to`.
    pub(crate) fn new(from: &Url, to: Option<&Url>, watch: Option<&RedirectWatch>) -> Self {
        let is_ruled_out = watch.is_some_and(|watch| !watch.0.lock().woke_itself);
        match to.filter(|to| is_redirected(from, to)) {
            None if is_ruled_out => Self::RuledOut,
            None => Self::Unknown,
            Some(to) if is_ruled_out && only_adds_to_query(from, to) => Self::RuledOut,
            // A later middleware may have changed the URL, but it may also follow redirects.
            Some(_) => Self::Followed,
        }
    }
}

/// Whether the URL of a response or an error differs from that of the request.
pub(crate) fn is_redirected(from: &Url, to: &Url) -> bool {
    let target = Position::BeforePath..Position::AfterQuery;
    // reqwest uses this host for a response built by a later middleware, such as a test's stub.
    let is_unknown = to.host_str() == Some("no.url.provided.local");
    !is_unknown && (origin::of(from) != origin::of(to) || from[target.clone()] != to[target])
}

fn only_adds_to_query(from: &Url, to: &Url) -> bool {
    origin::of(from) == origin::of(to)
        && from.path() == to.path()
        && from.query_pairs().all(|pair| to.query_pairs().any(|kept| kept == pair))
}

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
    #[inline(never)]
    pub(super) fn during(self: &Arc<Self>, cx: &Context<'_>, poll: impl FnOnce(&mut Context<'_>)) {
        {
            let mut watched = self.0.lock();
            watched.task = Some(cx.waker().clone());
            // In a task that has used up its budget, tokio delivers no response, and may itself
            // wake the task by reference.
            watched.polled_on = coop::has_budget_remaining().then(|| thread::current().id());
        }
        poll(&mut Context::from_waker(&Arc::clone(self).into()));
        self.0.lock().polled_on = None;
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
            watched.woke_itself |= watched.polled_on.is_some_and(|it| it == thread::current().id());
        }
        // By reference too, since an outer `Resilience` may be watching.
        self.task().wake_by_ref();
    }
}
