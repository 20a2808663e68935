//! Reading a response's body with timeouts. The bytes that were read ahead are returned first.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{io, mem};

use bytes::{Bytes, BytesMut};
use http_body::{Body, Frame};
use tokio::time::{Instant, Sleep, sleep_until};

use super::AttemptProgress;
use super::errors::as_reqwest_error;
use crate::report::{BoxError, CallError, Timeout};
use crate::transport::{Deadline, Timeouts};
use crate::util::time::after;

type Item = Result<Frame<Bytes>, BoxError>;

/// What a response holds while its body is read, such as the slots of a concurrency limit.
pub(crate) trait HeldByBody: Send + Sync {
    /// Holds it until `time`. It lapses then, unless this is called again.
    fn keep_until(&mut self, time: Instant);
}

pub(crate) struct BodyReader {
    /// What was read ahead.
    pub(crate) ahead: Bytes,
    /// The lengths of the chunks in `ahead`, if there are several. A program may count on one value
    /// to a chunk, so the caller gets them apart. A body with a stated length has no such chunks.
    chunks: Option<VecDeque<usize>>,
    /// What reading ahead stopped at: the trailers, or an error.
    pub(crate) last: Option<Box<Item>>,
    /// `None` once it has ended or failed.
    pub(crate) live: Option<reqwest::Body>,
    /// How much of its stated length `live` has yet to deliver.
    missing: u64,
    read_timeout: Duration,
    total: Option<Deadline>,
    /// Upload progress after the response has begun also resets the read timeout.
    pub(crate) upload: Option<Arc<AttemptProgress>>,
    /// Held for as long as `live` is.
    pub(crate) slots: Option<Box<dyn HeldByBody>>,
    silent_since: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl BodyReader {
    #[inline]
    pub(crate) fn new(body: reqwest::Body, length: Option<u64>, timeouts: &Timeouts) -> Self {
        Self {
            ahead: Bytes::new(),
            chunks: length.is_none().then(VecDeque::new),
            last: None,
            live: (!body.is_end_stream()).then_some(body),
            missing: length.unwrap_or(0),
            read_timeout: timeouts.read,
            total: timeouts.total,
            upload: None,
            slots: None,
            silent_since: None,
            timer: None,
        }
    }

    /// Prepares for a caller that may not read at once.
    pub(crate) fn hand_over(&mut self) {
        if self.silent_since.is_some() {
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

    /// Keeps the slots for one more read timeout.
    pub(crate) fn keep_slots(&mut self) {
        if let Some(slots) = &mut self.slots {
            let unread = after(Instant::now(), self.read_timeout);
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
            // Poll the body before the timer. Otherwise a slow consumer would cause a read timeout.
            None => match Pin::new(&mut *body).poll_frame(cx) {
                Poll::Ready(item) => {
                    self.silent_since = None;
                    if let Some(Ok(frame)) = &item {
                        let length = frame.data_ref().map_or(0, Bytes::len);
                        self.missing = self.missing.saturating_sub(length as u64);
                    }
                    if !matches!(item, Some(Ok(_))) || (self.missing == 0 && body.is_end_stream()) {
                        self.live = None;
                        self.slots = None;
                    }
                    if item.is_none() && self.missing > 0 {
                        return Poll::Ready(Some(Err(cut_short(self.missing))));
                    }
                    return Poll::Ready(item.map(|item| Ok(item?)));
                }
                Poll::Pending => ready!(self.poll_silence(cx)),
            },
        };
        self.live = None;
        self.slots = None;
        Poll::Ready(Some(Err(CallError::timeout(timeout).into())))
    }

    #[inline(never)]
    fn poll_silence(&mut self, cx: &mut Context<'_>) -> Poll<Timeout> {
        let since = *self.silent_since.get_or_insert_with(Instant::now);
        let since = self.upload.as_ref().map_or(since, |upload| upload.last_progress().max(since));
        let silence = Deadline {
            at: after(since, self.read_timeout),
            timeout: Timeout::Body(self.read_timeout),
        };
        let due = self.total.filter(|total| total.at <= silence.at).unwrap_or(silence);

        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(due.at)));
        if timer.deadline() != due.at {
            timer.as_mut().reset(due.at);
        }
        timer.as_mut().poll(cx).map(|()| due.timeout)
    }
}

/// The error for a body that ends before its stated length without an error of its own.
#[cold]
fn cut_short(missing: u64) -> BoxError {
    let message = format!("the response body ended {missing} bytes before its stated length");
    as_reqwest_error(io::Error::new(io::ErrorKind::UnexpectedEof, message).into()).into()
}
