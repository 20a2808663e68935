//! The state that a new level starts with, when a reload moves requests to it.
//!
//! It starts with a copy of what those requests have used so far. Naming an API or limiting an
//! origin during an incident must not end a pause or close a circuit.

use std::sync::Arc;

use tokio::time::Instant;
use url::Url;

use super::cell::{Cell, CellTable};
use super::level::Target;
use crate::limit::Limiter;
use crate::report::LimitKind;
use crate::state::{Retain, Table};

/// The cells of a new API at `url`, whose requests have had the `old` target.
pub(crate) fn cells_for_api(old: &Target, url: &Url, now: Instant) -> CellTable {
    let origin = old.origin_key(url);
    let (origin, new) = (origin.as_deref(), CellTable::default());
    // Under `rate_limit_for`, the rate limiters in use are not those in the cells.
    let kinds = match old.origin_limiters {
        Some(_) => &[LimitKind::Cost, LimitKind::Concurrency][..],
        None => &LimitKind::ALL,
    };
    let copy = |cell: &Cell| cell.fork(kinds, now);
    put(&new.unnamed, None, old.cells.unnamed.get(origin).as_deref().and_then(copy), now);
    for (name, cell) in old.cells.named.named_entries() {
        put(&new.named, Some(&name), copy(&cell), now);
    }

    let Some(limiters) = &old.origin_limiters else { return new };
    let add = |table: &Table<Cell>, key: Option<&str>, limiter: Option<Arc<Limiter>>| {
        if let Some(copy) = limiter.and_then(|limiter| limiter.fork(now)) {
            let cell = table.get_or_insert(key, usize::MAX, now, || Cell::new(now));
            cell.limiter(LimitKind::Rate).get_or_init(|| copy.into());
        }
    };
    add(&new.unnamed, None, limiters.get(origin));
    for (name, limiter) in limiters.named_entries() {
        add(&new.named, Some(&name), Some(limiter));
    }
    new
}

/// The limiters of a new `rate_limit_for`, for an `origin` that has used these `cells`.
pub(crate) fn limiters_for_origin(cells: &CellTable, origin: &str, now: Instant) -> Table<Limiter> {
    let new = Table::default();
    let copy = |cell: &Cell| cell.limiter(LimitKind::Rate).get()?.fork(now);
    put(&new, Some(origin), cells.unnamed.get(Some(origin)).as_deref().and_then(copy), now);
    for (name, cell) in cells.named.named_entries() {
        put(&new, Some(&name), copy(&cell), now);
    }
    new
}

fn put<T: Retain>(table: &Table<T>, key: Option<&str>, copy: Option<T>, now: Instant) {
    if let Some(copy) = copy {
        table.get_or_insert(key, usize::MAX, now, || copy);
    }
}
