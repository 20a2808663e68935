//! The worker's own last middleware, which makes a try safe on any client.
//!
//! It sees each request as it leaves, after all of the user's middleware. It waits for the mark,
//! wraps a write's body so that reqwest cannot resend it, and stops a middleware that would resend
//! it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Next, Result};

use super::checkpoint::{Denial, SendCheckpoint};
use crate::report::{Effect, History};
use crate::retry::{AssessOptions, Outcome};
use crate::transport::{SealedWrite, carried_by};

/// An extension that tells the message's request from those that a middleware makes.
#[derive(Clone)]
pub(crate) struct MessageTag;

pub(crate) fn depart<'a>(
    request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, Result<Response>> {
    Box::pin(async move {
        let Some(checkpoint) = extensions.get::<Arc<SendCheckpoint>>().cloned() else {
            return next.run(request, extensions).await;
        };
        checkpoint.may_leave(&request).await;
        match checkpoint.facts().is_write() {
            true => send_write(&checkpoint, request, extensions, next).await,
            false => next.run(request, extensions).await,
        }
    })
}

async fn send_write(
    checkpoint: &SendCheckpoint,
    mut request: Request,
    extensions: &mut Extensions,
    next: Next<'_>,
) -> Result<Response> {
    let (method, url) = (request.method().clone(), request.url().clone());
    let is_message = is_message(checkpoint, &mut request);
    if is_message {
        checkpoint.departures.lock().begin_again();
        if checkpoint.departures.lock().earlier == Effect::Possible
            && !checkpoint.facts().is_safe_to_resend()
        {
            checkpoint.deny_for(Denial::UnsafeToResend).await;
        }
        checkpoint.departures.lock().latest = Effect::Possible;
    }
    let write = Arc::new(SealedWrite::new());
    checkpoint.departures.lock().last = Some((Arc::clone(&write), url.clone()));
    let result = write.send(request, !checkpoint.claimed.is_webhook, extensions, next).await;
    if is_message {
        let head = result.as_ref().map(|response| (response.status(), response.headers()));
        let observed = write.progress.observed(&url, None);
        let outcome = Outcome::new(&method, &url, head);
        let history = History::of_one(&outcome, AssessOptions::default(), observed);
        checkpoint.departures.lock().latest = history.effect;
    }
    result
}

/// Tells the message's request from one that a middleware sends for itself, as to fetch a token. If
/// a middleware changes the message, it keeps its tag. If it builds it anew, it keeps its method
/// and path.
fn is_message(checkpoint: &SendCheckpoint, request: &mut Request) -> bool {
    (request.method() == checkpoint.facts().method
        && request.url().path() == checkpoint.sent_to().path())
        || carried_by(request).is_some_and(|carried| carried.get::<MessageTag>().is_some())
}
