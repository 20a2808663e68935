//! Sending one request under the connect timeout, the read timeout and the deadline.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Body, Request, Response};
use reqwest_middleware::{Error, Next};
use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep};
use url::Url;

use super::errors::timeout_error;
use super::progress::{AttemptProgress, CURRENT_ATTEMPT};
use super::redirect_watch::RedirectWatch;
use super::redirects::stopped_unseen;
use super::reply::Reply;
use super::{Exposure, Sign, Timeouts};
use crate::report::Timeout;

/// An attempt's timeouts, and the single timer that they share.
pub(crate) struct AttemptTimer<'a> {
    pub(crate) timeouts: &'a Timeouts,
    pub(crate) progress: &'a Arc<AttemptProgress>,
    /// Set to [`Timeouts::first_alarm`].
    pub(crate) alarm: Pin<&'a mut Sleep>,
    /// The request's URL, to put in a timeout error.
    pub(crate) url: &'a Url,
}

/// A request on its way.
pub(crate) struct Sending<'a> {
    future: BoxFuture<'a, Result<Response, Error>>,
    /// Only a write, or a request with an exposed credential, needs it.
    watch: Option<Arc<RedirectWatch>>,
    is_exposed: bool,
}

impl<'a> Sending<'a> {
    #[inline(always)]
    pub(crate) fn start(
        next: Next<'a>,
        request: Request,
        exposure: Exposure,
        progress: &AttemptProgress,
        extensions: &'a mut Extensions,
    ) -> Self {
        let is_exposed = exposure != Exposure::None;
        let watch = (progress.is_write || is_exposed).then(Arc::default);
        Self { future: next.run(request, extensions), watch, is_exposed }
    }

    /// Gives the result of the request, unless one of the timeouts runs out first.
    ///
    /// If a credential of ours is exposed, it also stops any redirect that our policy has not
    /// judged.
    pub(crate) fn poll(
        &mut self,
        timer: &mut AttemptTimer<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Box<Reply>, Error>> {
        let (progress, mut woke_itself) = (timer.progress, false);
        let polled = CURRENT_ATTEMPT.sync_scope(Arc::clone(progress), || {
            let polled = match &self.watch {
                None => self.future.as_mut().poll(cx),
                Some(watch) => watch.poll(&mut self.future, &mut woke_itself, cx),
            };
            polled.map_ok(|response| Reply::new(response, timer.timeouts))
        });
        if woke_itself {
            progress.signs.note(Sign::SelfWake);
        }
        if polled.is_ready() {
            return polled.map_err(|error| timer.name_deadline(error));
        }
        progress.polled();
        if woke_itself && self.is_exposed && !progress.signs.has(Sign::OurPolicy) {
            return Poll::Ready(Err(stopped_unseen()));
        }
        timer.poll_timeout(cx).map(|timeout| Err(timeout_error(timeout, timer.url)))
    }
}

impl AttemptTimer<'_> {
    fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<Timeout> {
        loop {
            // Without `unconstrained`, a request that uses up tokio's cooperative budget in every
            // poll would never time out.
            ready!(unconstrained(self.alarm.as_mut()).poll_unpin(cx));
            if let Err(timeout) = self.set_next_alarm() {
                return Poll::Ready(timeout);
            }
        }
    }

    #[cold]
    fn set_next_alarm(&mut self) -> Result<(), Timeout> {
        let now = Instant::now();
        let next = self.timeouts.alarm(self.progress.check(self.timeouts, now), now)?;
        self.alarm.as_mut().reset(next);
        Ok(())
    }

    /// reqwest has its own timer for `Request::timeout`, which may fire before ours. This replaces
    /// its error with one that names the setting.
    #[cold]
    fn name_deadline(&self, error: Error) -> Error {
        match self.timeouts.deadline {
            Some(deadline) if error.is_timeout() && Instant::now() >= deadline.at => {
                timeout_error(deadline.timeout, self.url)
            }
            _ => error,
        }
    }
}

/// The bytes of a request's body, or `None` if it is a stream. No body counts as an empty one.
pub(crate) fn in_memory(body: Option<&Body>) -> Option<&[u8]> {
    body.map_or(Some(&[]), Body::as_bytes)
}
