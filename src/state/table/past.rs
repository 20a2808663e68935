//! A table as it was at one moment, without a copy of the table. After a reload, a new API or route
//! takes each partition's state from such a past, at that partition's first call.
//!
//! An entry that has not been looked up since is still as it was. Any other was copied just before
//! that look-up. An entry has room for one such copy, so memory does not grow with the number of
//! pasts. An older past may therefore see the entry as it was at a newer one.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Entry, Retain, Table};

pub(crate) struct Past<T> {
    table: Arc<Table<T>>,
    lookups: u64,
}

impl<T> Past<T> {
    pub(crate) fn of(table: &Arc<Table<T>>) -> Self {
        let inner = &mut *table.inner.lock();
        inner.last_past = inner.lookups;
        Self { table: Arc::clone(table), lookups: inner.lookups }
    }

    /// The state that `key` had, unless it has been evicted or was not worth a copy.
    pub(crate) fn get(&self, key: &str) -> Option<Arc<T>> {
        let inner = self.table.inner.lock();
        let entry = inner.entries.get(key).filter(|entry| entry.first_lookup <= self.lookups)?;
        let is_unchanged = entry.last_lookup <= self.lookups;
        if is_unchanged { Some(Arc::clone(&entry.state)) } else { entry.earlier.clone() }
    }
}

impl<T: Retain> Entry<T> {
    #[cold]
    pub(super) fn save_for_past(&mut self, now: Instant) {
        self.earlier = self.state.fork(now).map(Arc::new);
    }
}
