//! What a request resolves to: its settings, and the tables that hold its state.

use std::sync::Arc;

use tokio::time::Instant;
use url::Url;

use super::Settings;
use crate::auth::{Signer, TokenStore};
use crate::balance::Endpoints;
use crate::breaker::{CircuitState, SharedCircuit};
#[cfg(feature = "valkey")]
use crate::limit::Quotas;
use crate::limit::{Chain, Demand, Limit, LimitKind, Limiter, Resource};
use crate::report::ConfigError;
use crate::retry::SharedBudget;
use crate::state::{Latency, Partition, PartitionName, Table};
use crate::util::origin;

/// One level of a snapshot: the client, an origin, an API or a route.
#[derive(Clone)]
pub(crate) struct Target {
    /// How many reloads came before its snapshot.
    pub(crate) generation: u64,
    pub(crate) settings: Settings,
    pub(crate) tables: Tables,
    pub(crate) tokens: Option<Arc<TokenStore>>,
    pub(crate) signer: Option<Arc<Signer>>,
    pub(crate) endpoints: Option<Arc<Endpoints>>,
    #[cfg(feature = "valkey")]
    pub(super) quotas: Option<QuotaNames>,
}

/// What the limiters in a target's [`Tables`] are called in the store.
#[cfg(feature = "valkey")]
#[derive(Clone)]
pub(super) struct QuotaNames {
    pub(super) rate: Quotas,
    pub(super) cost: Quotas,
    pub(super) route: Quotas,
}

#[cfg(feature = "valkey")]
impl QuotaNames {
    pub(super) fn all(quotas: Quotas) -> Self {
        Self { rate: quotas.clone(), cost: quotas.clone(), route: quotas }
    }
}

/// State for each partition. Levels that share a kind of state hold the same table, and a reload
/// hands each table on to the next snapshot.
#[derive(Clone, Default)]
pub(crate) struct Tables {
    pub(crate) budgets: Arc<Table<SharedBudget>>,
    pub(crate) circuits: Arc<Table<SharedCircuit>>,
    pub(crate) limiters: Limiters,
    /// By origin alone, since a server is as quick for one tenant as for another.
    pub(crate) latencies: Arc<Table<Latency>>,
    pub(crate) route: Option<Arc<RouteState>>,
}

/// What a route has besides its API's state.
#[derive(Default)]
pub(crate) struct RouteState {
    limiters: Limiters,
    pub(crate) latency: Latency,
}

/// A table for each kind of limit.
#[derive(Clone, Default)]
pub(crate) struct Limiters {
    pub(super) rate: Arc<Table<Limiter>>,
    concurrency: Arc<Table<Limiter>>,
    cost: Arc<Table<Limiter>>,
}

impl Limiters {
    #[inline]
    fn of(&self, limit: &Limit) -> &Table<Limiter> {
        match limit.kind() {
            LimitKind::Rate => &self.rate,
            LimitKind::Concurrency => &self.concurrency,
            LimitKind::Cost => &self.cost,
        }
    }
}

impl Target {
    /// Calls `use_it` with the partition of a call to `url` that gave this `name`.
    #[inline]
    pub(crate) fn with_partition<T>(
        &self,
        url: &Url,
        name: Option<&PartitionName>,
        use_it: impl FnOnce(Partition<'_>) -> T,
    ) -> T {
        let origin = self.settings.api.name.is_none().then(|| origin::of(url));
        use_it(Partition { origin: origin.as_deref(), name })
    }

    #[inline]
    pub(crate) fn budget(&self, partition: Partition<'_>, now: Instant) -> Arc<SharedBudget> {
        let capacity = self.settings.api.max_partitions;
        self.tables.budgets.get_or_insert(partition.key(), capacity, now, || SharedBudget::new(now))
    }

    /// `table` is one of [`Self::circuit_tables`].
    #[inline]
    pub(crate) fn circuit(
        &self,
        table: &Table<SharedCircuit>,
        partition: Partition<'_>,
        now: Instant,
    ) -> Option<Arc<SharedCircuit>> {
        let key = self.circuit_partition(partition)?.key();
        let capacity = self.settings.api.max_partitions;
        Some(table.get_or_insert(key, capacity, now, SharedCircuit::new))
    }

    /// As [`Self::circuit`], but it does not create one.
    pub(crate) fn existing_circuit(
        &self,
        table: &Table<SharedCircuit>,
        partition: Partition<'_>,
    ) -> Option<Arc<SharedCircuit>> {
        table.get(self.circuit_partition(partition)?.key())
    }

    /// One table for each endpoint. Without endpoints, the target's own table.
    pub(crate) fn circuit_tables(&self) -> impl Iterator<Item = &Table<SharedCircuit>> {
        let of_endpoints = self.endpoints.iter().flat_map(|it| &it.list);
        let own = self.endpoints.is_none().then_some(&*self.tables.circuits);
        of_endpoints.map(|endpoint| &endpoint.state.circuits).chain(own)
    }

    /// The state that a call of `partition` would find: the best among its endpoints.
    pub(crate) fn circuit_state(&self, partition: Partition<'_>, now: Instant) -> CircuitState {
        let states = self.circuit_tables().map(|it| self.circuit_state_in(it, partition, now));
        states.min_by_key(|state| state.severity()).unwrap_or(CircuitState::Closed)
    }

    pub(crate) fn circuit_state_in(
        &self,
        table: &Table<SharedCircuit>,
        partition: Partition<'_>,
        now: Instant,
    ) -> CircuitState {
        if self.settings.kill_switch {
            return CircuitState::Open;
        }
        self.existing_circuit(table, partition).map_or(CircuitState::Closed, |it| it.state(now))
    }

    #[inline]
    pub(crate) fn latency(&self, partition: Partition<'_>, now: Instant) -> Arc<Latency> {
        let capacity = self.settings.api.max_partitions;
        self.tables.latencies.get_or_insert(partition.origin, capacity, now, Latency::default)
    }

    #[inline]
    pub(crate) fn has_limits(&self) -> bool {
        !self.settings.api.limits.is_empty() || !self.settings.route_limits.is_empty()
    }

    /// Each limit with its table, in the order in which a call passes them: the route's first.
    #[inline]
    pub(crate) fn limits(&self) -> impl Iterator<Item = (&Limit, &Table<Limiter>)> {
        let of_route = self.settings.route_limits.iter();
        let of_route =
            of_route.filter_map(|it| Some((it, self.tables.route.as_ref()?.limiters.of(it))));
        of_route.chain(self.settings.api.limits.iter().map(|it| (it, self.tables.limiters.of(it))))
    }

    #[inline]
    pub(crate) fn chain(
        &self,
        partition: Partition<'_>,
        demand: Demand,
        resource: Resource<'_>,
        now: Instant,
    ) -> Result<Chain, ConfigError> {
        let mut chain = Chain::default();
        let capacity = self.settings.api.max_partitions;
        for (limit, table) in self.limits().filter(|(limit, _)| limit.applies_to(demand)) {
            limit.check_fit(demand)?;
            let key = partition.spanning(limit.across_partitions).key();
            let limiter = table.get_or_insert(key, capacity, now, || Limiter::new(now));
            #[cfg(feature = "valkey")]
            if limit.is_shared {
                self.quotas_of(limit, table).join(&limiter, limit, self.generation, key, now);
            }
            chain.push(limiter, *limit, resource);
        }
        Ok(chain)
    }

    pub(crate) fn has_shared_limit(&self) -> bool {
        self.limits().any(|(limit, _)| limit.is_shared)
    }

    #[cfg(feature = "valkey")]
    fn quotas_of(&self, limit: &Limit, table: &Table<Limiter>) -> &Quotas {
        let names = self.quotas.as_ref().expect("a shared limit without a store was refused");
        match limit.kind() {
            _ if !std::ptr::eq(table, self.tables.limiters.of(limit)) => &names.route,
            LimitKind::Cost => &names.cost,
            _ => &names.rate,
        }
    }

    /// The tables of a new API at `url`, whose requests have had this target so far. Naming an API
    /// during an incident must not end its pause or close its circuit.
    pub(super) fn fork_tables(&self, url: &Url, now: Instant) -> Tables {
        self.with_partition(url, None, |unnamed| {
            let Limiters { rate, concurrency, cost } = &self.tables.limiters;
            let [rate, concurrency, cost] =
                [rate, concurrency, cost].map(|it| Arc::new(it.fork(unnamed.key(), None, now)));
            Tables {
                budgets: Arc::new(self.tables.budgets.fork(unnamed.key(), None, now)),
                circuits: Arc::new(self.tables.circuits.fork(unnamed.key(), None, now)),
                limiters: Limiters { rate, concurrency, cost },
                ..Tables::default()
            }
        })
    }

    /// The partition whose circuit a call of `partition` uses. `None` if there is no breaker.
    #[inline]
    fn circuit_partition<'p>(&self, partition: Partition<'p>) -> Option<Partition<'p>> {
        Some(partition.spanning(self.settings.api.circuit_breaker.as_ref()?.spans_partitions()))
    }
}
