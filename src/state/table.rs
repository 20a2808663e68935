//! A bounded table of per-partition state that evicts old entries.
//!
//! A look-up only stamps its entry with a counter, so no list has to be kept in order. When the
//! table is full, one sweep sorts the entries by that stamp and drops the oldest quarter. A sweep
//! never drops an entry that a call holds, or one whose loss would let too much traffic through.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::PartitionName;
use crate::telemetry;
use crate::util::sync::Lock;

/// How often a saturated table says so in the log.
const WARN_EVERY: Duration = Duration::from_secs(60);

pub(crate) trait Retain {
    /// Whether to keep this entry although no call holds it.
    fn must_retain(&self, _now: Instant) -> bool {
        false
    }

    /// Whether the entry has work outside any call that must not be lost. It then counts as held.
    fn has_pending_work(&self) -> bool {
        false
    }
}

pub(crate) struct Table<T> {
    /// The entry for the key `None`. It is never evicted, and needs no lock.
    unkeyed: OnceLock<Arc<T>>,
    inner: Lock<Inner<T>>,
}

struct Inner<T> {
    /// Most clients have a few partitions, and comparing those costs less than hashing one.
    entries: BTreeMap<Box<str>, Entry<T>>,
    lookups: u64,
    /// Keeps sweeps far enough apart that their cost for each insert is constant.
    misses_until_sweep: usize,
    /// The entries that must be retained fill the table by themselves.
    saturated: bool,
    warned_at: Option<Instant>,
}

struct Entry<T> {
    state: Arc<T>,
    last_lookup: u64,
    /// The entry was added while the table was saturated, so it is not retained.
    is_overflow: bool,
}

impl<T: Retain> Entry<T> {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.state) > 1 || self.state.has_pending_work()
    }
}

impl<T: Retain> Table<T> {
    pub(crate) fn get(&self, key: Option<&str>) -> Option<Arc<T>> {
        let Some(key) = key else { return self.unkeyed.get().cloned() };
        self.inner.lock().entries.get(key).map(|entry| Arc::clone(&entry.state))
    }

    /// A copy of the entries, so that reading them does not hold up calls.
    pub(crate) fn values(&self) -> Vec<Arc<T>> {
        let inner = self.inner.lock();
        inner
            .entries
            .values()
            .map(|entry| &entry.state)
            .chain(self.unkeyed.get())
            .cloned()
            .collect()
    }

    /// The state for `key`. In a saturated table, new state is sure to last only while it is held.
    pub(crate) fn get_or_insert(
        &self,
        key: Option<&str>,
        capacity: usize,
        now: Instant,
        make: impl FnOnce() -> T,
    ) -> Arc<T> {
        let Some(key) = key else {
            return Arc::clone(self.unkeyed.get_or_init(|| Arc::new(make())));
        };
        let mut guard = self.inner.lock();
        let inner = &mut *guard;
        inner.lookups += 1;
        if let Some(entry) = inner.entries.get_mut(key) {
            entry.last_lookup = inner.lookups;
            return Arc::clone(&entry.state);
        }
        let (state, must_warn) = inner.insert(key, capacity, now, make);
        drop(guard);
        if must_warn {
            telemetry::partitions_full(capacity);
        }
        state
    }

    /// The entries of the named partitions, with their keys.
    pub(crate) fn named_entries(&self) -> Vec<(Box<str>, Arc<T>)> {
        let inner = self.inner.lock();
        let named = inner.entries.iter().filter(|(key, _)| PartitionName::is_key(key));
        named.map(|(key, entry)| (key.clone(), Arc::clone(&entry.state))).collect()
    }
}

impl<T: Retain> Inner<T> {
    /// Adds an entry. Also returns whether to warn that the table is saturated.
    #[cold]
    fn insert(
        &mut self,
        key: &str,
        capacity: usize,
        now: Instant,
        make: impl FnOnce() -> T,
    ) -> (Arc<T>, bool) {
        if self.misses_until_sweep == 0 && (self.saturated || self.entries.len() >= capacity) {
            self.sweep(capacity, now);
        }
        self.misses_until_sweep = self.misses_until_sweep.saturating_sub(1);
        let state = Arc::new(make());
        let (last_lookup, is_overflow) = (self.lookups, self.saturated);
        self.entries
            .insert(key.into(), Entry { state: Arc::clone(&state), last_lookup, is_overflow });
        let must_warn = self.saturated && self.warned_at.is_none_or(|at| now - at >= WARN_EVERY);
        if must_warn {
            self.warned_at = Some(now);
        }
        (state, must_warn)
    }

    fn sweep(&mut self, capacity: usize, now: Instant) {
        let unheld = self.entries.values().filter(|entry| !entry.is_held());
        let (retained, mut idle): (Vec<_>, Vec<_>) =
            unheld.partition(|entry| !entry.is_overflow && entry.state.must_retain(now));
        self.saturated = retained.len() >= capacity;

        let excess = self.entries.len().saturating_sub(capacity - capacity.div_ceil(4));
        idle.sort_unstable_by_key(|entry| entry.last_lookup);
        // No two entries have the same stamp, so the stamps identify those to drop.
        let evicted: Vec<_> = idle.iter().take(excess).map(|entry| entry.last_lookup).collect();
        self.entries.retain(|_, entry| evicted.binary_search(&entry.last_lookup).is_err());
        if !self.saturated {
            self.entries.values_mut().for_each(|entry| entry.is_overflow = false);
        }
        self.misses_until_sweep = self.entries.len() / 8;
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        let entries = BTreeMap::new();
        let inner =
            Inner { entries, lookups: 0, misses_until_sweep: 0, saturated: false, warned_at: None };
        Self { unkeyed: OnceLock::new(), inner: Lock::new(inner) }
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
    fn fill(
        table: &Table<bool>,
        capacity: usize,
        keys: std::ops::Range<u32>,
        retain: bool,
    ) -> usize {
        let now = Instant::now();
        let sizes = keys.map(|key| {
            table.get_or_insert(Some(&key.to_string()), capacity, now, || retain);
            table.inner.lock().entries.len()
        });
        sizes.max().unwrap()
    }

    #[test]
    fn a_million_partitions_evict_nothing_that_matters() {
        let (table, now) = (Table::default(), Instant::now());
        let held = table.get_or_insert(Some("held"), 100, now, || false);
        table.get_or_insert(Some("retained"), 100, now, || true);
        table.get_or_insert(None, 100, now, || false);
        table.get_or_insert(Some("idle"), 100, now, || false);

        assert_eq!(fill(&table, 100, 0..1_000_000, false), 100);
        assert!(Arc::ptr_eq(&table.get(Some("held")).unwrap(), &held));
        assert!(table.get(Some("retained")).is_some());
        assert!(table.get(None).is_some());
        assert!(table.get(Some("idle")).is_none());
    }

    #[test]
    fn the_least_recently_used_go_first() {
        let table = Table::default();
        fill(&table, 100, 0..100, false);
        fill(&table, 100, 0..1, false);
        fill(&table, 100, 100..101, false);
        assert_eq!(
            ["0", "1", "25", "26"].map(|key| table.get(Some(key)).is_some()),
            [true, false, false, true]
        );
    }

    #[test]
    fn entries_that_ask_to_be_kept_cannot_outgrow_the_table() {
        for (capacity, bound) in [(1, 2), (100, 127)] {
            let table = Table::default();
            assert!(fill(&table, capacity, 0..10_000, true) <= bound);
            assert!(table.get(Some("0")).is_some());
        }
    }

    #[test]
    fn calls_in_a_saturated_table_still_share_their_state() {
        let (table, now) = (Table::default(), Instant::now());
        fill(&table, 10, 0..100, true);
        let held = table.get_or_insert(Some("new"), 10, now, || false);
        fill(&table, 10, 100..200, true);
        assert!(Arc::ptr_eq(&table.get(Some("new")).unwrap(), &held));
    }
}
