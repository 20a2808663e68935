//! A call's share of the budget, the circuit and the tokens, and the checks before a retry.
//!
//! [`super::admission`] takes permits from these gates, and [`super::feedback`] settles them.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use tokio::time::Instant;

use super::Stop;
use super::plan::Plan;
use crate::auth::{Signer, TokenCache};
use crate::breaker::{CircuitChange, CircuitState, SharedCircuit};
use crate::config::Target;
use crate::limit::Priority;
use crate::report::{Refusal, StopReason};
use crate::retry::{RetryPermit, SharedBudget};
use crate::state::{Latency, PartitionName};
use crate::telemetry::Event;
use crate::transport::Redirects;
use crate::util::hook::Hook;
use crate::util::origin;

/// The shared state that decides whether a call's attempts may be sent.
pub(super) struct Gates<'a> {
    pub(super) plan: &'a Plan<'a>,
    pub(super) budget: Arc<SharedBudget>,
    pub(super) circuit: Option<Arc<SharedCircuit>>,
    /// That of the API, or else of the origin.
    pub(super) latency: Arc<Latency>,
    pub(super) tokens: Option<Arc<TokenCache>>,
    pub(super) signer: Option<&'a Signer>,
}

impl<'a> Gates<'a> {
    #[inline]
    pub(super) fn new(plan: &'a Plan<'a>) -> Self {
        let (target, request, now) = (&*plan.options.target, plan.request(), plan.start);
        let name = plan.options.partition();
        let (budget, circuit, latency) = target.with_partition(request.url(), name, |partition| {
            (
                target.budget(partition, now),
                target.circuit(partition, now),
                target.latency(partition, now),
            )
        });
        let tokens = target.tokens.as_ref();
        let tokens = tokens.filter(|_| plan.options.overrides().is_none_or(|it| !it.skip_auth));
        let capacity = target.settings.api.max_partitions;
        Self {
            plan,
            budget,
            circuit,
            latency,
            tokens: tokens.and_then(|store| store.cache(request.headers(), name, capacity, now)),
            signer: target.signer.as_deref().filter(|signer| !signer.is_running()),
        }
    }

    /// Whether a cache must be kept from sharing this call's response.
    #[inline]
    pub(super) fn isolates_response(&self) -> bool {
        let has_its_own = || {
            self.plan.options.partition().is_some()
                && Redirects::has_credential(self.plan.request().headers())
        };
        (self.tokens.is_some() || self.signer.is_some() || has_its_own())
            && self.plan.settings().cache_isolation
            && matches!(*self.plan.request().method(), Method::GET | Method::HEAD)
    }

    /// Whether its request must say so too, for a cache that comes after this middleware.
    #[inline]
    pub(super) fn isolates_request(&self) -> bool {
        self.isolates_response() && self.plan.options.partition().is_some()
    }

    /// Stops the call if a retry after `wait` would be refused, so that it does not sleep in vain.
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
        let (budget, now) = (&self.plan.settings().api.retry_budget, Instant::now());
        let (limit, waiter) = (self.plan.timeouts.wait_limit(now), self.waiter(now));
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
        self.circuit.as_ref().map_or(Ok(()), |circuit| circuit.check(now).map_err(circuit_open))
    }

    /// Reports a change of the circuit's state, if there was one.
    #[inline]
    pub(super) fn announce(&self, change: Option<CircuitState>) {
        if let Some(state) = change {
            self.report_circuit(state);
        }
    }

    #[cold]
    fn report_circuit(&self, state: CircuitState) {
        let settings = self.plan.settings();
        let spans_all =
            settings.api.circuit_breaker.as_ref().is_some_and(|it| it.spans_partitions());
        let partition =
            self.plan.options.partition().filter(|_| !spans_all).map(PartitionName::as_str);
        let api = settings.api.name.as_deref();
        self.plan.emit(Event::Circuit { state, api, named: partition.is_some() });
        if let Some(Hook(on_change)) = &settings.api.on_circuit_change {
            let origin = &origin::of(self.plan.request().url());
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
