//! The state that a new level starts with, when a reload moves requests to it.
//!
//! The level starts with a copy of the state that those requests had. Naming an API or limiting
//! an origin during an incident must not end a pause or close a circuit.
//!
//! A named partition is copied only when it first calls at the new level. Otherwise a reload would
//! take time and memory for each tenant in each new API.

use std::iter;
use std::sync::Arc;

use tokio::time::Instant;
use url::Url;

use super::cell::{Cell, CellTable};
use super::level::Target;
use crate::limit::Limiter;
use crate::report::LimitKind::Rate;
use crate::state::{Past, Retain, Table};

/// An ancestor's table stays in memory, so an API inherits through this many levels at most.
const MAX_ANCESTORS: usize = 16;

/// The levels that served an API's requests before the API existed. The latest is first.
#[derive(Default)]
pub(crate) struct Ancestors(Vec<Arc<Ancestor>>);

struct Ancestor {
    cells: Past<Cell>,
    /// Under `rate_limit_for`, the rate limiters in use are not those in the cells.
    origin: Option<(Past<Limiter>, Arc<OriginLimiters>)>,
}

impl Ancestors {
    /// The cell that a named partition starts with, if an ancestor had a cell for it.
    #[cold]
    pub(crate) fn cell(&self, key: &str, now: Instant) -> Option<Cell> {
        self.0.iter().find_map(|ancestor| {
            let cell = ancestor.cells.get(key);
            let rate = match &ancestor.origin {
                Some((past, limiters)) => past.get(key).or_else(|| limiters.inherited(key)),
                None => rate_limiter_of(cell.as_deref()),
            };
            Cell::inherit(cell.as_deref(), rate, now)
        })
    }
}

/// The cells of a new API at `url`. `old` is the target that its requests had until now.
pub(crate) fn cells_for_api(old: &Target, url: &Url, now: Instant) -> CellTable {
    let limiters = old.origin_limiters.as_ref();
    let parent = Arc::new(Ancestor {
        cells: Past::of(&old.cells.named),
        origin: limiters.map(|limiters| (Past::of(&limiters.table), Arc::clone(limiters))),
    });
    let ancestors = iter::once(parent).chain(old.cells.ancestors.0.iter().cloned());
    let new = CellTable::descending_from(Ancestors(ancestors.take(MAX_ANCESTORS).collect()));

    let origin = old.origin_key(url);
    let cell = old.cells.unnamed.get(origin.as_deref());
    let rate = match limiters {
        Some(limiters) => limiters.table.get(origin.as_deref()),
        None => rate_limiter_of(cell.as_deref()),
    };
    put(&new.unnamed, None, Cell::inherit(cell.as_deref(), rate, now), now);
    new
}

/// The limiters of a `rate_limit_for`. They are not in the cells, because a named partition has one
/// cell for all origins.
pub(crate) struct OriginLimiters {
    pub(crate) table: Arc<Table<Limiter>>,
    earlier_cells: Past<Cell>,
}

impl OriginLimiters {
    /// The limiters of an origin whose state has been in `cells` until now.
    pub(crate) fn new(cells: &CellTable, origin: &str, now: Instant) -> Self {
        let (table, origin) = (Arc::default(), Some(origin));
        let old = rate_limiter_of(cells.unnamed.get(origin).as_deref());
        put(&table, origin, old.and_then(|old| old.fork(now)), now);
        Self { table, earlier_cells: Past::of(&cells.named) }
    }

    /// The limiter that the named partition with this `key` had before.
    #[cold]
    pub(crate) fn inherited(&self, key: &str) -> Option<Arc<Limiter>> {
        rate_limiter_of(self.earlier_cells.get(key).as_deref())
    }
}

fn rate_limiter_of(cell: Option<&Cell>) -> Option<Arc<Limiter>> {
    cell?.limiter(Rate).get().cloned()
}

fn put<T: Retain>(table: &Table<T>, key: Option<&str>, copy: Option<T>, now: Instant) {
    if let Some(copy) = copy {
        table.get_or_insert(key, usize::MAX, now, || copy);
    }
}
