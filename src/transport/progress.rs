//! Tracking whether an attempt is connecting, uploading or waiting for the response. reqwest does
//! not tell a middleware this, but the phase decides which timeout applies.
//!
//! There are two sources of information. On a client from `client_builder`, [`super::connect`]
//! reports each connect. On any client, hyper first uses a request's body when it has a connection.
//! [`super::tracked_body`] reports that, along with the upload's progress.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;
use url::Url;

use super::connect::PendingConnect;
use super::redirects::{has_changed, only_adds_to_query};
use super::timeouts::{MAX_LOCAL_WAIT, SOCKET_BUFFER, Timeouts};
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
    /// A guess that the client is from `client_builder`. Only [`Sign::OurClient`] proves it.
    pub(crate) expects_our_client: bool,
    pub(crate) outer: OuterAttempt,
    /// The attempt's place in its call, from 0.
    pub(crate) index: usize,
    pub(crate) is_write: bool,
    pub(crate) signs: Signs,
    /// How many polls have returned `Pending`.
    polls: AtomicU32,
    /// Spares a request on a pooled connection the lock in [`Self::pending_connect`].
    has_dialled: AtomicBool,
    state: Lock<RequestState>,
}

#[derive(Debug)]
struct RequestState {
    /// How many connects are under way in the connector layer.
    connects: u32,
    last_connect: Option<Weak<PendingConnect>>,
    /// When the connect timeout runs out, if hyper has given up on the connect before then.
    connect_due: Option<Instant>,
    may_connect_again: bool,
    is_tracked: bool,
    /// The body is tracked, and hyper has not accessed it yet.
    untouched: bool,
    /// hyper has at most the body's first chunk, and has not asked for more. Over HTTP/2 that lasts
    /// until the server has a free stream.
    awaits_stream: bool,
    connected: bool,
    /// The last count of polls at which the request was known to have no connection.
    unsent_after: Option<u32>,
    redirects: Redirects,
    last_progress: Instant,
    /// Bytes of the request that may still be in transit, whose progress cannot be observed.
    unseen: u64,
    /// hyper has dropped the tracked body, so no more progress will be seen.
    is_body_dropped: bool,
    /// hyper has asked for more of the body, and its source has yet to give that.
    awaits_source: bool,
    upload_failed: bool,
}

/// How far the request's body has got.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UploadState {
    /// hyper is taking a tracked body, and has yet to reach its end.
    pub(crate) is_streaming: bool,
    /// hyper is waiting for the body's source, and not for the server.
    pub(crate) awaits_source: bool,
    pub(crate) last_progress: Instant,
    /// Once hyper has the whole body, how much of it may still be on its way.
    pub(crate) in_transit: u64,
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
        let state = RequestState {
            connects: 0,
            last_connect: None,
            connect_due: None,
            may_connect_again: false,
            is_tracked: false,
            untouched: false,
            awaits_stream: false,
            connected: false,
            unsent_after: None,
            redirects: Redirects::default(),
            last_progress: now,
            unseen: 0,
            is_body_dropped: false,
            awaits_source: false,
            upload_failed: false,
        };
        Arc::new(Self {
            connect_timeout: timeouts.connect_for(index),
            expects_our_client,
            outer,
            index,
            is_write,
            signs: Signs::inside(is_nested.then(Self::current).flatten()),
            polls: AtomicU32::new(0),
            has_dialled: false.into(),
            state: Lock::new(state),
        })
    }

    /// For a write that the outbox sends through a stack without a `Resilience`.
    pub(crate) fn of_lone_write() -> Arc<Self> {
        let (is_ours, is_write, is_nested) = (false, true, false);
        let outer = OuterAttempt::default();
        Self::new(&Timeouts::NONE, is_ours, outer, 0, is_write, is_nested, Instant::now())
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

    pub(crate) fn upload(&self) -> UploadState {
        let state = self.state.lock();
        let is_streaming = state.is_tracked && !state.untouched && !state.is_body_dropped;
        UploadState {
            is_streaming,
            awaits_source: is_streaming && state.awaits_source,
            last_progress: state.last_progress,
            in_transit: if is_streaming { 0 } else { state.unseen },
        }
    }

    /// Whether the attempt ended while the request's own body stream held it up.
    pub(crate) fn awaited_source(&self) -> bool {
        self.state.lock().awaits_source
    }

    /// Whether the client sends the pings of `client_builder`.
    pub(crate) fn may_ping(&self) -> bool {
        cfg!(feature = "http2") && self.signs.has(Sign::OurClient)
    }

    /// Returns when to check again, or the timeout that has expired.
    ///
    /// Progress can only postpone a timeout, so it does not need to wake the task.
    pub(crate) fn check(&self, timeouts: &Timeouts, now: Instant) -> Result<Instant, Timeout> {
        let state = self.state.lock();
        // A connect or a wait may end at any moment, and the read timeout starts then.
        let next_check = after(now, timeouts.read.clamp(Duration::from_millis(1), MAX_LOCAL_WAIT));
        let unless_due =
            |due: Instant, timeout| if now < due { Ok(due.min(next_check)) } else { Err(timeout) };
        // The connector layer times its connects itself.
        if state.connects > 0 {
            return Ok(next_check);
        }
        if state.untouched && !self.expects_our_client {
            let due = after(state.last_progress, self.connect_timeout);
            return unless_due(due, Timeout::Connect(self.connect_timeout));
        }
        if state.awaits_source && !state.is_body_dropped {
            // The server owes nothing yet, so this is a local wait. Any deadline ends it.
            let limit = MAX_LOCAL_WAIT.max(timeouts.read_or_default());
            return match timeouts.deadline() {
                Some(_) => Ok(next_check),
                None => unless_due(after(state.last_progress, limit), Timeout::Source(limit)),
            };
        }
        let extra = if state.awaits_stream && self.expects_our_client { STREAM_WAIT } else { 0 };
        let allowance = timeouts
            .read_allowance(state.unseen)
            .saturating_add(timeouts.read.saturating_mul(extra));
        let is_connected = self.expects_our_client || state.connected;
        let timeout = if is_connected { Timeout::Head } else { Timeout::ConnectOrHead };
        unless_due(after(state.last_progress, allowance), timeout(allowance))
    }

    pub(crate) fn polled(&self) {
        self.polls.store(self.polls().saturating_add(1), Relaxed);
    }

    /// Gives the time at which the connect must end.
    pub(crate) fn connect_started(&self, now: Instant) -> Instant {
        self.signs.note(Sign::InSight);
        let mut state = self.state.lock();
        state.connects += 1;
        // hyper starts a request's own connect in the first poll. A later connect may be for a
        // redirect, after the request was sent on a pooled connection, which is not reported.
        state.connected |= !self.is_in_first_poll() && !state.untouched;
        state.connect_due.take().unwrap_or_else(|| after(now, self.connect_timeout))
    }

    pub(crate) fn follow_connect(&self, connect: Weak<PendingConnect>) {
        self.has_dialled.store(true, Relaxed);
        self.state.lock().last_connect = Some(connect);
    }

    /// The connect that the request was waiting for at the end of the last poll.
    #[inline]
    pub(crate) fn pending_connect(&self) -> Option<Arc<PendingConnect>> {
        let is_pending = || self.state.lock().unsent_after == Some(self.polls());
        (self.has_dialled.load(Relaxed) && is_pending()).then(|| self.last_connect())?
    }

    pub(crate) fn last_connect(&self) -> Option<Arc<PendingConnect>> {
        self.state.lock().last_connect.as_ref()?.upgrade()
    }

    /// hyper has given up on a connect before our timeout, which runs out at `due`.
    pub(crate) fn connect_was_cut(&self, due: Instant) {
        let mut state = self.state.lock();
        (state.connect_due, state.may_connect_again) = (Some(due), true);
    }

    /// Resets the attempt and returns true, if hyper has given up on its first connect too early.
    pub(crate) fn connect_again(&self) -> bool {
        let mut state = self.state.lock();
        let may = mem::take(&mut state.may_connect_again) && !state.connected;
        if may {
            self.polls.store(0, Relaxed);
            state.unsent_after = None;
        }
        may
    }

    /// The connect is still under way, in a poll that is about to return `Pending`.
    pub(crate) fn still_connecting(&self) {
        self.state.lock().unsent_after = self.polls().checked_add(1);
    }

    pub(crate) fn connect_ended(&self, connected: bool) {
        let mut state = self.state.lock();
        state.connects -= 1;
        // Even after a failure, a pooled connection may take the request.
        state.last_progress = Instant::now();
        if connected {
            state.progress();
        }
    }

    /// A request is about to be sent. `in_memory` is the length of its body, unless that is tracked.
    #[inline]
    pub(crate) fn sending(&self, in_memory: Option<usize>, redirects: Redirects) {
        let mut state = self.state.lock();
        let is_tracked = in_memory.is_none();
        state.is_tracked = is_tracked;
        state.untouched = is_tracked;
        state.awaits_stream = is_tracked;
        (state.is_body_dropped, state.awaits_source) = (false, false);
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

    pub(crate) fn body_pending(&self) {
        let mut state = self.state.lock();
        if !mem::replace(&mut state.awaits_source, true) {
            state.progress();
        }
    }

    /// hyper has asked whether the body is empty. The first time, that shows a connection.
    pub(crate) fn body_end_checked(&self, is_empty: bool) {
        let mut state = self.state.lock();
        if state.untouched {
            state.awaits_stream &= !is_empty;
            state.progress();
        }
    }

    /// hyper has accessed the body, and has taken `bytes` more of it.
    pub(crate) fn body_touched(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.awaits_source = false;
        state.awaits_stream |= state.unseen == 0 && bytes > 0;
        state.unseen = (state.unseen + bytes as u64).min(SOCKET_BUFFER);
        state.progress();
    }

    pub(crate) fn body_failed(&self) {
        self.state.lock().upload_failed = true;
    }

    /// If hyper never used the body and the attempt ends in this poll, the request did not leave. If
    /// the attempt goes on, a later middleware has replaced the body. An unused body then no longer
    /// proves that there is no connection.
    pub(crate) fn body_dropped(&self) {
        let mut state = self.state.lock();
        state.got_stream();
        state.is_body_dropped = true;
        if mem::take(&mut state.untouched) {
            state.unsent_after = Some(self.polls());
        }
    }
}

impl RequestState {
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
