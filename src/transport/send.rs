//! Sending one request under the connect timeout, the read timeout and the deadline.

use std::sync::Arc;

use http::Extensions;
use reqwest::{Request, Response};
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
    let body = request.body_mut();
    match body.as_ref().map(reqwest::Body::as_bytes) {
        // Wrapped, it could not be cloned, and reqwest would stop following 307 and 308.
        Some(Some(bytes)) if watch.prepared || !bytes.is_empty() => {
            watch.body_in_memory(bytes.len())
        }
        None if watch.prepared => {}
        _ => *body = Some(WatchedBody::wrap(body.take().unwrap_or_default(), watch)),
    }
    let mut sending = next.run(request, extensions);

    WATCH.scope(Arc::clone(watch), async move {
        let overdue = |now| timeouts.deadline.filter(|deadline| now >= deadline.at);
        let mut now = watch.last_progress();
        let timeout = loop {
            let alarm = match (overdue(now), watch.check(timeouts, now)) {
                (Some(deadline), _) => break deadline.timeout,
                (None, Err(timeout)) => break timeout,
                (None, Ok(alarm)) => {
                    timeouts.deadline.map_or(alarm, |deadline| alarm.min(deadline.at))
                }
            };
            match timeout_at(alarm, &mut sending).await {
                // reqwest runs a timer of its own for `Request::timeout`, and it may ring first.
                Ok(Err(error)) if error.is_timeout() && overdue(Instant::now()).is_some() => {}
                Ok(result) => return result,
                Err(_) => {}
            }
            now = Instant::now();
        };
        Err(timeout_error(timeout, url))
    })
}
