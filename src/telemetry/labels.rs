//! The part of a request that logs and metrics may see.

use http::Method;
use reqwest::Request;

use super::conventions::Server;
use crate::balance::EndpointName;
use crate::config::ResolvedOptions;

/// A call's method, host and port, and the user's labels. It exposes nothing else of the request.
#[derive(Clone, Copy)]
pub(crate) struct CallLabels<'a> {
    request: &'a Request,
    options: &'a ResolvedOptions,
    endpoint: Option<&'a EndpointName>,
}

impl<'a> CallLabels<'a> {
    pub(crate) fn new(request: &'a Request, options: &'a ResolvedOptions) -> Self {
        Self { request, options, endpoint: None }
    }

    /// The labels of something that happened at `endpoint`, if there is one.
    pub(crate) fn at(self, endpoint: Option<&'a EndpointName>) -> Self {
        Self { endpoint: endpoint.or(self.endpoint), ..self }
    }

    /// The endpoint's place in its API's list.
    pub(super) fn endpoint(&self) -> Option<usize> {
        self.endpoint.map(|endpoint| endpoint.index)
    }

    pub(super) fn method(&self) -> &Method {
        self.request.method()
    }

    pub(super) fn server(&self) -> Server<'_> {
        Server::of(self.endpoint.map_or(self.request.url(), |endpoint| &endpoint.url))
    }

    pub(super) fn service(&self) -> Option<&str> {
        self.options.service()
    }

    pub(super) fn operation(&self) -> Option<&str> {
        self.options.operation()
    }

    pub(super) fn entity_id(&self) -> Option<&str> {
        self.options.entity_id()
    }
}
