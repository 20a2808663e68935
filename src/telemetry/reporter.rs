//! Reporting about a call after it has returned.

use std::sync::Arc;

use reqwest::Request;

use super::{CallLabels, Event, SharedLabels, Telemetry, UserLabels};
use crate::report::EndpointName;

/// A copy of a call's labels, and the telemetry that they go to.
pub(crate) struct Reporter {
    telemetry: Telemetry,
    /// Only the method and the URL.
    pub(crate) request: Request,
    service: Option<Arc<str>>,
    operation: Option<Arc<str>>,
    entity_id: Option<Arc<str>>,
}

impl Reporter {
    pub(crate) fn new(telemetry: &Telemetry, call: CallLabels<'_>) -> Self {
        Self {
            telemetry: telemetry.clone(),
            request: Request::new(call.method().clone(), call.request.url().clone()),
            service: call.user.service().cloned(),
            operation: call.user.operation().cloned(),
            entity_id: call.user.entity_id().cloned(),
        }
    }

    pub(crate) fn emit(&self, endpoint: Option<&EndpointName>, event: Event<'_>) {
        self.telemetry.emit(&CallLabels::new(&self.request, self).at(endpoint), event);
    }
}

impl UserLabels for Reporter {
    fn service(&self) -> Option<&Arc<str>> {
        self.service.as_ref()
    }

    fn operation(&self) -> Option<&Arc<str>> {
        self.operation.as_ref()
    }

    fn entity_id(&self) -> Option<&Arc<str>> {
        self.entity_id.as_ref()
    }

    fn shared(&self) -> Option<&SharedLabels> {
        None
    }
}
