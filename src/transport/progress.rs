//! Tracking whether an attempt is connecting, uploading or waiting for the response. reqwest does
//! not tell a middleware this, but the phase decides which timeout applies.
//!
//! There are two sources of information. On a client from `client_builder`, [`super::connect`]
//! reports each connect. On any client, hyper first accesses a request's body when it has a connection, and
//! [`super::tracked_body`] reports that along with the upload's progress.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;
use url::Url;

use super::redirects::{has_changed, only_adds_to_query};
use super::timeouts::{SOCKET_BUFFER, Timeouts};
use super::{OuterAttempt, Redirects, Sign, Signs};
use crate::report::Timeout;
use crate::util::sync::Lock;
use crate::util::time::after;

/// The extra read timeouts that a request gets while it seems to wait for an HTTP/2 stream. There
/// is a limit, because a server that has stopped reading looks the same.
const STREAM_WAIT: u32 = 3;

tokio::task_local! {
    /// The attempt that is being polled. reqwest passes no extensions down to its connector.
    pub(crate) static CURRENT_ATTEMPT: Arc<AttemptProgress>;
}

#[derive(Debug)]
pub(crate) struct AttemptProgress {
    pub(crate) connect_timeout: Duration,
    pub(crate) expects_our_client: bool,
    pub(crate) outer: OuterAttempt,
    /// The attempt's place in its call, from 0.
    pub(crate) index: usize,
    pub(crate) is_write: bool,
    pub(crate) signs: Signs,
    /// How many polls have returned `Pending`.
    polls: AtomicU32,
    state: Lock<Phase>,
}

#[derive(Debug)]
struct Phase {
    /// Connects under way in the connector layer, which times them itself.
    connects: u32,
    is_tracked: bool,
    /// The body is tracked, and hyper has not accessed it yet.
    untouched: bool,
    /// hyper has at most the body's first chunk, and has not asked for more. Over HTTP/2 that lasts
    /// until the server has a free stream.
    awaits_stream: bool,
    connected: bool,
    /// After this many polls the request had not been handed to a connection.
    unsent_after: Option<u32>,
    redirects: Redirects,
    last_progress: Instant,
    /// Bytes of the request that may still be in transit, whose progress cannot be observed.
    unseen: u64,
    upload_failed: bool,
}

/// What was seen of a failed attempt on its way.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Observed<'a> {
    /// There was a sign of a redirect.
    pub(crate) is_redirected: bool,
    /// A redirect would have left a sign.
    pub(crate) sees_redirects: bool,
    /// There was a connection at some time, even if the error is that there is none.
    pub(crate) has_connected: bool,
    /// The request was still waiting for its first connection when the attempt ended.
    pub(crate) never_left: bool,
    /// The start of the response's body. `None` if reading it failed.
    pub(crate) body: Option<&'a [u8]>,
}

impl AttemptProgress {
    #[inline]
    pub(crate) fn new(
        timeouts: &Timeouts,
        expects_our_client: bool,
        outer: OuterAttempt,
        index: usize,
        is_write: bool,
        is_nested: bool,
        now: Instant,
    ) -> Arc<Self> {
        let state = Phase {
            connects: 0,
            is_tracked: false,
            untouched: false,
            awaits_stream: false,
            connected: false,
            unsent_after: None,
            redirects: Redirects::default(),
            last_progress: now,
            unseen: 0,
            upload_failed: false,
        };
        Arc::new(Self {
            connect_timeout: timeouts.connect,
            expects_our_client,
            outer,
            index,
            is_write,
            signs: Signs::inside(is_nested.then(Self::current).flatten()),
            polls: AtomicU32::new(0),
            state: Lock::new(state),
        })
    }

    /// The attempt that is being polled.
    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT_ATTEMPT.try_with(Arc::clone).ok()
    }

    pub(crate) fn polls(&self) -> u32 {
        self.polls.load(Relaxed)
    }

    /// Whether no poll of the request has returned `Pending`.
    pub(crate) fn is_in_first_poll(&self) -> bool {
        self.polls() == 0
    }

    /// Whether the attempt seems to have had a connection, even if a later redirect got none.
    pub(crate) fn has_connected(&self) -> bool {
        self.state.lock().connected
    }

    /// Whether the request was still waiting for a connection when the attempt stopped.
    ///
    /// The proof must come from the last poll, because a pooled connection can take the request in
    /// any poll while the connect goes on.
    pub(crate) fn never_left(&self) -> bool {
        let state = self.state.lock();
        !state.connected && state.unsent_after == Some(self.polls())
    }

    /// What was seen of a request to `from`, whose response or error names the URL `to`.
    pub(crate) fn observed<'a>(&self, from: &Url, to: Option<&Url>) -> Observed<'a> {
        // A hidden redirect of a read has done no harm.
        let sees_redirects = self.signs.has(Sign::InSight) || !self.is_write;
        // A later middleware may add to the query, but so may a redirect.
        let is_elsewhere =
            |to| has_changed(from, to) && !(sees_redirects && only_adds_to_query(from, to));
        Observed {
            is_redirected: self.signs.has(Sign::Hop)
                || self.signs.has(Sign::SelfWake)
                || to.is_some_and(is_elsewhere),
            sees_redirects,
            has_connected: self.has_connected(),
            never_left: self.never_left(),
            body: None,
        }
    }

    /// Whether the body was wrapped, so that reqwest could not clone it for a resend.
    pub(crate) fn is_tracked(&self) -> bool {
        self.state.lock().is_tracked
    }

    pub(crate) fn redirects(&self) -> Redirects {
        self.state.lock().redirects
    }

    /// Whether the request's own body stream failed. Over HTTP/2 the error does not show it.
    pub(crate) fn upload_failed(&self) -> bool {
        self.state.lock().upload_failed
    }

    pub(crate) fn last_progress(&self) -> Instant {
        self.state.lock().last_progress
    }

    /// Returns when to check again, or the timeout that has expired.
    ///
    /// Progress can only postpone a timeout, so it does not need to wake the task.
    pub(crate) fn check(&self, timeouts: &Timeouts, now: Instant) -> Result<Instant, Timeout> {
        let state = self.state.lock();
        let if_connected_now = || after(now, timeouts.read.max(Duration::from_millis(1)));
        if state.connects > 0 {
            return Ok(if_connected_now());
        }
        if state.untouched && !self.expects_our_client {
            let due = after(state.last_progress, timeouts.connect);
            return if now < due {
                Ok(due.min(if_connected_now()))
            } else {
                Err(Timeout::Connect(timeouts.connect))
            };
        }
        let extra = if state.awaits_stream && self.expects_our_client { STREAM_WAIT } else { 0 };
        let allowance = timeouts
            .read_allowance(state.unseen)
            .saturating_add(timeouts.read.saturating_mul(extra));
        match after(state.last_progress, allowance) {
            // The wait for a stream can end at any moment, and its extra time with it.
            due if now < due => Ok(due.min(if_connected_now())),
            _ if self.expects_our_client || state.connected => Err(Timeout::Head(allowance)),
            _ => Err(Timeout::ConnectOrHead(allowance)),
        }
    }

    pub(crate) fn polled(&self) {
        self.polls.store(self.polls().saturating_add(1), Relaxed);
    }

    pub(crate) fn connect_started(&self) {
        self.signs.note(Sign::InSight);
        let mut state = self.state.lock();
        state.connects += 1;
        // hyper starts a request's own connect in the first poll. A later connect may be for a
        // redirect, after the request was sent on a pooled connection, which is not reported.
        state.connected |= !self.is_in_first_poll() && !state.untouched;
    }

    /// The connect is still under way, in a poll that is about to return `Pending`.
    pub(crate) fn still_connecting(&self) {
        self.state.lock().unsent_after = self.polls().checked_add(1);
    }

    pub(crate) fn connect_ended(&self, connected: bool) {
        let mut state = self.state.lock();
        state.connects -= 1;
        if connected {
            state.progress();
        }
    }

    /// `in_memory` is the length of the body, or `None` if the body is tracked.
    #[inline]
    pub(crate) fn sending(&self, in_memory: Option<usize>, redirects: Redirects) {
        let mut state = self.state.lock();
        let is_tracked = in_memory.is_none();
        state.is_tracked = is_tracked;
        state.untouched = is_tracked;
        state.awaits_stream = is_tracked;
        state.unseen = in_memory.unwrap_or(0) as u64;
        state.redirects = redirects;
        if !self.is_in_first_poll() {
            state.unsent_after = None;
            state.last_progress = Instant::now();
        }
    }

    pub(crate) fn body_polled(&self) {
        self.state.lock().got_stream();
    }

    /// hyper has asked whether the body is empty. The first time, that shows a connection.
    pub(crate) fn body_asked(&self, is_empty: bool) {
        let mut state = self.state.lock();
        if state.untouched {
            state.awaits_stream &= !is_empty;
            state.progress();
        }
    }

    /// hyper has accessed the body, and has taken `bytes` more of it.
    pub(crate) fn body_touched(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.awaits_stream |= state.unseen == 0 && bytes > 0;
        state.unseen = (state.unseen + bytes as u64).min(SOCKET_BUFFER);
        state.progress();
    }

    pub(crate) fn body_failed(&self) {
        self.state.lock().upload_failed = true;
    }

    /// If the attempt stops here, the request did not leave. If it goes on, a later middleware has
    /// replaced the body, so an unread body no longer means that there is no connection.
    pub(crate) fn body_dropped(&self) {
        let mut state = self.state.lock();
        state.got_stream();
        if mem::take(&mut state.untouched) {
            state.unsent_after = Some(self.polls());
        }
    }
}

impl Phase {
    fn progress(&mut self) {
        self.untouched = false;
        self.connected = true;
        self.last_progress = Instant::now();
    }

    fn got_stream(&mut self) {
        if mem::take(&mut self.awaits_stream) && self.connected {
            self.last_progress = Instant::now();
        }
    }
}
