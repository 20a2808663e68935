//! The single timer that an attempt's timeouts and its call's deadline share.
//!
//! It is set to the soonest moment at which anything can expire. When it fires, the attempt's
//! progress decides whether something has, and otherwise when to look again.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use reqwest_middleware::Error;
use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep};
use url::Url;

use super::errors::timeout_error;
use super::grace::Grace;
use super::progress::UploadState;
use super::{AttemptProgress, Deadline, DefaultDeadline, Timeouts};
use crate::report::Timeout;
use crate::util::time::after;

pub(crate) struct AttemptTimer<'a> {
    pub(super) timeouts: &'a Timeouts,
    pub(super) progress: &'a Arc<AttemptProgress>,
    alarm: Pin<&'a mut Sleep>,
    /// The request's URL, to put in a timeout error.
    url: &'a Url,
    grace: Grace,
    has_fired: bool,
    /// The timer has fired in the middle of a streamed upload.
    is_long_upload: bool,
}

impl<'a> AttemptTimer<'a> {
    /// `alarm` must be set to [`Timeouts::first_alarm`].
    #[inline(always)]
    pub(crate) fn new(
        timeouts: &'a Timeouts,
        progress: &'a Arc<AttemptProgress>,
        alarm: Pin<&'a mut Sleep>,
        url: &'a Url,
    ) -> Self {
        let grace = Grace::default();
        Self { timeouts, progress, alarm, url, grace, has_fired: false, is_long_upload: false }
    }

    pub(super) fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        loop {
            // Without `unconstrained`, a request that uses up tokio's cooperative budget in every
            // poll would never time out.
            ready!(unconstrained(self.alarm.as_mut()).poll_unpin(cx));
            if let Err(error) = self.set_next_alarm() {
                return Poll::Ready(error);
            }
        }
    }

    #[cold]
    fn set_next_alarm(&mut self) -> Result<(), Error> {
        let (timeouts, now) = (self.timeouts, Instant::now());
        self.has_fired = true;
        let default = timeouts.default_deadline.as_ref();
        let deadline = default.map(|default| self.default_deadline(default, now));
        let next = match Deadline::earlier(timeouts.hard_deadline, deadline) {
            Some(deadline) if now >= deadline.at => Err(deadline.timeout),
            Some(deadline) => self.check_progress(now).map(|next| next.min(deadline.at)),
            None => self.check_progress(now),
        };
        let next = next.map_err(|timeout| {
            // An upload may have run past the deadline, which must not look like a delay of ours.
            default.inspect(|default| default.postpone_to(now));
            timeout_error(timeout, self.url)
        })?;
        self.alarm.as_mut().reset(next);
        Ok(())
    }

    /// Returns when to check again, or the timeout that has expired.
    fn check_progress(&mut self, now: Instant) -> Result<Instant, Timeout> {
        match self.progress.check(self.timeouts, now) {
            Ok(next) => {
                self.grace = Grace::default();
                Ok(next)
            }
            Err(timeout) => {
                let more = self.grace.extend(now - self.alarm.deadline(), timeout.limit());
                more.map(|more| after(now, more)).ok_or(timeout)
            }
        }
    }

    /// When the default deadline ends this attempt, allowing for the upload that is still in transit.
    fn default_deadline(&mut self, default: &DefaultDeadline, now: Instant) -> Deadline {
        let upload = self.follow_upload(default);
        let due = || after(default.get().at, self.timeouts.time_to_send(upload.in_transit));
        if due() < now {
            default.excuse_delay(due(), now);
        }
        let setting = if upload.awaits_source { Timeout::Source } else { Timeout::Deadline };
        Deadline { at: due(), timeout: setting(default.limit) }
    }

    /// Starts the default deadline again at the last progress of a long upload.
    fn follow_upload(&mut self, default: &DefaultDeadline) -> UploadState {
        let upload = self.progress.upload();
        self.is_long_upload |= upload.is_streaming;
        if self.is_long_upload {
            default.postpone_to(after(upload.last_progress, default.limit));
        }
        upload
    }

    /// Called when the request has ended. It postpones the default deadline by the time that the
    /// upload took, or in which the result lay unread, so that a retry or reading ahead has time.
    #[inline]
    pub(super) fn stop(&mut self) {
        if self.has_fired || self.alarm.is_elapsed() {
            self.credit_time();
        }
    }

    #[cold]
    fn credit_time(&mut self) {
        self.timeouts.excuse_absence(self.alarm.deadline().elapsed());
        let Some(default) = &self.timeouts.default_deadline else { return };
        let upload = self.follow_upload(default);
        let took =
            self.timeouts.time_to_send(upload.in_transit).min(upload.last_progress.elapsed());
        default.postpone_to(after(default.get().at, took));
    }

    /// reqwest has its own timer for `Request::timeout`, which may fire before ours. This replaces
    /// its error with one that names the setting.
    #[cold]
    pub(super) fn name_deadline(&self, error: Error) -> Error {
        match self.timeouts.hard_deadline {
            Some(deadline) if error.is_timeout() && Instant::now() >= deadline.at => {
                timeout_error(deadline.timeout, self.url)
            }
            _ => error,
        }
    }
}
