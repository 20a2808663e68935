//! A bounded table of per-partition state that prunes itself.
//!
//! A full table drops its least recently used entries in one sweep, so that a look-up needs no
//! list to be kept in order. It never drops an entry that a call holds or that asks to be kept.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tokio::time::Instant;

use crate::util::sync::Lock;

pub(crate) trait Retain {
    /// Whether to keep this entry although no call holds it.
    fn must_retain(&self, now: Instant) -> bool;
}

pub(crate) struct Table<T> {
    capacity: usize,
    inner: Lock<Inner<T>>,
}

struct Inner<T> {
    /// Most clients have a few partitions, and comparing those costs less than hashing one.
    entries: BTreeMap<Box<str>, Entry<T>>,
    lookups: u64,
    misses_until_sweep: usize,
    /// The entries that ask to be kept fill the table by themselves.
    saturated: bool,
}

struct Entry<T> {
    state: Arc<T>,
    last_lookup: u64,
}

impl<T: Retain> Table<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        let inner = Inner {
            entries: BTreeMap::new(),
            lookups: 0,
            misses_until_sweep: capacity,
            saturated: false,
        };
        Self { capacity, inner: Lock::new(inner) }
    }

    pub(crate) fn get(&self, key: &str) -> Option<Arc<T>> {
        self.inner.lock().entries.get(key).map(|entry| Arc::clone(&entry.state))
    }

    /// The state for `key`. In a saturated table, new state lasts only for the call that asked.
    pub(crate) fn get_or_insert(
        &self,
        key: &str,
        now: Instant,
        make: impl FnOnce() -> T,
    ) -> Arc<T> {
        let inner = &mut *self.inner.lock();
        inner.lookups += 1;
        if let Some(entry) = inner.entries.get_mut(key) {
            entry.last_lookup = inner.lookups;
            return Arc::clone(&entry.state);
        }
        inner.insert(key, self.capacity, now, make)
    }
}

impl<T: Retain> Inner<T> {
    #[cold]
    fn insert(
        &mut self,
        key: &str,
        capacity: usize,
        now: Instant,
        make: impl FnOnce() -> T,
    ) -> Arc<T> {
        if self.misses_until_sweep == 0 {
            self.sweep(capacity, now);
        }
        self.misses_until_sweep -= 1;
        let state = Arc::new(make());
        if !self.saturated {
            let entry = Entry { state: Arc::clone(&state), last_lookup: self.lookups };
            self.entries.insert(key.into(), entry);
        }
        state
    }

    fn sweep(&mut self, capacity: usize, now: Instant) {
        let unheld = self.entries.values().filter(|entry| Arc::strong_count(&entry.state) == 1);
        let (retained, mut idle): (Vec<_>, Vec<_>) =
            unheld.partition(|entry| entry.state.must_retain(now));
        self.saturated = retained.len() >= capacity;

        let excess = self.entries.len().saturating_sub(capacity - capacity.div_ceil(4));
        idle.sort_unstable_by_key(|entry| entry.last_lookup);
        let doomed: Vec<_> = idle.iter().take(excess).map(|entry| entry.last_lookup).collect();
        self.entries.retain(|_, entry| doomed.binary_search(&entry.last_lookup).is_err());

        // Even if little could be dropped, the next sweep is far enough off to pay for this one.
        let len = self.entries.len();
        self.misses_until_sweep = capacity.saturating_sub(len).max(len / 8).max(1);
    }
}

impl<T> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Retain for bool {
        fn must_retain(&self, _: Instant) -> bool {
            *self
        }
    }

    /// Looks up `keys`, and gives the most entries that the table ever had.
    fn fill(table: &Table<bool>, keys: std::ops::Range<u32>, retain: bool) -> usize {
        let now = Instant::now();
        let sizes = keys.map(|key| {
            table.get_or_insert(&key.to_string(), now, || retain);
            table.inner.lock().entries.len()
        });
        sizes.max().unwrap()
    }

    #[test]
    fn a_million_partitions_evict_nothing_that_matters() {
        let (table, now) = (Table::new(100), Instant::now());
        let held = table.get_or_insert("held", now, || false);
        table.get_or_insert("retained", now, || true);
        table.get_or_insert("idle", now, || false);

        assert_eq!(fill(&table, 0..1_000_000, false), 100);
        assert!(Arc::ptr_eq(&table.get("held").unwrap(), &held));
        assert!(table.get("retained").is_some());
        assert!(table.get("idle").is_none());
    }

    #[test]
    fn the_least_recently_used_go_first() {
        let table = Table::new(100);
        fill(&table, 0..100, false);
        fill(&table, 0..1, false);
        fill(&table, 100..101, false);
        assert_eq!(
            ["0", "1", "25", "26"].map(|key| table.get(key).is_some()),
            [true, false, false, true]
        );
    }

    #[test]
    fn entries_that_ask_to_be_kept_cannot_outgrow_the_table() {
        for (capacity, bound) in [(1, 1), (100, 113)] {
            let table = Table::new(capacity);
            assert!(fill(&table, 0..10_000, true) <= bound);
            assert!(table.get("0").is_some());
        }
    }
}
