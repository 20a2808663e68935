//! The part of a request that logs and metrics may see.

use http::Method;
use reqwest::Request;

use super::conventions::Server;
use crate::config::ResolvedOptions;

/// A call's method, host and port, and the user's labels. It exposes nothing else of the request.
#[derive(Clone, Copy)]
pub(crate) struct CallLabels<'a> {
    request: &'a Request,
    options: &'a ResolvedOptions,
}

impl<'a> CallLabels<'a> {
    pub(crate) fn new(request: &'a Request, options: &'a ResolvedOptions) -> Self {
        Self { request, options }
    }

    pub(super) fn method(&self) -> &Method {
        self.request.method()
    }

    pub(super) fn server(&self) -> Server<'_> {
        Server::of(self.request.url())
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
