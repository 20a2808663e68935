//! What a request resolves to: its settings, and the tables that hold its state.

use std::sync::Arc;

use tokio::time::Instant;
use url::Url;

use super::Settings;
use crate::auth::{Signer, TokenStore};
use crate::breaker::{CircuitState, SharedCircuit};
use crate::limit::{Limit, Limiter, RateGate, RateGates};
use crate::retry::SharedBudget;
use crate::state::{Partition, PartitionName, Table};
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
}

/// State for each partition. Levels that share a kind of state hold the same table, and a reload
/// hands each table on to the next snapshot.
#[derive(Clone, Default)]
pub(crate) struct Tables {
    pub(crate) budgets: Arc<Table<SharedBudget>>,
    pub(crate) circuits: Arc<Table<SharedCircuit>>,
    pub(crate) limiters: Arc<Table<Limiter>>,
    /// Used only by a route.
    pub(crate) route_limiters: Arc<Table<Limiter>>,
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

    #[inline]
    pub(crate) fn circuit(
        &self,
        partition: Partition<'_>,
        now: Instant,
    ) -> Option<Arc<SharedCircuit>> {
        let (key, capacity) =
            (self.circuit_partition(partition)?.key(), self.settings.api.max_partitions);
        Some(self.tables.circuits.get_or_insert(key, capacity, now, SharedCircuit::new))
    }

    /// The state that a call of `partition` would find, without making a circuit for it.
    pub(crate) fn circuit_state(&self, partition: Partition<'_>, now: Instant) -> CircuitState {
        if self.settings.kill_switch {
            return CircuitState::Open;
        }
        let circuit =
            self.circuit_partition(partition).and_then(|it| self.tables.circuits.get(it.key()));
        circuit.map_or(CircuitState::Closed, |circuit| circuit.state(now))
    }

    #[inline]
    pub(crate) fn has_rate_limit(&self) -> bool {
        self.settings.api.rate_limit.is_some() || self.settings.route_limit.is_some()
    }

    #[inline]
    pub(crate) fn rate_gates(&self, partition: Partition<'_>, now: Instant) -> RateGates {
        let gate = |&limit: &Limit, table: &Table<Limiter>| {
            let key = partition.spanning(limit.across_partitions).key();
            let capacity = self.settings.api.max_partitions;
            RateGate {
                limiter: table.get_or_insert(key, capacity, now, || Limiter::new(now)),
                limit,
            }
        };
        RateGates {
            route: self
                .settings
                .route_limit
                .as_deref()
                .map(|it| gate(it, &self.tables.route_limiters)),
            api: self.settings.api.rate_limit.as_ref().map(|it| gate(it, &self.tables.limiters)),
        }
    }

    /// The tables of a new API at `url`, whose requests have had this target so far. Naming an API
    /// during an incident must not end its pause or close its circuit.
    pub(super) fn fork_tables(&self, url: &Url, now: Instant) -> Tables {
        self.with_partition(url, None, |unnamed| Tables {
            budgets: Arc::new(self.tables.budgets.fork(unnamed.key(), None, now)),
            circuits: Arc::new(self.tables.circuits.fork(unnamed.key(), None, now)),
            limiters: Arc::new(self.tables.limiters.fork(unnamed.key(), None, now)),
            route_limiters: Arc::default(),
        })
    }

    /// The partition whose circuit a call of `partition` uses. `None` if there is no breaker.
    #[inline]
    fn circuit_partition<'p>(&self, partition: Partition<'p>) -> Option<Partition<'p>> {
        Some(partition.spanning(self.settings.api.circuit_breaker.as_ref()?.spans_partitions()))
    }
}
