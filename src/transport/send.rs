//! Sending one request under the connect timeout, the read timeout and the deadline.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Body, Request, Response};
use reqwest_middleware::{Error, Next};

use super::progress::{AttemptProgress, CURRENT_ATTEMPT};
use super::redirect_watch::RedirectWatch;
use super::redirects::stopped_unseen;
use super::reply::Reply;
use super::{AttemptTimer, Exposure, Sign};

/// The rest of the middleware stack: the `Next` of reqwest-middleware, or of a fork of it.
pub(crate) trait Downstream: Send + Sync {
    fn send<'a>(
        &'a self,
        request: Request,
        extensions: &'a mut Extensions,
    ) -> BoxFuture<'a, Result<Response, Error>>;
}

impl Downstream for Next<'_> {
    #[inline(always)]
    fn send<'a>(
        &'a self,
        request: Request,
        extensions: &'a mut Extensions,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        self.clone().run(request, extensions)
    }
}

/// A request on its way.
pub(crate) struct Sending<'a> {
    future: BoxFuture<'a, Result<Response, Error>>,
    /// `None` for a read whose credentials no redirect can leak.
    watch: Option<Arc<RedirectWatch>>,
    is_exposed: bool,
}

impl<'a> Sending<'a> {
    #[inline(always)]
    pub(crate) fn start(
        next: &'a impl Downstream,
        request: Request,
        exposure: Exposure,
        progress: &AttemptProgress,
        extensions: &'a mut Extensions,
    ) -> Self {
        let is_exposed = exposure != Exposure::None;
        let watch = (progress.is_write || is_exposed).then(Arc::default);
        Self { future: next.send(request, extensions), watch, is_exposed }
    }

    /// Gives the result of the request, unless one of the timeouts runs out first. If a redirect
    /// could leak a credential of ours, this also stops any that our policy has not judged.
    pub(crate) fn poll(
        &mut self,
        timer: &mut AttemptTimer<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Box<Reply>, Error>> {
        let (progress, mut woke_itself) = (timer.progress, false);
        let polled = CURRENT_ATTEMPT.sync_scope(Arc::clone(progress), || {
            if progress.pending_connect().is_some_and(|connect| connect.holds_request(cx)) {
                return Poll::Pending;
            }
            let polled = match &self.watch {
                None => self.future.as_mut().poll(cx),
                Some(watch) => watch.poll(&mut self.future, &mut woke_itself, cx),
            };
            polled.map_ok(|response| Reply::new(response, timer.timeouts, progress.may_ping()))
        });
        if woke_itself {
            progress.signs.note(Sign::SelfWake);
        }
        if polled.is_ready() {
            timer.stop();
            return polled.map_err(|error| explain(error, timer));
        }
        progress.polled();
        if woke_itself && self.is_exposed && !progress.signs.has(Sign::OurPolicy) {
            return Poll::Ready(Err(stopped_unseen()));
        }
        timer.poll_timeout(cx).map(Err)
    }
}

/// Names the setting behind an error of reqwest's, if there is one.
#[cold]
fn explain(error: Error, timer: &AttemptTimer<'_>) -> Error {
    match error {
        #[cfg(feature = "http2")]
        Error::Reqwest(error) if timer.progress.may_ping() && !error.is_timeout() => {
            super::pings::explain(error, timer.progress.upload().last_progress.elapsed()).into()
        }
        error => timer.name_deadline(error),
    }
}

/// The bytes of a request's body, or `None` if it is a stream. No body counts as an empty one.
pub(crate) fn in_memory(body: Option<&Body>) -> Option<&[u8]> {
    body.map_or(Some(&[]), Body::as_bytes)
}
