//! The server's side of a scope: a tower layer.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, Response, StatusCode};
use tower_layer::Layer;
use tower_service::Service;

use super::{Scope, peer};
use crate::retry::X_SHOULD_RETRY;

/// A tower layer that opens a [`Scope`] for each inbound request, so that only the tier next to a
/// fault retries.
///
/// When a call inside gave up on a transient failure, or was itself told not to retry, an outgoing
/// 5xx or 429 is marked `x-should-retry: false`. Three tiers of three attempts then put 3 requests
/// on a dead backend, not 27. A call inside waits only for its own backoffs, and not for the end of
/// an outage, since the service's caller is waiting.
///
/// Needs the feature `server`.
///
/// ```
/// use axum::{Router, routing::get};
/// use reqwest_resilience::ScopeLayer;
///
/// let app: Router = Router::new().route("/", get(|| async { "ok" })).layer(ScopeLayer::default());
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ScopeLayer {
    scope: Scope,
    trust_peers: bool,
}

impl ScopeLayer {
    /// Runs each request in a copy of `scope`, whose deadline starts with the request.
    pub fn new(scope: Scope) -> Self {
        Self { scope, trust_peers: false }
    }

    /// Uses the caller's remaining time and attempt number. Off by default.
    ///
    /// The time shortens the scope's deadline, and a request that is itself a retry makes no
    /// retries. A client with [`propagate_to`] sends them as `x-request-timeout-ms` and
    /// `x-request-attempt`. Envoy's headers for the same are read too. Leave this off if untrusted
    /// callers can reach you: they could choose how long your backends are given.
    ///
    /// [`propagate_to`]: crate::ResilienceBuilder::propagate_to
    pub fn trust_peers(self, trust: bool) -> Self {
        Self { trust_peers: trust, ..self }
    }
}

impl<S> Layer<S> for ScopeLayer {
    type Service = ScopeService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        ScopeService { inner, layer: self.clone() }
    }
}

/// The service that [`ScopeLayer`] makes. Needs the feature `server`.
#[derive(Clone, Debug)]
pub struct ScopeService<S> {
    inner: S,
    layer: ScopeLayer,
}

impl<S, In, Out> Service<Request<In>> for ScopeService<S>
where
    S: Service<Request<In>, Response = Response<Out>>,
    S::Future: Send + 'static,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<Out>, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let gave_up = Arc::new(AtomicBool::new(false));
        let mut scope = Scope { gave_up: Some(Arc::clone(&gave_up)), ..self.layer.scope.clone() };
        if self.layer.trust_peers {
            let time_left = peer::time_left(request.headers());
            scope.time_allowed = scope.time_allowed.into_iter().chain(time_left).min();
            scope.no_retries |= peer::is_retry(request.headers());
        }
        let handling = self.inner.call(request);
        Box::pin(async move {
            let mut response = scope.run(handling).await?;
            let status = response.status();
            let invites_retry = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
            if invites_retry && gave_up.load(Relaxed) {
                response.headers_mut().insert(X_SHOULD_RETRY, HeaderValue::from_static("false"));
            }
            Ok(response)
        })
    }
}
