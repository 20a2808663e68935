//! Measuring for how long a future is not polled after it has been woken.
//!
//! An answer may lie ready for seconds while the loop that owns its call does something else. That
//! time says nothing about the server.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use tokio::time::Instant;

use super::sync::Lock;

/// A delay up to this long is ordinary scheduling. Every call meets it, so it is not counted.
const USUAL_DELAY: Duration = Duration::from_millis(20);

/// A waker that passes each wake on, and notes its time.
#[derive(Debug, Default)]
pub(crate) struct PollWatch(Lock<Polls>);

#[derive(Debug, Default)]
struct Polls {
    task: Option<Waker>,
    /// The first wake since the last poll.
    woken_at: Option<Instant>,
    /// The sum of the delays that have ended.
    unpolled: Duration,
}

impl Polls {
    fn delay(&self, now: Instant) -> Option<Duration> {
        Some(now - self.woken_at?).filter(|&delay| delay > USUAL_DELAY)
    }
}

/// Runs `future` under the `watch`, if there is one.
#[inline]
pub(crate) fn watched<F: Future>(
    watch: Option<Arc<PollWatch>>,
    mut future: Pin<&mut F>,
) -> impl Future<Output = F::Output> {
    poll_fn(move |cx| {
        let waker = watch.as_ref().map(|watch| watch.note_poll(cx.waker()));
        future.as_mut().poll(&mut Context::from_waker(waker.as_ref().unwrap_or(cx.waker())))
    })
}

impl PollWatch {
    /// Whether the future has been woken, and has not been polled in the usual time.
    pub(crate) fn is_unpolled(&self, now: Instant) -> bool {
        self.0.lock().delay(now).is_some()
    }

    /// The sum of all delays that were longer than usual, with the current one.
    pub(crate) fn unpolled(&self, now: Instant) -> Duration {
        let polls = self.0.lock();
        polls.unpolled + polls.delay(now).unwrap_or_default()
    }

    /// Ends the current delay, and gives the waker for this poll.
    #[inline(never)]
    fn note_poll(self: &Arc<Self>, task: &Waker) -> Waker {
        let polls = &mut *self.0.lock();
        if polls.woken_at.is_some() {
            polls.unpolled += polls.delay(Instant::now()).unwrap_or_default();
            polls.woken_at = None;
        }
        polls.task = Some(task.clone());
        Arc::clone(self).into()
    }

    fn note_wake(&self) -> Waker {
        let polls = &mut *self.0.lock();
        polls.woken_at.get_or_insert_with(Instant::now);
        polls.task.clone().unwrap_or_else(|| Waker::noop().clone())
    }
}

/// `wake_by_ref` must not become `wake`, since an outer `Resilience` recognises a redirect by it.
impl Wake for PollWatch {
    fn wake(self: Arc<Self>) {
        self.note_wake().wake();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.note_wake().wake_by_ref();
    }
}
