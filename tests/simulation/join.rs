//! Running calls side by side in an order that a replay repeats.
//!
//! tokio wakes the waiters of a `watch` channel in a random order, so spawned calls would not
//! replay. `join_all` would, but it polls futures that nobody woke, which hides a lost wake-up.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::join_all;

/// Polls, from first to last, those of `futures` that were woken.
pub(super) async fn in_order<F: Future>(futures: impl Iterator<Item = F>) -> Vec<F::Output> {
    join_all(futures.map(only_when_woken)).await
}

async fn only_when_woken<F: Future>(future: F) -> F::Output {
    let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let flag = Arc::new(WakeFlag { is_woken: AtomicBool::new(true), task });
    let (mut future, waker) = (Box::pin(future), Waker::from(Arc::clone(&flag)));
    poll_fn(|_| match flag.is_woken.swap(false, Relaxed) {
        true => future.as_mut().poll(&mut Context::from_waker(&waker)),
        false => Poll::Pending,
    })
    .await
}

struct WakeFlag {
    is_woken: AtomicBool,
    task: Waker,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Relaxed);
        self.task.wake_by_ref();
    }
}
