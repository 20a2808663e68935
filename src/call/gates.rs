//! The circuit, the tokens and the endpoints that apply to a call, and the checks before a retry.
//!
//! [`super::admit`] takes permits from these gates, and [`super::settle`] tells them the result.

use std::borrow::Cow;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use http::Method;
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::failover::{self, Failover};
use super::host::Host;
use super::plan::Plan;
use crate::balance::Endpoint;
use crate::breaker::{CircuitBreaker, CircuitChange};
use crate::config::CallOptions;
use crate::report::{CircuitState, ConfigError, Refusal};
use crate::state::PartitionName;
use crate::target::Target;
use crate::telemetry::Event;
use crate::util::hook::Hook;
use crate::util::origin;
use crate::util::secrets::Grade;

/// The shared state that decides whether a call's attempts may be sent.
pub(crate) struct Gates<'a> {
    pub(crate) plan: &'a Plan<'a>,
    /// Where the call goes if its API has no endpoints. Otherwise it is empty.
    pub(crate) own_host: Host,
    pub(crate) failover: Option<Box<Failover<'a>>>,
}

impl<'a> Gates<'a> {
    pub(crate) fn new(plan: &'a Plan<'a>) -> Self {
        let (own_host, failover) = match &plan.options.target.endpoints {
            Some(endpoints) => (Host::default(), Some(Failover::new(plan, endpoints))),
            None => (Host::own(plan), None),
        };
        Self { plan, own_host, failover }
    }

    /// Checks the call's options, and that they leave it somewhere to go.
    pub(crate) fn check_options(&self) -> Result<(), Box<ConfigError>> {
        if self.plan.options.overrides().is_some() || self.failover.is_some() {
            self.check_given_options()?;
        }
        Ok(())
    }

    #[inline(never)]
    fn check_given_options(&self) -> Result<(), ConfigError> {
        if let Some(checkpoint) = self.plan.options.checkpoint() {
            let own = self.plan.settings;
            checkpoint
                .entered(&self.plan.options.target.settings, own.deadline.or(own.read_timeout));
        }
        self.plan.options.overrides().map_or(Ok(()), CallOptions::validate)?;
        match (&self.failover, self.plan.options.affinity()) {
            (Some(failover), _) => failover.start(),
            (None, Some(affinity)) => {
                failover::check_without_endpoints(affinity, self.plan.request().url())
            }
            (None, None) => Ok(()),
        }
    }

    pub(crate) fn host(&self, endpoint: Option<&Endpoint>) -> &Host {
        let placed = self.failover.as_ref().zip(endpoint);
        placed.map_or(&self.own_host, |(failover, endpoint)| failover.host(endpoint))
    }

    /// Whether `test` is true of any host that the call has gone to.
    pub(crate) fn any_host(&self, test: fn(&Host) -> bool) -> bool {
        match &self.failover {
            Some(failover) => failover.any_host(test),
            None => test(&self.own_host),
        }
    }

    /// Waits until each rotating token whose renewal this call has started is stored.
    #[cold]
    pub(crate) fn wait_for_rotations(&self) -> BoxFuture<'_, ()> {
        let limit = self.plan.timeouts.wait_limit(Instant::now());
        let hosts = self.failover.iter().flat_map(|failover| failover.hosts());
        let stored = join_all(hosts.chain([&self.own_host]).filter_map(Host::own_rotation));
        // The call's own result stands either way.
        Box::pin(timeout_at(limit.at, stored).map(drop))
    }

    /// The request's URL, as it is sent to `endpoint`.
    pub(crate) fn url_at(&self, endpoint: Option<&Endpoint>) -> Cow<'a, Url> {
        let url = self.plan.template.request.url();
        match self.failover.as_ref().zip(endpoint) {
            Some((failover, at)) => Cow::Owned(failover.endpoints.rebase(url, &at.name)),
            None => Cow::Borrowed(url),
        }
    }

    /// Whether a cache must be kept from sharing this call's response.
    pub(crate) fn isolates_response(&self) -> bool {
        let is_named = self.plan.options.partition().is_some();
        (self.any_host(Host::has_credentials) || (is_named && self.has_own_credential()))
            && self.plan.settings.cache_isolation
            && matches!(*self.plan.request().method(), Method::GET | Method::HEAD)
    }

    #[inline(never)]
    fn has_own_credential(&self) -> bool {
        let (request, key) = (self.plan.request(), &self.plan.settings.idempotency_header);
        Grade::Suspected.headers(request.headers(), key).next().is_some()
    }

    /// Whether the request must forbid caching too, for a cache that comes after this middleware.
    pub(crate) fn isolates_request(&self) -> bool {
        self.plan.options.partition().is_some() && self.isolates_response()
    }

    /// Fails if a retry after `wait` would be refused, so that the call does not wait in vain.
    pub(crate) fn check_retry(&self, wait: Duration, now: Instant) -> Result<(), Refusal> {
        self.plan.current_target().check_kill_switch()?;
        match self.check_circuit(now) {
            Err(Refusal::CircuitOpen { retry_after }) if retry_after <= wait => Ok(()),
            checked => checked,
        }
    }

    #[inline(never)]
    pub(crate) fn check_circuit(&self, now: Instant) -> Result<(), Refusal> {
        let checked = match &self.failover {
            Some(failover) => failover.unblocked(now).map(drop),
            None => self.own_host.circuit(self.plan).map_or(Ok(()), |circuit| circuit.check(now)),
        };
        checked.map_err(Refusal::circuit_open)
    }

    /// Reports a change of the circuit's state, if there was one.
    pub(crate) fn report_circuit(&self, change: Option<CircuitState>, endpoint: Option<&Endpoint>) {
        if let Some(state) = change {
            let plan = self.plan;
            let url = endpoint.map_or(plan.request().url(), |at| &at.name.url);
            let emit = |event: Event<'_>| plan.emit_at(endpoint, event);
            announce_circuit(state, &plan.options.target, plan.options.partition(), url, emit);
        }
    }
}

/// Reports the new state of a circuit to the log and to the user's hook.
#[cold]
pub(crate) fn announce_circuit(
    state: CircuitState,
    target: &Target,
    partition: Option<&PartitionName>,
    url: &Url,
    emit: impl FnOnce(Event<'_>),
) {
    let (settings, api) = (&target.settings, target.api_name.as_deref());
    let spans_all = settings.circuit_breaker.as_ref().is_some_and(CircuitBreaker::spans_partitions);
    let partition = partition.filter(|_| !spans_all).map(PartitionName::as_str);
    emit(Event::Circuit { state, api, named: partition.is_some() });
    if let Some(Hook(on_change)) = &settings.on_circuit_change {
        on_change(&CircuitChange { origin: &origin::of(url), api, partition, state });
    }
}
