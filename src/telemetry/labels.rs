//! The part of a request that logs and metrics may see.

use std::sync::Arc;

use http::Method;
use reqwest::Request;

use super::conventions::Server;
use crate::report::EndpointName;

/// A call's method, host and port, and the user's labels. It exposes nothing else of the request.
#[derive(Clone, Copy)]
pub(crate) struct CallLabels<'a> {
    pub(super) request: &'a Request,
    pub(crate) user: &'a dyn UserLabels,
    endpoint: Option<&'a EndpointName>,
}

impl<'a> CallLabels<'a> {
    pub(crate) fn new(request: &'a Request, user: &'a dyn UserLabels) -> Self {
        Self { request, user, endpoint: None }
    }

    /// The labels of something that happened at `endpoint`, if there is one.
    pub(crate) fn at(self, endpoint: Option<&'a EndpointName>) -> Self {
        Self { endpoint: endpoint.or(self.endpoint), ..self }
    }

    pub(crate) fn service(&self) -> Option<&str> {
        self.user.service().map(Arc::as_ref)
    }

    pub(crate) fn operation(&self) -> Option<&str> {
        self.user.operation().map(Arc::as_ref)
    }

    /// The endpoint's place in its API's list.
    pub(crate) fn endpoint(&self) -> Option<usize> {
        self.endpoint.map(|endpoint| endpoint.index)
    }

    pub(crate) fn method(&self) -> &Method {
        self.request.method()
    }

    pub(crate) fn server(&self) -> Server<'_> {
        Server::of(self.endpoint.map_or(self.request.url(), |endpoint| &endpoint.url))
    }
}

/// The labels that the user has given a call.
pub(crate) trait UserLabels {
    fn service(&self) -> Option<&Arc<str>>;
    fn operation(&self) -> Option<&Arc<str>>;
    fn entity_id(&self) -> Option<&Arc<str>>;

    /// The cached labels of the call's target. `None` if the call has its own service or operation.
    #[cfg_attr(not(feature = "metrics"), allow(dead_code))]
    fn shared(&self) -> Option<&SharedLabels>;
}

/// The metric labels of all calls to one server with one service and operation. The first call
/// makes them.
#[derive(Clone, Default)]
pub(crate) struct SharedLabels(
    #[cfg(feature = "metrics")] pub(crate) std::sync::OnceLock<Vec<metrics::Label>>,
);
