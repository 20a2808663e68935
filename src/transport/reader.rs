//! Reading a response's body with timeouts. The bytes that were read ahead are returned first.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use std::{io, mem};

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use http_body::{Body, Frame};
use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

use super::errors::as_reqwest_error;
use super::grace::Grace;
use super::{AttemptProgress, Deadline, MAX_LOCAL_WAIT, Timeouts};
use crate::report::{BoxError, CallError, Timeout};
use crate::util::time::after;

/// Timing each pause of a fast stream would cost a tenth of its rate. So once two pauses come this
/// close together, none is timed for `BURST_LENGTH`. A timeout can be late by that much.
const BURST_GAP: Duration = Duration::from_micros(50);
const BURST_LENGTH: Duration = Duration::from_millis(10);

type Item = Result<Frame<Bytes>, BoxError>;

/// What a response holds while its body is read, such as the slots of a concurrency limit.
pub(crate) trait HeldByBody: Send + Sync {
    /// Keeps the slots until `time`. They are freed then, unless this is called again.
    fn keep_until(&mut self, time: Instant);
}

pub(crate) struct BodyReader {
    /// What was read ahead.
    pub(crate) ahead: Bytes,
    /// The lengths of the chunks in `ahead`, if there are several. A program may expect one message
    /// in each chunk, so the caller gets them apart. `None` for a body with a stated length.
    chunks: Option<VecDeque<usize>>,
    /// What reading ahead stopped at: the trailers, or an error.
    pub(crate) last: Option<Box<Item>>,
    /// `None` once it has ended or failed.
    pub(crate) live: Option<reqwest::Body>,
    /// How much of its stated length `live` has yet to deliver.
    missing: u64,
    idle_timeout: Duration,
    /// How long the slots outlast the last poll.
    slot_time: Duration,
    #[cfg_attr(not(feature = "http2"), expect(dead_code))]
    may_ping: bool,
    total: Option<Deadline>,
    /// Upload progress after the response has begun also resets the idle timeout.
    pub(crate) upload: Option<Arc<AttemptProgress>>,
    /// Held for as long as `live` is.
    pub(crate) slots: Option<Box<dyn HeldByBody>>,
    silent_since: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
    /// The caller has the body. Before that no burst starts, since a late timeout would be missed
    /// when reading ahead stops.
    is_handed_over: bool,
    /// When the last silence began.
    last_pause: Option<Instant>,
    /// While chunks come in a burst, the waker that `timer` has.
    burst: Option<Waker>,
    /// The extra time that this silence has had after late timers, and when that ends.
    grace: Option<Box<(Grace, Instant)>>,
}

impl BodyReader {
    #[inline]
    pub(crate) fn new(
        body: reqwest::Body,
        length: Option<u64>,
        timeouts: &Timeouts,
        idle_timeout: Duration,
        may_ping: bool,
    ) -> Self {
        Self {
            ahead: Bytes::new(),
            chunks: length.is_none().then(VecDeque::new),
            last: None,
            live: (!body.is_end_stream()).then_some(body),
            missing: length.unwrap_or(0),
            idle_timeout,
            slot_time: if timeouts.total.is_some() {
                timeouts.read
            } else {
                timeouts.read_or_default()
            },
            may_ping,
            total: timeouts.total,
            upload: None,
            slots: None,
            silent_since: None,
            timer: None,
            is_handed_over: false,
            last_pause: None,
            burst: None,
            grace: None,
        }
    }

    /// Prepares for a caller that may not read at once.
    pub(crate) fn hand_over(&mut self) {
        self.is_handed_over = true;
        // Reading ahead stopped in a silence. It is timed anew, since a chunk may have come since.
        if self.silent_since.take().is_some() {
            self.live = self.live.take().map(super::pending_body::await_next_frame);
        }
    }

    /// Reads ahead until `bytes` bytes are buffered or the body ends.
    #[inline]
    pub(crate) fn poll_ahead(&mut self, bytes: usize, cx: &mut Context<'_>) -> Poll<()> {
        while self.ahead.len() < bytes
            && self.last.is_none()
            && let Some(item) = ready!(self.poll_live(cx))
        {
            match item.map(Frame::into_data) {
                Ok(Ok(data)) if self.ahead.is_empty() => self.ahead = data,
                Ok(Ok(data)) => {
                    if let Some(chunks) = &mut self.chunks {
                        chunks.extend(chunks.is_empty().then_some(self.ahead.len()));
                        chunks.push_back(data.len());
                    }
                    let mut joined = BytesMut::from(mem::take(&mut self.ahead));
                    joined.extend_from_slice(&data);
                    self.ahead = joined.freeze();
                }
                Ok(Err(trailers)) => self.last = Some(Box::new(Ok(trailers))),
                Err(error) => self.last = Some(Box::new(Err(error))),
            }
        }
        Poll::Ready(())
    }

    /// Keeps the slots for one more read timeout, whatever the idle timeout is.
    pub(crate) fn keep_slots(&mut self) {
        if let Some(slots) = &mut self.slots {
            let unread = after(Instant::now(), self.slot_time);
            slots.keep_until(self.total.map_or(unread, |total| total.at.min(unread)));
        }
    }

    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        self.keep_slots();
        if !self.ahead.is_empty() {
            let length = self.chunks.as_mut().and_then(VecDeque::pop_front);
            let data = self.ahead.split_to(length.unwrap_or(self.ahead.len()));
            Poll::Ready(Some(Ok(Frame::data(data))))
        } else if let Some(last) = self.last.take() {
            Poll::Ready(Some(*last))
        } else {
            self.poll_live(cx)
        }
    }

    fn poll_live(&mut self, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        let Some(body) = &mut self.live else {
            return Poll::Ready(None);
        };
        let overdue = self.total.filter(|total| Instant::now() >= total.at);
        let timeout = match overdue {
            Some(total) => total.timeout,
            // Poll the body before the timer. Otherwise a slow consumer would cause a timeout.
            None => match Pin::new(&mut *body).poll_frame(cx) {
                Poll::Ready(item) => {
                    let is_at_end = body.is_end_stream();
                    #[cfg(feature = "http2")]
                    let item = item.map(|item| item.map_err(|error| self.explain(error)));
                    (self.silent_since, self.grace) = (None, None);
                    if let Some(Ok(frame)) = &item {
                        let length = frame.data_ref().map_or(0, Bytes::len);
                        self.missing = self.missing.saturating_sub(length as u64);
                    }
                    if !matches!(item, Some(Ok(_))) || (self.missing == 0 && is_at_end) {
                        self.live = None;
                        self.slots = None;
                    }
                    if item.is_none() && self.missing > 0 {
                        return Poll::Ready(Some(Err(cut_short(self.missing))));
                    }
                    return Poll::Ready(item.map(|item| Ok(item?)));
                }
                Poll::Pending if self.is_in_burst(cx) => return Poll::Pending,
                Poll::Pending => ready!(self.poll_silence(cx)),
            },
        };
        self.live = None;
        self.slots = None;
        Poll::Ready(Some(Err(CallError::timeout(timeout).into())))
    }

    /// Whether the timer will wake this task at the end of a burst.
    fn is_in_burst(&self, cx: &Context<'_>) -> bool {
        self.burst.as_ref().is_some_and(|waker| waker.will_wake(cx.waker()))
            && self.timer.as_ref().is_some_and(|timer| !timer.is_elapsed())
    }

    #[inline(never)]
    fn poll_silence(&mut self, cx: &mut Context<'_>) -> Poll<Timeout> {
        loop {
            let now = Instant::now();
            let is_new = self.is_handed_over && self.silent_since.is_none();
            let is_close = |last| now > last && now - last < BURST_GAP;
            let starts_burst = is_new && self.last_pause.replace(now).is_some_and(is_close);
            self.burst = starts_burst.then(|| cx.waker().clone());
            let silence = self.end_of_silence(now);
            let due = self.total.filter(|total| total.at <= silence.at).unwrap_or(silence);
            if now >= due.at {
                let grace = self.grace.get_or_insert_with(|| Box::new((Grace::default(), now)));
                let (grace, end_of_grace) = grace.as_mut();
                let more = grace.extend(now - due.at, self.idle_timeout);
                match more.filter(|_| due.timeout == silence.timeout) {
                    Some(more) => *end_of_grace = after(now, more),
                    None => return Poll::Ready(due.timeout),
                }
                continue;
            }
            // An upload's source may go on at any moment, and that does not wake this task.
            let mut wake_at = due.at.min(after(now, self.idle_timeout));
            if self.slots.is_some() && after(now, self.slot_time) < wake_at {
                // A reader that waits must keep its slots, however long the silence may be.
                wake_at = after(now, self.slot_time / 2);
            }
            if starts_burst {
                (wake_at, self.silent_since) = (wake_at.min(now + BURST_LENGTH), None);
            }
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(wake_at)));
            if timer.deadline() != wake_at {
                timer.as_mut().reset(wake_at);
            }
            ready!(unconstrained(timer).poll_unpin(cx));
        }
    }

    fn end_of_silence(&mut self, now: Instant) -> Deadline {
        let since = *self.silent_since.get_or_insert(now);
        let upload = self.upload.as_ref().map(|progress| progress.upload());
        let since = upload.map_or(since, |upload| upload.last_progress.max(since));
        let mut end = match upload {
            // The server may be waiting for the rest of the request.
            Some(upload) if upload.awaits_source => {
                Deadline::new(since, self.idle_timeout.max(MAX_LOCAL_WAIT), Timeout::Source)
            }
            _ => Deadline::new(since, self.idle_timeout, Timeout::Body),
        };
        end.at = self.grace.as_deref().map_or(end.at, |&(_, until)| until.max(end.at));
        end
    }

    #[cfg(feature = "http2")]
    #[cold]
    fn explain(&self, error: reqwest::Error) -> reqwest::Error {
        match self.silent_since.filter(|_| self.may_ping) {
            Some(since) => super::pings::explain(error, since.elapsed()),
            None => error,
        }
    }
}

/// The error for a body that ends before its stated length without an error of its own.
#[cold]
fn cut_short(missing: u64) -> BoxError {
    let message = format!("the response body ended {missing} bytes before its stated length");
    as_reqwest_error(io::Error::new(io::ErrorKind::UnexpectedEof, message).into()).into()
}
