//! What depends on where an attempt goes: its circuit, its token and its signer.

use std::sync::Arc;

use super::plan::Plan;
use crate::auth::{CallTokens, Signer, TokenStore};
use crate::balance::Endpoint;
use crate::breaker::SharedCircuit;

/// The API's own origin, or one of its endpoints, as one call sees it.
#[derive(Default)]
pub(crate) struct Host {
    /// An endpoint's own circuit. Without endpoints, the circuit is in the call's cell.
    circuit: Option<Arc<SharedCircuit>>,
    pub(crate) tokens: Option<CallTokens>,
    pub(crate) signer: Option<Arc<Signer>>,
    /// The endpoint has an `Auth` of its own, so the request's credentials are not meant for it.
    pub(crate) drops_own_credentials: bool,
}

impl Host {
    pub(crate) fn own(plan: &Plan<'_>) -> Self {
        let target = &plan.options.target;
        if target.tokens.is_none() && target.signer.is_none() && plan.options.overrides().is_none()
        {
            return Self::default();
        }
        Self::new(plan, target.tokens.as_deref(), target.signer.as_ref(), false)
    }

    pub(crate) fn at(plan: &Plan<'_>, endpoint: &Endpoint) -> Self {
        let circuit =
            plan.options.target.circuit_at(endpoint, plan.options.partition(), plan.start);
        let (tokens, signer) = (endpoint.tokens.as_deref(), endpoint.signer.as_ref());
        Self { circuit, ..Self::new(plan, tokens, signer, endpoint.drops_own_credentials()) }
    }

    #[inline(never)]
    fn new(
        plan: &Plan<'_>,
        tokens: Option<&TokenStore>,
        signer: Option<&Arc<Signer>>,
        drops_own_credentials: bool,
    ) -> Self {
        let options = &plan.options;
        let headers = plan.request().headers();
        let capacity = plan.settings.max_partitions;
        // A refresher's own calls get no token, and a signer's no signature. They would recurse.
        let tokens = tokens
            .filter(|_| options.overrides().is_none_or(|options| !options.skip_auth))
            .filter(|store| !store.is_refreshing())
            .filter(|store| drops_own_credentials || !store.yields_to(headers));
        let own_signer = options.overrides().and_then(|options| options.signer.as_ref());
        Self {
            circuit: None,
            tokens: tokens.map(|store| store.for_call(options.partition(), capacity, plan.start)),
            drops_own_credentials,
            signer: own_signer.or(signer.filter(|signer| !signer.is_running())).cloned(),
        }
    }

    /// `None` if there is no breaker.
    pub(crate) fn circuit<'a>(&'a self, plan: &'a Plan<'_>) -> Option<&'a Arc<SharedCircuit>> {
        let across_partitions = plan.settings.circuit_breaker.as_ref()?.spans_partitions();
        Some(self.circuit.as_ref().unwrap_or(&plan.cells.spanning(across_partitions).circuit))
    }

    pub(crate) fn has_credentials(&self) -> bool {
        self.tokens.is_some() || self.signer.is_some()
    }

    pub(crate) fn awaits_rotation(&self) -> bool {
        self.own_rotation().is_some()
    }

    pub(crate) fn own_rotation(&self) -> Option<impl Future<Output = ()>> {
        self.tokens.as_ref()?.own_rotation()
    }
}
