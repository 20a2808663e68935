//! Counting events through the `metrics` crate.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use metrics::{Label, SharedString, counter, gauge, histogram};

use super::conventions::{KnownMethods, OTHER, Server, error_type};
use super::instruments::{self, Descriptions};
use super::{CallLabels, Event};
use crate::report::{Attempt, StopReason};
use crate::util::sync::Lock;

/// The most distinct values of a free-text label, in one `Resilience`. Later ones become `_OTHER`.
const MAX_VALUES: usize = 100;

#[derive(Debug, Default)]
pub(crate) struct Metrics {
    descriptions: Descriptions,
    hosts: Values,
    ports: Values,
    apis: Values,
    services: Values,
    operations: Values,
}

impl Metrics {
    pub(crate) fn event(&self, call: &CallLabels<'_>, methods: &KnownMethods, event: Event<'_>) {
        self.descriptions.ensure_given();
        let of_attempt =
            |attempt: &Attempt| self.call(&call.at(attempt.endpoint.as_deref()), methods);
        // Two APIs at one origin each have their own circuit and endpoints.
        let of_api = |api: Option<&str>| {
            let mut labels = self.server(call.server());
            labels.extend(api.map(|name| Label::new("api", self.apis.admit(name))));
            labels
        };
        let give_up = |reason: StopReason| {
            let mut labels = self.call(call, methods);
            labels.push(Label::new("stop_reason", reason.as_str()));
            counter!(instruments::GIVE_UPS, labels).increment(1);
        };
        match event {
            Event::Retrying { .. } | Event::LostRace { .. } | Event::EndpointNotAllowed => {}
            Event::Endpoint { is_left_out, api } => {
                let mut labels = of_api(api);
                let index = call.endpoint().map(|index| index.to_string());
                labels.extend(index.map(|index| Label::new("endpoint", index)));
                gauge!(instruments::ENDPOINT_LEFT_OUT, labels).set(u8::from(is_left_out));
            }
            Event::Stopped { history, will_repeat, .. } => {
                for attempt in &history.attempts {
                    record_attempt(of_attempt(attempt), attempt);
                }
                // A planned retry may still be refused, so only those that were sent count.
                for pair in history.attempts.windows(2).filter(|pair| !pair[1].is_hedge) {
                    counter!(instruments::RETRIES, of_attempt(&pair[0])).increment(1);
                }
                if history.stop_reason.is_give_up() && !will_repeat {
                    give_up(history.stop_reason);
                }
            }
            Event::BodyBroke { attempt: (_, attempt) } => {
                let mut labels = of_attempt(attempt);
                labels
                    .extend(attempt.error_kind.map(|kind| Label::new("error.type", kind.as_str())));
                counter!(instruments::BROKEN_BODIES, labels).increment(1);
            }
            Event::OperationFailed { attempt: (_, attempt), next: Ok(_) } => {
                counter!(instruments::RETRIES, of_attempt(attempt)).increment(1);
            }
            Event::OperationFailed { next: Err(reason), .. } => give_up(reason),
            Event::Circuit { state, api, named } => {
                let mut labels = of_api(api);
                // Named partitions would overwrite each other, and their names may be secret.
                if !named {
                    gauge!(instruments::CIRCUIT_STATE, labels.clone()).set(state.severity());
                }
                labels.push(Label::new("state", state.as_str()));
                counter!(instruments::CIRCUIT_CHANGES, labels).increment(1);
            }
        }
    }

    pub(crate) fn waited_for_permits(&self, call: &CallLabels<'_>, wait: Duration) {
        self.descriptions.ensure_given();
        histogram!(instruments::LIMITER_WAIT, self.server(call.server())).record(wait);
    }

    pub(crate) fn refreshed(&self, server: Server<'_>, reason: &'static str, succeeded: bool) {
        self.descriptions.ensure_given();
        let mut labels = self.server(server);
        labels.push(Label::new("reason", reason));
        labels.push(Label::new("result", if succeeded { "success" } else { "failure" }));
        counter!(instruments::TOKEN_REFRESHES, labels).increment(1);
    }

    fn server(&self, server: Server<'_>) -> Vec<Label> {
        let address = server.address().map(|address| self.hosts.admit(address));
        let port = server.port().map(|port| self.ports.admit(&port.to_string()));
        let address = address.map(|address| Label::new("server.address", address));
        address.into_iter().chain(port.map(|port| Label::new("server.port", port))).collect()
    }

    fn call(&self, call: &CallLabels<'_>, methods: &KnownMethods) -> Vec<Label> {
        let make = || {
            let mut labels = self.server(call.server());
            let service = self.services.admit(call.service().unwrap_or_default());
            let operation = self.operations.admit(call.operation().unwrap_or_default());
            labels.extend([Label::new("service", service), Label::new("operation", operation)]);
            labels
        };
        let mut labels = match call.user.shared().filter(|_| call.endpoint().is_none()) {
            Some(shared) => shared.0.get_or_init(make).clone(),
            None => make(),
        };
        let method =
            Label::new("http.request.method", shared_or_other(methods.find(call.method())));
        // It goes before the service and the operation.
        labels.insert(labels.len() - 2, method);
        labels
    }
}

fn record_attempt(mut labels: Vec<Label>, attempt: &Attempt) {
    if attempt.is_hedge {
        counter!(instruments::HEDGES, labels.clone()).increment(1);
    }
    let status = attempt.status.map(|status| status.as_str().to_owned());
    labels.extend(status.map(|status| Label::new("http.response.status_code", status)));
    labels.extend(error_type(attempt).map(|error| Label::new("error.type", error.to_owned())));
    histogram!(instruments::DURATION, labels.clone()).record(attempt.duration);
    counter!(instruments::ATTEMPTS, labels).increment(1);
}

fn shared_or_other(value: Option<&Arc<str>>) -> SharedString {
    value.map_or(OTHER.into(), |value| Arc::clone(value).into())
}

/// The values that one label has taken.
#[derive(Debug, Default)]
struct Values(Lock<HashSet<Arc<str>>>);

impl Values {
    fn admit(&self, value: &str) -> SharedString {
        let mut seen = self.0.lock();
        if seen.len() < MAX_VALUES && !seen.contains(value) {
            seen.insert(value.into());
        }
        shared_or_other(seen.get(value))
    }
}
