//! Seeing what an attempt is waiting for, which a middleware is not told.
//!
//! There are two witnesses. On a prepared client, [`super::connect`] reports each connect. On any
//! client, hyper first touches a request's body when it has a connection, which
//! [`super::tracked_body`] reports along with the upload's progress.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::OuterAttempt;
use super::timeouts::{SOCKET_BUFFER, Timeouts};
use crate::report::Timeout;
use crate::util::sync::Lock;
use crate::util::time::after;

tokio::task_local! {
    /// The attempt that is being polled. reqwest passes no extensions down to its connector.
    pub(super) static CURRENT_ATTEMPT: Arc<AttemptProgress>;
}

#[derive(Debug)]
pub(crate) struct AttemptProgress {
    pub(super) connect_timeout: Duration,
    pub(super) prepared: bool,
    pub(super) outer: OuterAttempt,
    polled: AtomicBool,
    state: Lock<State>,
}

#[derive(Debug)]
struct State {
    /// Connects under way in the connector layer, which times them itself.
    connects: u32,
    /// The body is the only witness, and hyper has not touched it yet.
    untouched: bool,
    connected: bool,
    last_progress: Instant,
    /// Bytes of the request that may be on their way with nothing to show for it.
    unseen: u64,
    upload_failed: bool,
}

impl AttemptProgress {
    #[inline]
    pub(crate) fn new(
        timeouts: &Timeouts,
        prepared: bool,
        outer: OuterAttempt,
        now: Instant,
    ) -> Arc<Self> {
        let state = State {
            connects: 0,
            untouched: false,
            connected: false,
            last_progress: now,
            unseen: 0,
            upload_failed: false,
        };
        Arc::new(Self {
            connect_timeout: timeouts.connect,
            prepared,
            outer,
            polled: AtomicBool::new(false),
            state: Lock::new(state),
        })
    }

    /// Whether there are signs that the attempt had a connection, even if a later hop had none.
    pub(crate) fn has_connected(&self) -> bool {
        self.state.lock().connected
    }

    /// Whether the request's own body stream failed. Over HTTP/2 the error does not show it.
    pub(crate) fn upload_failed(&self) -> bool {
        self.state.lock().upload_failed
    }

    pub(super) fn last_progress(&self) -> Instant {
        self.state.lock().last_progress
    }

    /// The timeout that has run out, or else when to look again.
    ///
    /// Progress only ever puts a timeout off, so nobody needs waking when there is some.
    pub(super) fn check(&self, timeouts: &Timeouts, now: Instant) -> Result<Instant, Timeout> {
        let state = self.state.lock();
        let if_connected_now = || after(now, timeouts.read.max(Duration::from_millis(1)));
        if state.connects > 0 {
            return Ok(if_connected_now());
        }
        if state.untouched {
            let due = after(state.last_progress, timeouts.connect);
            return if now < due {
                Ok(due.min(if_connected_now()))
            } else {
                Err(Timeout::Connect(timeouts.connect))
            };
        }
        let allowance = timeouts.read_allowance(state.unseen);
        match after(state.last_progress, allowance) {
            due if now < due => Ok(due),
            _ if self.prepared || state.connected => Err(Timeout::Head(allowance)),
            _ => Err(Timeout::ConnectOrHead(allowance)),
        }
    }

    pub(super) fn polled(&self) {
        self.polled.store(true, Relaxed);
    }

    pub(super) fn connect_started(&self) {
        let mut state = self.state.lock();
        state.connects += 1;
        // hyper starts a request's own connect in the first poll. A later one may be a redirect's,
        // after the request went out, unseen, on a pooled connection.
        state.connected |= self.polled.load(Relaxed);
    }

    pub(super) fn connect_ended(&self, connected: bool) {
        let mut state = self.state.lock();
        state.connects -= 1;
        if connected {
            state.progress();
        }
    }

    pub(super) fn body_in_memory(&self, bytes: usize) {
        self.state.lock().unseen = bytes as u64;
    }

    pub(super) fn body_tracked(&self) {
        self.state.lock().untouched = !self.prepared;
    }

    /// hyper has looked at the body, and has taken `bytes` more of it.
    pub(super) fn body_touched(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.unseen = (state.unseen + bytes as u64).min(SOCKET_BUFFER);
        state.progress();
    }

    pub(super) fn body_failed(&self) {
        self.state.lock().upload_failed = true;
    }

    /// A later middleware may have swapped the body for another, so its silence proves nothing now.
    pub(super) fn body_dropped(&self) {
        self.state.lock().untouched = false;
    }
}

impl State {
    fn progress(&mut self) {
        (self.untouched, self.connected, self.last_progress) = (false, true, Instant::now());
    }
}
