//! A call's share of the budget, the circuit and the tokens, and the checks before a retry.
//!
//! [`super::admission`] takes permits from these gates, and [`super::feedback`] settles them.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::Method;
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::Stop;
use super::failover::{self, Failover};
use super::plan::Plan;
use crate::auth::{CallTokens, Signer, TokenStore};
use crate::balance::Endpoint;
use crate::breaker::{CircuitChange, CircuitState, SharedCircuit};
use crate::config::Target;
use crate::limit::Priority;
use crate::report::{ConfigError, Refusal, StopReason};
use crate::retry::{RetryPermit, SharedBudget};
use crate::state::{Latency, Partition, PartitionName};
use crate::telemetry::Event;
use crate::util::hook::Hook;
use crate::util::origin;
use crate::util::secrets::Grade;

/// The shared state that decides whether a call's attempts may be sent.
pub(super) struct Gates<'a> {
    pub(super) plan: &'a Plan<'a>,
    pub(super) budget: Arc<SharedBudget>,
    /// The latency of the API. Outside every API, that of the origin.
    pub(super) latency: Arc<Latency>,
    /// For an API without endpoints. Otherwise it is empty.
    pub(super) own_host: HostGates,
    pub(super) failover: Option<Box<Failover<'a>>>,
}

/// The gates that depend on where an attempt goes.
#[derive(Default)]
pub(super) struct HostGates {
    pub(super) circuit: Option<Arc<SharedCircuit>>,
    pub(super) tokens: Option<CallTokens>,
    pub(super) signer: Option<Arc<Signer>>,
    /// The endpoint has an `Auth` of its own, so the request's credentials are not meant for it.
    pub(super) drops_own_credentials: bool,
}

impl HostGates {
    pub(super) fn at(plan: &Plan<'_>, endpoint: &Endpoint) -> Self {
        let partition = Partition { origin: None, name: plan.options.partition() };
        let circuit = plan.options.target.circuit(&endpoint.state.circuits, partition, plan.start);
        let (tokens, signer) = (endpoint.tokens.as_deref(), endpoint.signer.as_ref());
        Self::new(plan, circuit, tokens, signer, endpoint.drops_own_credentials())
    }

    #[inline]
    fn new(
        plan: &Plan<'_>,
        circuit: Option<Arc<SharedCircuit>>,
        tokens: Option<&TokenStore>,
        signer: Option<&Arc<Signer>>,
        drops_own_credentials: bool,
    ) -> Self {
        let options = &plan.options;
        let headers = plan.request().headers();
        let capacity = plan.settings().api.max_partitions;
        let tokens = tokens
            .filter(|_| options.overrides().is_none_or(|it| !it.skip_auth))
            .filter(|it| !it.is_refreshing() && (drops_own_credentials || !it.yields_to(headers)));
        let own_signer = options.overrides().and_then(|it| it.signer.as_ref());
        Self {
            circuit,
            tokens: tokens.map(|it| it.for_call(options.partition(), capacity, plan.start)),
            drops_own_credentials,
            signer: own_signer.or(signer.filter(|signer| !signer.is_running())).cloned(),
        }
    }

    #[inline]
    pub(super) fn has_credentials(&self) -> bool {
        self.tokens.is_some() || self.signer.is_some()
    }

    #[inline]
    pub(super) fn own_rotation(&self) -> Option<impl Future<Output = ()>> {
        self.tokens.as_ref()?.own_rotation()
    }
}

impl<'a> Gates<'a> {
    #[inline]
    pub(super) fn new(plan: &'a Plan<'a>) -> Self {
        let (target, now) = (&*plan.options.target, plan.start);
        target.with_partition(plan.request().url(), plan.options.partition(), |partition| {
            let (own_host, failover) = match &target.endpoints {
                Some(endpoints) => (HostGates::default(), Some(Failover::new(plan, endpoints))),
                None => {
                    let circuit = target.circuit(&target.tables.circuits, partition, now);
                    let (tokens, signer) = (target.tokens.as_deref(), target.signer.as_ref());
                    (HostGates::new(plan, circuit, tokens, signer, false), None)
                }
            };
            let budget = target.budget(partition, now);
            let latency = target.latency(partition, now);
            Self { plan, budget, latency, own_host, failover }
        })
    }

    /// Checks the call's options, and that they leave it somewhere to go.
    #[inline]
    pub(super) fn start(&self) -> Result<(), ConfigError> {
        self.plan.options.validate()?;
        match (&self.failover, self.plan.options.affinity()) {
            (Some(failover), _) => failover.start(),
            (None, Some(affinity)) => {
                failover::check_without_endpoints(affinity, self.plan.request().url())
            }
            (None, None) => Ok(()),
        }
    }

    pub(super) fn host(&self, endpoint: Option<&Endpoint>) -> &HostGates {
        self.failover
            .as_ref()
            .zip(endpoint)
            .map_or(&self.own_host, |(failover, it)| failover.host(it))
    }

    /// The gates of each place that the call has gone to.
    #[inline]
    pub(super) fn hosts(&self) -> impl Iterator<Item = &HostGates> {
        self.failover.iter().flat_map(|failover| failover.hosts()).chain([&self.own_host])
    }

    /// Waits until each rotating token whose renewal this call has started is stored.
    pub(super) async fn wait_for_rotations(&self) {
        let limit = self.plan.timeouts.wait_limit(Instant::now());
        let stored = join_all(self.hosts().filter_map(HostGates::own_rotation));
        // The call's own result stands either way.
        let _ = timeout_at(limit.at, stored).await;
    }

    /// The request's URL, as it is sent to `endpoint`.
    pub(super) fn url_at(&self, endpoint: Option<&Endpoint>) -> Cow<'a, Url> {
        let url = self.plan.template.request.url();
        match self.failover.as_ref().zip(endpoint) {
            Some((failover, endpoint)) => {
                Cow::Owned(failover.endpoints.rebase(url, &endpoint.name))
            }
            None => Cow::Borrowed(url),
        }
    }

    /// Whether a cache must be kept from sharing this call's response.
    #[inline]
    pub(super) fn isolates_response(&self) -> bool {
        let has_own_credential = || {
            let (request, key) = (self.plan.request(), &self.plan.settings().idempotency_header);
            self.plan.options.partition().is_some()
                && Grade::Suspected.headers(request.headers(), key).next().is_some()
        };
        (self.hosts().any(HostGates::has_credentials) || has_own_credential())
            && self.plan.settings().cache_isolation
            && matches!(*self.plan.request().method(), Method::GET | Method::HEAD)
    }

    /// Whether its request must say so too, for a cache that comes after this middleware.
    #[inline]
    pub(super) fn isolates_request(&self) -> bool {
        self.isolates_response() && self.plan.options.partition().is_some()
    }

    /// Stops the call if a retry after `wait` would be refused, so that it does not wait for
    /// nothing.
    pub(super) fn check_retry(&self, wait: Duration, now: Instant) -> Result<(), Stop> {
        check_kill_switch(&self.plan.current_target())?;
        match self.check_circuit(now) {
            Err(Refusal::CircuitOpen { retry_after }) if retry_after <= wait => {}
            checked => checked?,
        }
        if self.budget.is_spent(&self.plan.settings().api.retry_budget, now) {
            return Err(Stop::Decided(StopReason::BudgetSpent));
        }
        Ok(())
    }

    /// Borrows the budget's credit for a retry, if the call needs one.
    pub(super) async fn borrow_for_retry(&self) -> Result<Option<RetryPermit<'_>>, Stop> {
        let budget = &self.plan.settings().api.retry_budget;
        let now = Instant::now();
        let limit = self.plan.timeouts.wait_limit(now);
        let waiter = self.waiter(now);
        // All credits may be on loan to calls that are waiting for this hook.
        if waiter.demand.priority == Priority::Hook {
            return Ok(None);
        }
        let permit =
            self.budget.borrow(budget, &waiter, |now| self.latest_start(limit, now).at).await;
        permit.map(Some).ok_or(Stop::Decided(StopReason::BudgetSpent))
    }

    #[inline]
    pub(super) fn check_circuit(&self, now: Instant) -> Result<(), Refusal> {
        match (&self.own_host.circuit, &self.failover) {
            (Some(circuit), _) => circuit.check(now).map_err(circuit_open),
            (None, Some(failover)) => failover.unblocked(now).map(drop).map_err(circuit_open),
            (None, None) => Ok(()),
        }
    }

    /// Reports a change of the circuit's state, if there was one.
    #[inline]
    pub(super) fn report_change(&self, change: Option<CircuitState>, endpoint: Option<&Endpoint>) {
        if let Some(state) = change {
            self.emit_circuit_change(state, endpoint);
        }
    }

    #[cold]
    fn emit_circuit_change(&self, state: CircuitState, endpoint: Option<&Endpoint>) {
        let settings = self.plan.settings();
        let spans_all =
            settings.api.circuit_breaker.as_ref().is_some_and(|it| it.spans_partitions());
        let partition =
            self.plan.options.partition().filter(|_| !spans_all).map(PartitionName::as_str);
        let api = settings.api.name.as_deref();
        self.plan.emit_at(endpoint, Event::Circuit { state, api, named: partition.is_some() });
        if let Some(Hook(on_change)) = &settings.api.on_circuit_change {
            let origin = &origin::of(endpoint.map_or(self.plan.request().url(), |it| &it.name.url));
            on_change(&CircuitChange { origin, api, partition, state });
        }
    }
}

#[inline]
pub(super) fn check_kill_switch(target: &Target) -> Result<(), Refusal> {
    if target.settings.kill_switch { Err(Refusal::KillSwitch) } else { Ok(()) }
}

pub(super) fn circuit_open(retry_after: Duration) -> Refusal {
    Refusal::CircuitOpen { retry_after }
}
