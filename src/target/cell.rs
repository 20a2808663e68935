//! The state of one partition.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use tokio::time::Instant;

use crate::breaker::SharedCircuit;
use crate::budget::SharedBudget;
use crate::limit::Limiter;
use crate::report::LimitKind;
use crate::state::{Latency, Partition, Retain, Table};

/// All that the calls of one partition share. It holds no settings, so it is valid after a reload.
pub(crate) struct Cell {
    pub(crate) budget: SharedBudget,
    pub(crate) circuit: Arc<SharedCircuit>,
    /// One for each kind of limit, made when a call first meets that kind.
    limiters: [OnceLock<Arc<Limiter>>; LimitKind::ALL.len()],
    /// Only a cell without a name tracks latency, since a server is as quick for one tenant as for
    /// another.
    latency: OnceLock<Box<Latency>>,
}

impl Cell {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            budget: SharedBudget::new(now),
            circuit: SharedCircuit::new().into(),
            limiters: Default::default(),
            latency: OnceLock::new(),
        }
    }

    pub(crate) fn limiter(&self, kind: LimitKind) -> &OnceLock<Arc<Limiter>> {
        &self.limiters[kind as usize]
    }

    /// A copy of what the cell has learned about the server, without the calls that use it, and with
    /// only the limiters of these `kinds`. `None` if a new cell would behave the same.
    pub(crate) fn fork(&self, kinds: &[LimitKind], now: Instant) -> Option<Self> {
        let (budget, circuit) = (self.budget.fork(), self.circuit.fork());
        let has_learned = budget.is_some() || circuit.is_some();
        let copy = Self {
            budget: budget.unwrap_or_else(|| SharedBudget::new(now)),
            circuit: circuit.unwrap_or_else(SharedCircuit::new).into(),
            ..Self::new(now)
        };
        for &kind in kinds {
            if let Some(limiter) = self.limiter(kind).get().and_then(|old| old.fork(now)) {
                copy.limiter(kind).get_or_init(|| limiter.into());
            }
        }
        (has_learned || copy.limiters().next().is_some()).then_some(copy)
    }

    fn limiters(&self) -> impl Iterator<Item = &Arc<Limiter>> {
        self.limiters.iter().filter_map(OnceLock::get)
    }
}

impl Retain for Cell {
    fn must_retain(&self, now: Instant) -> bool {
        self.circuit.must_retain(now) || self.limiters().any(|limiter| limiter.must_retain(now))
    }

    /// A response's body or its `Cost` can hold a limiter after the call has ended.
    fn has_pending_work(&self) -> bool {
        self.limiters().any(|limiter| Arc::strong_count(limiter) > 1)
    }
}

/// The cells of an API, or those of all requests outside every API.
#[derive(Default)]
pub(crate) struct CellTable {
    /// By origin. An API has only one, without a key. They are kept apart from the named cells,
    /// because many tenants must not push out a pause that holds for all of them.
    pub(crate) unnamed: Table<Cell>,
    pub(crate) named: Table<Cell>,
    /// The first unnamed cell that a call has used, with its origin. Most tables have no other, so
    /// most calls find their cell without a lock.
    first: OnceLock<(Option<Box<str>>, Arc<Cell>)>,
}

impl CellTable {
    #[inline]
    pub(crate) fn cells_of(
        &self,
        partition: Partition<'_>,
        capacity: usize,
        now: Instant,
    ) -> Cells<'_> {
        let cell_in =
            |table: &Table<Cell>, key| table.get_or_insert(key, capacity, now, || Cell::new(now));
        let Partition { origin, name } = partition;
        let unnamed = match self
            .first
            .get_or_init(|| (origin.map(Box::from), cell_in(&self.unnamed, origin)))
        {
            (known, cell) if known.as_deref() == origin => Cow::Borrowed(cell),
            _ => Cow::Owned(cell_in(&self.unnamed, origin)),
        };
        let Some(name) = name else { return Cells { own: unnamed, unnamed: None } };
        Cells { own: Cow::Owned(cell_in(&self.named, Some(name.key()))), unnamed: Some(unnamed) }
    }

    pub(crate) fn values(&self) -> Vec<Arc<Cell>> {
        [self.unnamed.values(), self.named.values()].concat()
    }
}

/// The cells that one call uses.
pub(crate) struct Cells<'a> {
    pub(crate) own: Cow<'a, Arc<Cell>>,
    /// The cell of the calls that name no partition, if this call names one.
    unnamed: Option<Cow<'a, Arc<Cell>>>,
}

impl Cells<'_> {
    /// State that spans all partitions is kept in the cell without a name.
    pub(crate) fn spanning(&self, across_partitions: bool) -> &Cell {
        self.unnamed.as_ref().filter(|_| across_partitions).unwrap_or(&self.own)
    }

    pub(crate) fn latency(&self) -> &Latency {
        self.spanning(true).latency.get_or_init(Box::default)
    }
}
