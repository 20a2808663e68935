//! Tracking whether an attempt is connecting, uploading or waiting for the response. reqwest does
//! not tell a middleware this, but the phase decides which timeout applies.
//!
//! There are two sources of information. On a prepared client, [`super::connect`] reports each
//! connect. On any client, hyper first accesses a request's body when it has a connection, and
//! [`super::tracked_body`] reports that along with the upload's progress.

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
    /// Only the body can show that there is a connection, and hyper has not accessed it yet.
    untouched: bool,
    connected: bool,
    last_progress: Instant,
    /// Bytes of the request that may still be in transit, whose progress cannot be observed.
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

    /// Whether the attempt seems to have had a connection, even if a later redirect got none.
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

    /// Returns when to check again, or the timeout that has expired.
    ///
    /// Progress can only postpone a timeout, so it does not need to wake the task.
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
        // hyper starts a request's own connect in the first poll. A later connect may be for a
        // redirect, after the request was sent on a pooled connection, which is not reported.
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

    /// hyper has accessed the body, and has taken `bytes` more of it.
    pub(super) fn body_touched(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.unseen = (state.unseen + bytes as u64).min(SOCKET_BUFFER);
        state.progress();
    }

    pub(super) fn body_failed(&self) {
        self.state.lock().upload_failed = true;
    }

    /// A later middleware may have replaced the body, so an unread body no longer means that there
    /// is no connection.
    pub(super) fn body_dropped(&self) {
        self.state.lock().untouched = false;
    }
}

impl State {
    fn progress(&mut self) {
        (self.untouched, self.connected, self.last_progress) = (false, true, Instant::now());
    }
}
