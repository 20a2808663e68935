//! The worker's own last middleware, which makes a try safe on any client.
//!
//! It sees each request as it leaves, after all of the user's middleware. It waits for the mark,
//! seals a write so that reqwest cannot repeat it, and stops a middleware that would repeat it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Next, Result};
use url::Url;

use super::redaction::SentSecrets;
use super::send_gate::{Denial, SendGate};
use super::webhook;
use crate::History;
use crate::retry::{AssessOptions, Effect, Observed, Outcome};
use crate::transport::{SealedWrite, carried_by};

/// The request of a message carries it.
#[derive(Clone)]
pub(super) struct MessageTag;

/// What has left during one try.
#[derive(Default)]
pub(super) struct Departures {
    /// The last request, if it was a write, with the URL that it had when it left.
    last: Option<(Arc<SealedWrite>, Url)>,
    /// The effect of the message's last request, as far as it is known.
    pub(super) latest: Effect,
    /// The effect of those before it, which the history of the call may lack.
    pub(super) earlier: Effect,
    pub(super) secrets: SentSecrets,
}

impl Departures {
    /// Another request or another call begins, so the last one now counts as earlier.
    pub(super) fn begin_again(&mut self) {
        self.earlier = self.earlier.max(std::mem::take(&mut self.latest));
    }

    pub(super) fn has_become_get(&self) -> bool {
        self.last.as_ref().is_some_and(|(write, _)| write.has_become_get())
    }

    /// What was seen of the last request, whose response or error names the URL `reached`.
    pub(super) fn observed<'a>(&self, reached: Option<&Url>) -> Observed<'a> {
        match &self.last {
            Some((write, url)) => write.progress.observed(url, reached),
            // A hidden redirect of a read has done no harm.
            None => Observed { sees_redirects: true, ..Observed::default() },
        }
    }
}

pub(super) fn depart<'a>(
    request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, Result<Response>> {
    Box::pin(async move {
        may_leave(&request, extensions).await;
        match extensions.get::<Arc<SendGate>>().filter(|gate| gate.state().is_write()).cloned() {
            Some(gate) => send_write(&gate, request, extensions, next).await,
            None => next.run(request, extensions).await,
        }
    })
}

/// Completes when `request` may leave. A fake server, which passes nothing on, calls it itself.
pub(crate) async fn may_leave(request: &Request, extensions: &Extensions) {
    if let Some(gate) = extensions.get::<Arc<SendGate>>() {
        if gate.claimed.is_webhook && !webhook::is_signed(request) {
            gate.deny_for(Denial::Unsigned).await;
        }
        gate.pass_again().await;
        gate.departures.lock().secrets.add(request, &gate.url);
    }
}

async fn send_write(
    gate: &SendGate,
    mut request: Request,
    extensions: &mut Extensions,
    next: Next<'_>,
) -> Result<Response> {
    let (method, url) = (request.method().clone(), request.url().clone());
    let is_message = is_message(gate, &mut request);
    if is_message {
        gate.departures.lock().begin_again();
        if gate.departures.lock().earlier == Effect::Possible && !gate.state().survives_doubt() {
            gate.deny_for(Denial::UnsafeToResend).await;
        }
        gate.departures.lock().latest = Effect::Possible;
    }
    let write = Arc::new(SealedWrite::new());
    gate.departures.lock().last = Some((Arc::clone(&write), url.clone()));
    let result = write.send(request, !gate.claimed.is_webhook, extensions, next).await;
    if is_message {
        let head = result.as_ref().map(|response| (response.status(), response.headers()));
        let observed = write.progress.observed(&url, None);
        let outcome = Outcome::new(&method, &url, head);
        let history = History::of_one(&outcome, AssessOptions::default(), observed);
        gate.departures.lock().latest = history.effect;
    }
    result
}

/// A middleware may also send a request of its own, as to fetch a token. One that changes the
/// message keeps its tag, and one that builds it anew keeps its method and path.
fn is_message(gate: &SendGate, request: &mut Request) -> bool {
    (request.method() == gate.state().method && request.url().path() == gate.sent_to().path())
        || carried_by(request).is_some_and(|carried| carried.get::<MessageTag>().is_some())
}

/// The first middleware of a webhook client.
#[cfg(feature = "webhooks")]
pub(crate) fn deny_other_messages<'a>(
    request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, Result<Response>> {
    Box::pin(async move {
        if let Some(gate) = extensions.get::<Arc<SendGate>>().filter(|it| !it.claimed.is_webhook) {
            // Later claims then need no mark before the call.
            gate.note_resilience();
            gate.deny_for(Denial::NotAWebhook).await;
        }
        next.run(request, extensions).await
    })
}
