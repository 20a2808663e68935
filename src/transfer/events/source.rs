//! Making the call for each connection, and choosing its endpoint.

use std::mem;
use std::sync::Arc;

use http::header::ACCEPT;
use http::{Extensions, HeaderName, HeaderValue};
use reqwest::{Request, Response};
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};

use super::error::Cause;
use crate::config::{Affinity, CallOptions};
use crate::idempotency::method;
use crate::report::{Attempt, Effect, EndpointName, History};
use crate::scope::{self, Rounds};
use crate::transport::Framing;

pub(super) const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");

pub(super) struct Source {
    client: ClientWithMiddleware,
    /// The next request. It is `None` if the last one may not be sent again.
    pub(super) request: Option<Request>,
    extensions: Extensions,
    pub(super) rounds: Rounds,
    pub(super) is_feed: bool,
}

impl Source {
    pub(super) fn new(mut builder: RequestBuilder) -> Result<(Self, Request), Cause> {
        let extensions = mem::take(builder.extensions());
        let (client, request) = builder.build_split();
        let mut request = request.map_err(|error| Cause::Transport(error.without_url().into()))?;
        let accept = HeaderValue::from_static("text/event-stream");
        request.headers_mut().entry(ACCEPT).or_insert(accept);
        let is_feed = method::is_safe(request.method());
        // The calls for one answer share their attempts. A feed may need any number of calls.
        let rounds = if is_feed { Rounds::default() } else { Rounds::of_operation(None, None) };
        Ok((Self { client, request: None, extensions, rounds, is_feed }, request))
    }

    /// Makes one call, and keeps a copy of `request` if that may be sent again.
    pub(super) async fn send(&mut self, request: Request) -> (Result<Response, Cause>, History) {
        let (method, url) = (request.method().clone(), request.url().clone());
        let (copy, mut extensions) = (request.try_clone(), self.extensions.clone());
        let call = self.client.execute_with_extensions(request, &mut extensions);
        let result = self.rounds.run(call).await;
        // The round has the history even if the error is reqwest's own.
        let recorded = self.rounds.last_call().map(|call| call.history.clone());
        let history = recorded.unwrap_or_else(|| History {
            may_resend: self.is_feed,
            ..History::from_result(&method, &url, &result)
        });
        self.request = copy.filter(|_| history.may_resend);
        let result = match result {
            Err(error) => Err(Cause::Transport(error)),
            Ok(response) if !response.status().is_success() => Err(Cause::Status(response.into())),
            Ok(response) if response.status() == 204 => Ok(response),
            Ok(response) if Framing::of(response.headers()) == Framing::Events => Ok(response),
            Ok(response) => Err(Cause::ContentType(response.into())),
        };
        (result, history)
    }

    /// Gives the next call the key of this `write`, and sends it to the endpoint that knows the key.
    pub(super) fn bind_to(&mut self, write: &History) {
        let options = self.extensions.get_or_insert_default::<CallOptions>();
        (options.key, options.earlier) = (write.key.clone().map(Some), Effect::Possible);
        if let Some(endpoint) = endpoint_of(write) {
            options.affinity = Some(Affinity::Only(endpoint.url.as_str().into()));
        }
    }

    /// Makes the next call start at `endpoint`, or with `None`, away from the last call's endpoint.
    pub(super) fn start_next_at(&mut self, endpoint: Option<Arc<EndpointName>>) {
        if endpoint.is_none() {
            self.rounds.avoid_endpoints();
        }
        let affinity = &mut self.extensions.get_or_insert_default::<CallOptions>().affinity;
        let of_scope = || scope::current()?.options.affinity.clone();
        if !matches!(affinity.clone().or_else(of_scope), Some(Affinity::Only(_))) {
            *affinity = endpoint.map(Affinity::First);
        }
    }
}

/// The endpoint that gave the call its response.
pub(super) fn endpoint_of(history: &History) -> Option<Arc<EndpointName>> {
    let is_success = |attempt: &&Attempt| attempt.status.is_some_and(|status| status.is_success());
    history.attempts.iter().rfind(is_success)?.endpoint.clone()
}
