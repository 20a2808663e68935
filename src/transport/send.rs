//! Sending one request under the connect timeout, the read timeout and the deadline.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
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
use super::{Exposure, Redirects, Sign, Timeouts, Wrapping};
use crate::report::Timeout;

/// A request, and how it is to be handed to reqwest.
pub(crate) struct Outgoing {
    pub(crate) request: Request,
    pub(crate) wrapping: Wrapping,
    pub(crate) redirects: Redirects,
    pub(crate) exposure: Exposure,
}

/// An attempt's timeouts, and the single timer that they share.
pub(crate) struct AttemptTimer<'a> {
    pub(crate) timeouts: &'a Timeouts,
    pub(crate) progress: &'a Arc<AttemptProgress>,
    /// Set to [`Timeouts::first_alarm`].
    pub(crate) alarm: Pin<&'a mut Sleep>,
    /// The request's URL, to put in a timeout error.
    pub(crate) url: &'a Url,
}

/// Gives the result of the request, unless one of the timeouts runs out first.
///
/// If a credential of ours is exposed, it also stops any redirect that our policy has not judged.
#[inline(always)]
pub(crate) fn send<'a>(
    next: Next<'a>,
    Outgoing { mut request, wrapping, redirects, exposure }: Outgoing,
    extensions: &'a mut Extensions,
    mut timer: AttemptTimer<'a>,
) -> impl Future<Output = Result<Response, Error>> {
    let (progress, is_exposed) = (timer.progress, exposure != Exposure::None);
    progress.sending(wrapping.apply(request.body_mut(), progress), redirects);
    let watch = (progress.is_write || is_exposed).then(Arc::<RedirectWatch>::default);
    let mut sending = next.run(request, extensions);
    poll_fn(move |cx| {
        // Returning the response from the closure would copy it once more at each level.
        let (mut polled, mut woke_itself) = (Poll::Pending, false);
        CURRENT_ATTEMPT.sync_scope(Arc::clone(progress), || match &watch {
            None => polled = sending.as_mut().poll(cx),
            Some(watch) => (polled, woke_itself) = watch.poll(&mut sending, cx),
        });
        if woke_itself {
            progress.signs.note(Sign::SelfWake);
        }
        if polled.is_ready() {
            return polled.map_err(|error| timer.name_deadline(error));
        }
        progress.polled();
        if woke_itself && is_exposed && !progress.signs.has(Sign::OurPolicy) {
            return Poll::Ready(Err(stopped_unseen()));
        }
        timer.poll_timeout(cx).map(|timeout| Err(timeout_error(timeout, timer.url)))
    })
}

impl AttemptTimer<'_> {
    #[inline]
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
            Some(it) if error.is_timeout() && Instant::now() >= it.at => {
                timeout_error(it.timeout, self.url)
            }
            _ => error,
        }
    }
}

/// The bytes of a request's body, or `None` if it is a stream. No body counts as an empty one.
#[inline]
pub(crate) fn in_memory(body: Option<&Body>) -> Option<&[u8]> {
    body.map_or(Some(&[]), Body::as_bytes)
}
