//! Logs and metrics.
//!
//! Secrets cannot be logged by mistake: this module sees a request only through [`CallLabels`], and
//! is never given a header, a body or a user's error.

mod conventions;
#[cfg(feature = "metrics")]
mod instruments;
mod labels;
mod log;
#[cfg(feature = "metrics")]
mod metrics;
mod reporter;

use std::time::Duration;

use self::conventions::{KnownMethods, Server};
pub(crate) use self::labels::{CallLabels, SharedLabels, UserLabels};
pub(crate) use self::log::{partitions_full, refresh_token_not_stored, reloaded};
pub(crate) use self::reporter::Reporter;
use crate::report::{Attempt, CircuitState, History, StopReason};
use crate::util::origin::Origin;

/// Something that happened in a call. Each attempt comes with its index in the call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Event<'a> {
    /// An attempt failed, and the call will send again after `wait`.
    Retrying { attempt: (usize, &'a Attempt), wait: Duration },
    /// An attempt ended, but the result of the attempt that raced it is used.
    LostRace { attempt: (usize, &'a Attempt) },
    /// The call ended. `attempt` is the last one whose result was used. `will_repeat` says that the
    /// outbox will try again, so this is no give-up.
    Stopped {
        attempt: Option<(usize, &'a Attempt)>,
        history: &'a History,
        is_write: bool,
        will_repeat: bool,
    },
    /// The attempt's body broke after the call had returned.
    BodyBroke { attempt: (usize, &'a Attempt) },
    /// An operation failed after this attempt. It is run again after a wait, or stops for a reason.
    OperationFailed { attempt: (usize, &'a Attempt), next: Result<Duration, StopReason> },
    /// A circuit changed state. `named` is true if it belongs to a named partition.
    #[cfg_attr(not(feature = "metrics"), expect(dead_code))]
    Circuit { state: CircuitState, api: Option<&'a str>, named: bool },
    /// An endpoint was ejected or restored.
    #[cfg_attr(not(feature = "metrics"), expect(dead_code))]
    Endpoint { is_left_out: bool, api: Option<&'a str> },
    /// An endpoint was skipped, since the request has credentials that may not go there.
    EndpointNotAllowed,
}

#[derive(Clone, Debug)]
pub(crate) struct Telemetry {
    methods: KnownMethods,
    #[cfg(feature = "metrics")]
    metrics: std::sync::Arc<metrics::Metrics>,
}

impl Default for Telemetry {
    fn default() -> Self {
        Self {
            methods: KnownMethods::from_env(),
            #[cfg(feature = "metrics")]
            metrics: Default::default(),
        }
    }
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
impl Telemetry {
    pub(crate) fn emit(&self, call: &CallLabels<'_>, event: Event<'_>) {
        log::event(call, &self.methods, event);
        #[cfg(feature = "metrics")]
        self.metrics.event(call, &self.methods, event);
    }

    pub(crate) fn waited_for_permits(&self, call: &CallLabels<'_>, wait: Duration) {
        #[cfg(feature = "metrics")]
        self.metrics.waited_for_permits(call, wait);
    }

    /// Reports a token refresh. A failure has an explanation only if this crate wrote its text.
    pub(crate) fn refreshed(
        &self,
        origin: &Origin,
        reason: &'static str,
        outcome: Result<(), Option<&str>>,
        duration: Duration,
    ) {
        let Origin::Valid(origin) = origin else { return };
        let server = Server::of(origin);
        log::refreshed(server, reason, outcome, duration);
        #[cfg(feature = "metrics")]
        self.metrics.refreshed(server, reason, outcome.is_ok());
    }
}
