//! The state of one partition.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use tokio::time::Instant;

use super::fork::Ancestors;
use super::wake::Listeners;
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
    pub(crate) listeners: OnceLock<Arc<Listeners>>,
}

impl Cell {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            budget: SharedBudget::new(now),
            circuit: SharedCircuit::new().into(),
            limiters: Default::default(),
            latency: OnceLock::new(),
            listeners: OnceLock::new(),
        }
    }

    pub(crate) fn limiter(&self, kind: LimitKind) -> &OnceLock<Arc<Limiter>> {
        &self.limiters[kind as usize]
    }

    /// A copy of `cell`, with a copy of `rate` as its rate limiter. `None` if there is neither.
    pub(super) fn inherit(
        cell: Option<&Self>,
        rate: Option<Arc<Limiter>>,
        now: Instant,
    ) -> Option<Self> {
        if cell.is_none() && rate.is_none() {
            return None;
        }
        let mut copy = cell.and_then(|cell| cell.fork(now)).unwrap_or_else(|| Self::new(now));
        copy.limiters[LimitKind::Rate as usize] = once(rate.and_then(|rate| rate.fork(now)));
        Some(copy)
    }

    fn limiters(&self) -> impl Iterator<Item = &Arc<Limiter>> {
        self.limiters.iter().filter_map(OnceLock::get)
    }
}

impl Retain for Cell {
    fn must_retain(&self, now: Instant) -> bool {
        self.circuit.must_retain(now) || self.limiters().any(|limiter| limiter.must_retain(now))
    }

    /// A response's body or its `Cost` can hold a limiter or the circuit after the call has ended.
    /// A queued call that a reload has moved here may hold only the listeners.
    fn has_pending_work(&self) -> bool {
        self.limiters().any(|limiter| Arc::strong_count(limiter) > 1)
            || Arc::strong_count(&self.circuit) > 1
            || self.listeners.get().is_some_and(|listeners| Arc::strong_count(listeners) > 1)
    }

    fn fork(&self, now: Instant) -> Option<Self> {
        let (budget, circuit) = (self.budget.fork(), self.circuit.fork());
        let has_learned = budget.is_some() || circuit.is_some();
        let fork = |old: &OnceLock<Arc<Limiter>>| once(old.get().and_then(|old| old.fork(now)));
        let copy = Self {
            budget: budget.unwrap_or_else(|| SharedBudget::new(now)),
            circuit: circuit.unwrap_or_else(SharedCircuit::new).into(),
            limiters: self.limiters.each_ref().map(fork),
            ..Self::new(now)
        };
        (has_learned || copy.limiters().next().is_some()).then_some(copy)
    }
}

fn once(limiter: Option<Limiter>) -> OnceLock<Arc<Limiter>> {
    limiter.map(Arc::new).map(OnceLock::from).unwrap_or_default()
}

/// The cells of an API, or those of all requests outside every API.
#[derive(Default)]
pub(crate) struct CellTable {
    /// By origin. An API has only one, without a key. They are kept apart from the named cells,
    /// because many tenants must not push out a pause that holds for all of them.
    pub(crate) unnamed: Table<Cell>,
    pub(crate) named: Arc<Table<Cell>>,
    pub(crate) ancestors: Ancestors,
    /// The first unnamed cell that a call has used, with its origin. Most tables have no other, so
    /// most calls find their cell without a lock.
    first: OnceLock<(Option<Box<str>>, Arc<Cell>)>,
}

impl CellTable {
    pub(crate) fn descending_from(ancestors: Ancestors) -> Self {
        Self { ancestors, ..Self::default() }
    }

    #[inline]
    pub(crate) fn cells_of(
        &self,
        partition: Partition<'_>,
        capacity: usize,
        now: Instant,
    ) -> Cells<'_> {
        let Partition { origin, name } = partition;
        let of_origin = || self.unnamed.get_or_insert(origin, capacity, now, || Cell::new(now));
        let unnamed = match self.first.get_or_init(|| (origin.map(Box::from), of_origin())) {
            (known, cell) if known.as_deref() == origin => Cow::Borrowed(cell),
            _ => Cow::Owned(of_origin()),
        };
        let Some(name) = name else { return Cells { own: unnamed, unnamed: None } };
        let new = || self.ancestors.cell(name.key(), now).unwrap_or_else(|| Cell::new(now));
        let own = self.named.get_or_insert(Some(name.key()), capacity, now, new);
        Cells { own: Cow::Owned(own), unnamed: Some(unnamed) }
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
