//! Sending one request under the connect timeout, the read timeout and the deadline.

use std::future::poll_fn;
use std::sync::Arc;

use futures_util::FutureExt;
use http::Extensions;
use reqwest::{Body, Request, Response};
use reqwest_middleware::{Next, Result};
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::timeout_error;
use super::watch::{WATCH, Watch};
use super::watched_body::WatchedBody;
use crate::policy::timeouts::Timeouts;

/// `url` is the request's, for an error to carry.
pub(crate) fn send<'a>(
    next: Next<'a>,
    mut request: Request,
    extensions: &'a mut Extensions,
    url: &'a Url,
    timeouts: &'a Timeouts,
    watch: &'a Arc<Watch>,
) -> impl Future<Output = Result<Response>> {
    watch_body(request.body_mut(), watch);
    let mut sending = next.run(request, extensions);
    let mut sending = poll_fn(move |cx| {
        let polled = sending.poll_unpin(cx);
        watch.polled();
        polled
    });

    WATCH.scope(Arc::clone(watch), async move {
        let mut now = watch.last_progress();
        let timeout = loop {
            let alarm = match timeouts.alarm(watch.check(timeouts, now), now) {
                Ok(alarm) => alarm,
                Err(timeout) => break timeout,
            };
            if let Ok(result) = timeout_at(alarm, &mut sending).await {
                // reqwest runs a timer of its own for `Request::timeout`, and it may ring first.
                let timed_out = result.as_ref().is_err_and(|error| error.is_timeout());
                match timeouts.deadline.filter(|it| timed_out && Instant::now() >= it.at) {
                    Some(deadline) => break deadline.timeout,
                    None => return result,
                }
            }
            now = Instant::now();
        };
        Err(timeout_error(timeout, url))
    })
}

/// A wrapped body cannot be cloned, which stops reqwest from following 307 and 308 unless it is
/// empty. So only a stream is wrapped, and an empty body where there is no other witness.
fn watch_body(body: &mut Option<Body>, watch: &Arc<Watch>) {
    let in_memory = body.as_ref().map_or(Some(&[][..]), Body::as_bytes);
    match in_memory.filter(|bytes| watch.prepared || !bytes.is_empty()) {
        Some(bytes) => watch.body_in_memory(bytes.len()),
        None => *body = Some(WatchedBody::wrap(body.take().unwrap_or_default(), watch)),
    }
}
