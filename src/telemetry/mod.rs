//! Logs and metrics.
//!
//! Secrets stay out by construction: a request is seen only through a [`CallLabels`], and no header, body
//! or error is handed in at all.

mod labels;
mod log;
#[cfg(feature = "metrics")]
mod metrics;

use std::time::Duration;

pub(crate) use self::labels::CallLabels;
use crate::breaker::CircuitState;
use crate::report::{Attempt, History};
use crate::util::origin::Origin;

/// Something that happened in a call. An attempt comes with the number of those before it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Event<'a> {
    /// An attempt ended and was followed by a resend, after `wait`.
    Retrying { attempt: (usize, &'a Attempt), wait: Duration },
    /// An attempt ended, and another that raced it counts instead.
    LostRace { attempt: (usize, &'a Attempt) },
    /// The call ended. `attempt` is the last that counted.
    Stopped { attempt: Option<(usize, &'a Attempt)>, history: &'a History, is_write: bool },
    /// A circuit changed state. It is `named` if it belongs to a named partition.
    #[cfg_attr(not(feature = "metrics"), expect(dead_code))]
    Circuit { state: CircuitState, api: Option<&'a str>, named: bool },
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Telemetry {
    #[cfg(feature = "metrics")]
    metrics: std::sync::Arc<metrics::Metrics>,
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
impl Telemetry {
    pub(crate) fn emit(&self, call: &CallLabels<'_>, event: Event<'_>) {
        log::event(call, event);
        #[cfg(feature = "metrics")]
        self.metrics.event(call, event);
    }

    pub(crate) fn waited_for_turn(&self, call: &CallLabels<'_>, wait: Duration) {
        #[cfg(feature = "metrics")]
        self.metrics.waited_for_turn(call, wait);
    }

    pub(crate) fn reloaded(&self, apis: usize) {
        log::reloaded(apis);
    }

    pub(crate) fn refreshed(
        &self,
        origin: &Origin,
        reason: &'static str,
        succeeded: bool,
        duration: Duration,
    ) {
        let Origin::Valid(origin) = origin else {
            return;
        };
        let (host, port) = (origin.host_str().unwrap_or_default(), origin.port_or_known_default());
        log::refreshed(host, port, reason, succeeded, duration);
        #[cfg(feature = "metrics")]
        self.metrics.refreshed(host, port, reason, succeeded);
    }
}
