//! What a request resolves to: its settings, and the table that holds its state.

use std::borrow::Cow;
use std::sync::Arc;

use tokio::time::Instant;
use url::Url;

use super::cell::{Cell, CellTable, Cells};
use super::fork::OriginLimiters;
use crate::auth::{Signer, TokenStore};
use crate::balance::{Endpoint, Endpoints};
use crate::breaker::SharedCircuit;
use crate::config::{Layer, Settings};
use crate::limit::{Chain, Demand, Limit, Limiter, Quotas, Resource};
use crate::report::{CircuitState, ConfigError, LimitKind, Refusal};
use crate::state::{Latency, Partition, PartitionName, Retain, Table};
use crate::telemetry::SharedLabels;
use crate::util::origin;

/// One level of a snapshot: the client, an origin, an API or a route.
#[derive(Clone)]
pub(crate) struct Target {
    /// How many reloads came before its snapshot.
    pub(crate) generation: u64,
    pub(crate) settings: Settings,
    /// What the levels have set, without the defaults.
    pub(crate) given: Arc<Layer>,
    /// In the order in which a call passes them: the route's first.
    pub(crate) limits: Arc<[Limit]>,
    pub(crate) api_name: Option<Arc<str>>,
    pub(crate) route: Option<RouteTarget>,
    /// The origin is one of `propagate_to`.
    pub(crate) is_peer: bool,
    /// An API and its routes have one table. All other requests share the client's.
    pub(crate) cells: Arc<CellTable>,
    pub(crate) origin_limiters: Option<Arc<OriginLimiters>>,
    /// `None` for the client's own target, whose calls go to any server.
    pub(crate) labels: Option<SharedLabels>,
    pub(crate) tokens: Option<Arc<TokenStore>>,
    pub(crate) signer: Option<Arc<Signer>>,
    pub(crate) endpoints: Option<Arc<Endpoints>>,
    pub(crate) quotas: Option<Quotas>,
}

#[derive(Clone)]
pub(crate) struct RouteTarget {
    pub(crate) name: Option<Arc<str>>,
    pub(crate) pattern: Arc<str>,
    pub(crate) state: Arc<RouteState>,
}

/// What a route has besides its API's cells.
#[derive(Default)]
pub(crate) struct RouteState {
    limiters: [Table<Limiter>; LimitKind::ALL.len()],
    pub(crate) latency: Latency,
}

impl Target {
    /// The key of the unnamed partition for a call to `url`. An API has only one, which has no key.
    #[inline]
    pub(crate) fn origin_key<'u>(&self, url: &'u Url) -> Option<Cow<'u, str>> {
        self.api_name.is_none().then(|| origin::of(url))
    }

    #[inline]
    pub(crate) fn cells_of(
        &self,
        url: &Url,
        name: Option<&PartitionName>,
        now: Instant,
    ) -> Cells<'_> {
        let capacity = self.settings.max_partitions;
        let origin = self.origin_key(url);
        self.cells.cells_of(Partition { origin: origin.as_deref(), name }, capacity, now)
    }

    pub(crate) fn check_kill_switch(&self) -> Result<(), Refusal> {
        if self.settings.kill_switch { Err(Refusal::KillSwitch) } else { Ok(()) }
    }

    /// The circuit at `endpoint` for the partition `name`, if there is a breaker.
    pub(crate) fn circuit_at(
        &self,
        endpoint: &Endpoint,
        name: Option<&PartitionName>,
        now: Instant,
    ) -> Option<Arc<SharedCircuit>> {
        let (key, capacity) = (self.circuit_key(name)?, self.settings.max_partitions);
        Some(endpoint.state.circuits.get_or_insert(key, capacity, now, SharedCircuit::new))
    }

    /// As [`Self::circuit_at`], but it does not create one.
    pub(crate) fn existing_circuit_at(
        &self,
        endpoint: &Endpoint,
        name: Option<&PartitionName>,
    ) -> Option<Arc<SharedCircuit>> {
        endpoint.state.circuits.get(self.circuit_key(name)?)
    }

    /// The key of a partition's circuit in an endpoint's table, or `None` if there is no breaker.
    fn circuit_key<'n>(&self, name: Option<&'n PartitionName>) -> Option<Option<&'n str>> {
        let across_partitions = self.settings.circuit_breaker.as_ref()?.spans_partitions();
        Some(Partition { origin: None, name }.spanning(across_partitions).key())
    }

    /// The circuit state for a call to `origin` that names no partition. If the API has endpoints,
    /// it is the best state of their circuits.
    pub(crate) fn circuit_state(&self, origin: Option<&str>, now: Instant) -> CircuitState {
        let Some(endpoints) = &self.endpoints else {
            let cell = self.cells.unnamed.get(origin);
            return self.state_of(cell.as_ref().map(|cell| &*cell.circuit), now);
        };
        let states = endpoints.list.iter().map(|endpoint| self.circuit_state_at(endpoint, now));
        states.min_by_key(|state| state.severity()).unwrap_or(CircuitState::Closed)
    }

    pub(crate) fn circuit_state_at(&self, endpoint: &Endpoint, now: Instant) -> CircuitState {
        self.state_of(endpoint.state.circuits.get(None).as_deref(), now)
    }

    /// A circuit keeps its state while the breaker is off, but that state holds no call back.
    fn state_of(&self, circuit: Option<&SharedCircuit>, now: Instant) -> CircuitState {
        match circuit {
            _ if self.settings.kill_switch => CircuitState::Open,
            Some(circuit) if self.settings.circuit_breaker.is_some() => circuit.state(now),
            _ => CircuitState::Closed,
        }
    }

    /// The limiters that a call must pass. `cells` must be the cells of `partition`.
    #[inline]
    pub(crate) fn chain(
        &self,
        cells: &Cells<'_>,
        partition: Partition<'_>,
        demand: Demand,
        resource: Resource<'_>,
        now: Instant,
    ) -> Result<Chain, ConfigError> {
        let mut chain = Chain::default();
        for limit in self.limits.iter().filter(|limit| limit.applies_to(demand)) {
            limit.check_fit(demand)?;
            let key = partition.spanning(limit.across_partitions).key();
            let new = || Limiter::new(limit.kind(), now);
            let limiter = match self.table_of(limit) {
                Some(table) => {
                    let inherited = || self.origin_limiters.as_ref()?.inherited(key?)?.fork(now);
                    let capacity = self.settings.max_partitions;
                    table.get_or_insert(key, capacity, now, || inherited().unwrap_or_else(new))
                }
                None => {
                    let cell = cells.spanning(limit.across_partitions);
                    Arc::clone(cell.limiter(limit.kind()).get_or_init(|| new().into()))
                }
            };
            if limit.is_shared {
                let quotas = self.quotas.as_ref().expect("sharing without a store was refused");
                quotas.join(&limiter, limit, self.generation, key, now);
            }
            chain.push(limiter, *limit, resource);
        }
        Ok(chain)
    }

    /// The limiters of `limit` in all partitions.
    pub(crate) fn limiters_of(&self, limit: &Limit) -> Vec<Arc<Limiter>> {
        let in_cell = |cell: Arc<Cell>| cell.limiter(limit.kind()).get().cloned();
        let in_cells = || self.cells.values().into_iter().filter_map(in_cell).collect();
        self.table_of(limit).map_or_else(in_cells, Table::values)
    }

    /// The table of a limit whose limiters are not in the cells.
    fn table_of(&self, limit: &Limit) -> Option<&Table<Limiter>> {
        match &self.route {
            Some(route) if limit.is_of_route => Some(&route.state.limiters[limit.kind() as usize]),
            _ if limit.kind() == LimitKind::Rate => Some(&self.origin_limiters.as_ref()?.table),
            _ => None,
        }
    }
}
