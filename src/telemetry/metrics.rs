use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use metrics::{Label, SharedString, counter, gauge, histogram};

use super::{CallLabels, Event};
use crate::report::Attempt;
use crate::util::sync::Lock;

/// The most distinct values of a free-text label, in one `Resilience`.
const MAX_VALUES: usize = 100;
/// OpenTelemetry's name for all other values.
const OTHER: &str = "_OTHER";
const METHODS: [&str; 10] =
    ["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS", "QUERY", "TRACE", "CONNECT"];

#[derive(Debug, Default)]
pub(super) struct Metrics {
    hosts: Values,
    ports: Values,
    apis: Values,
    services: Values,
    operations: Values,
}

impl Metrics {
    pub(super) fn event(&self, call: &CallLabels<'_>, event: Event<'_>) {
        match event {
            Event::Retrying { .. } => counter!("resilience.retries", self.call(call)).increment(1),
            Event::LostRace { .. } => {}
            Event::Stopped { history, .. } => {
                let mut labels = self.call(call);
                for attempt in &history.attempts {
                    record_attempt(labels.clone(), attempt);
                }
                if history.stop_reason.is_give_up() {
                    labels.push(Label::new("stop_reason", history.stop_reason.as_str()));
                    counter!("resilience.give_ups", labels).increment(1);
                }
            }
            Event::Circuit { state, api, named } => {
                let mut labels = self.server(call.host(), call.port());
                // Two APIs at one origin have two circuits.
                labels.extend(api.map(|name| Label::new("api", self.apis.admit(name))));
                // Named partitions would overwrite each other, and their names may be secret.
                if !named {
                    gauge!("resilience.circuit.state", labels.clone()).set(state.severity());
                }
                labels.push(Label::new("state", state.as_str()));
                counter!("resilience.circuit.changes", labels).increment(1);
            }
        }
    }

    pub(super) fn waited_for_turn(&self, call: &CallLabels<'_>, wait: Duration) {
        histogram!("resilience.limiter.wait", self.server(call.host(), call.port())).record(wait);
    }

    pub(super) fn refreshed(
        &self,
        host: &str,
        port: Option<u16>,
        reason: &'static str,
        succeeded: bool,
    ) {
        let mut labels = self.server(host, port);
        labels.push(Label::new("reason", reason));
        labels.push(Label::new("result", if succeeded { "success" } else { "failure" }));
        counter!("resilience.token.refreshes", labels).increment(1);
    }

    fn server(&self, host: &str, port: Option<u16>) -> Vec<Label> {
        vec![
            Label::new("server.address", self.hosts.admit(host)),
            Label::new("server.port", self.ports.admit(&port.unwrap_or_default().to_string())),
        ]
    }

    fn call(&self, call: &CallLabels<'_>) -> Vec<Label> {
        let method = METHODS.into_iter().find(|known| call.method() == known).unwrap_or(OTHER);
        let mut labels = self.server(call.host(), call.port());
        labels.extend([
            Label::new("http.request.method", method),
            Label::new("service", self.services.admit(call.service().unwrap_or_default())),
            Label::new("operation", self.operations.admit(call.operation().unwrap_or_default())),
        ]);
        labels
    }
}

fn record_attempt(mut labels: Vec<Label>, attempt: &Attempt) {
    if attempt.is_hedge {
        counter!("resilience.hedges", labels.clone()).increment(1);
    }
    let status = attempt.status.map(|status| status.as_str().to_owned());
    labels.extend(status.map(|status| Label::new("http.response.status_code", status)));
    labels.extend(attempt.error_kind.map(|kind| Label::new("error.type", kind.as_str())));
    counter!("resilience.attempts", labels.clone()).increment(1);
    histogram!("http.client.request.duration", labels).record(attempt.duration);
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
        seen.get(value).map_or(OTHER.into(), |value| Arc::clone(value).into())
    }
}
