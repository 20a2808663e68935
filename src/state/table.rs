//! A bounded table of per-partition state that evicts old entries.
//!
//! A look-up only stamps its entry with a counter, so no list has to be kept in order. When the
//! table is full, one sweep sorts the idle entries by that stamp, and lists the older three
//! quarters as candidates. Each new entry then evicts one candidate that has not been used since.
//!
//! That is usually the oldest. But if too many partitions call in turn, the oldest is the next to
//! call, and every call would find its entry gone. The sign of this is that an evicted key comes
//! back. Such a key evicts the newest candidate instead, whose turn is furthest away.
//!
//! An entry that a call *holds* is never evicted. One whose loss would let too much traffic through
//! is *retained*, up to as many as the capacity. Neither kind takes room from the rest.

mod past;

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

pub(crate) use self::past::Past;
use crate::telemetry;
use crate::util::sync::Lock;

/// How often a table that is too small says so in the log.
const WARN_EVERY: Duration = Duration::from_secs(60);

pub(crate) trait Retain: Sized {
    /// Whether to keep this entry although no call holds it.
    fn must_retain(&self, _now: Instant) -> bool {
        false
    }

    /// Whether the entry has work outside any call that must not be lost. It then counts as held.
    fn has_pending_work(&self) -> bool {
        false
    }

    /// A copy of what the entry has learned about the server, without the calls that use it. `None`
    /// if a new entry would behave the same.
    fn fork(&self, _now: Instant) -> Option<Self> {
        None
    }
}

pub(crate) struct Table<T> {
    /// The entry for the key `None`. It is never evicted, and needs no lock.
    unkeyed: OnceLock<Arc<T>>,
    inner: Lock<Inner<T>>,
}

struct Inner<T> {
    /// Most clients have a few partitions, and comparing those costs less than hashing one.
    entries: BTreeMap<Arc<str>, Entry<T>>,
    lookups: u64,
    /// The count of look-ups when the latest [`Past`] was made.
    last_past: u64,
    /// This is made when the table first fills.
    eviction: Option<Box<Eviction>>,
}

struct Entry<T> {
    state: Arc<T>,
    first_lookup: u64,
    last_lookup: u64,
    /// A copy of the state from before its first look-up after a [`Past`] was made.
    earlier: Option<Arc<T>>,
}

#[derive(Default)]
struct Eviction {
    /// Keys with their stamps at the last sweep, from the oldest.
    candidates: VecDeque<(Arc<str>, u64)>,
    /// How many entries were held or retained at the last sweep.
    kept: usize,
    /// That sweep retained as many entries as the capacity, so further ones are evicted.
    is_saturated: bool,
    /// The hashes of evicted keys. Each has one slot, which a later one may take.
    evicted: Vec<u64>,
    warned_at: Option<Instant>,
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
        let keyed = inner.entries.values().map(|entry| &entry.state);
        keyed.chain(self.unkeyed.get()).cloned().collect()
    }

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
            if entry.last_lookup <= inner.last_past {
                entry.save_for_past(now);
            }
            entry.last_lookup = inner.lookups;
            return Arc::clone(&entry.state);
        }
        let must_warn = inner.entries.len() >= capacity && inner.make_room(key, capacity, now);
        let (state, first_lookup, last_lookup) = (Arc::new(make()), inner.lookups, inner.lookups);
        let entry = Entry { state: Arc::clone(&state), first_lookup, last_lookup, earlier: None };
        inner.entries.insert(key.into(), entry);
        drop(guard);
        if must_warn {
            telemetry::partitions_full(capacity);
        }
        state
    }

    pub(crate) fn keys(&self, wanted: impl Fn(&T) -> bool) -> Vec<Arc<str>> {
        let inner = self.inner.lock();
        let entries = inner.entries.iter().filter(|(_, entry)| wanted(&entry.state));
        entries.map(|(key, _)| Arc::clone(key)).collect()
    }
}

impl<T: Retain> Inner<T> {
    /// Evicts entries until `key` fits. Tells whether to warn that the table is too small.
    #[cold]
    fn make_room(&mut self, key: &str, capacity: usize, now: Instant) -> bool {
        let eviction = self.eviction.get_or_insert_default();
        eviction.evicted.resize(capacity, 0);
        let (slot, hash) = slot_and_hash(key, capacity);
        let (has_come_back, mut is_too_small) = (eviction.evicted[slot] == hash, false);
        // A sweep visits the kept entries too. So that sweeps stay rare when those are very many,
        // the table has room for at least an eighth of their number.
        while self.entries.len() >= eviction.kept + capacity.max(eviction.kept / 8) {
            let candidates = &mut eviction.candidates;
            let next = if has_come_back { candidates.pop_back() } else { candidates.pop_front() };
            let Some((key, stamp)) = next else {
                eviction.sweep(&self.entries, capacity, now);
                continue;
            };
            let entry = &self.entries[&key];
            if entry.last_lookup != stamp || entry.is_held() {
                continue;
            }
            let is_a_loss = entry.state.must_retain(now);
            if !is_a_loss || eviction.is_saturated {
                is_too_small |= has_come_back || is_a_loss;
                self.entries.remove(&key);
                let (slot, hash) = slot_and_hash(&key, capacity);
                eviction.evicted[slot] = hash;
            }
        }
        let must_warn = is_too_small && eviction.warned_at.is_none_or(|at| now - at >= WARN_EVERY);
        if must_warn {
            eviction.warned_at = Some(now);
        }
        must_warn
    }
}

impl Eviction {
    fn sweep<T: Retain>(
        &mut self,
        entries: &BTreeMap<Arc<str>, Entry<T>>,
        capacity: usize,
        now: Instant,
    ) {
        let mut idle = Vec::from_iter(entries.iter().filter(|(_, entry)| !entry.is_held()));
        idle.sort_unstable_by_key(|(_, entry)| entry.last_lookup);
        let retained = idle.extract_if(.., |(_, entry)| entry.state.must_retain(now));
        self.is_saturated = retained.take(capacity).count() == capacity;
        self.kept = entries.len() - idle.len();
        idle.truncate(idle.len() - idle.len() / 4);
        self.candidates =
            idle.into_iter().map(|(key, entry)| (Arc::clone(key), entry.last_lookup)).collect();
    }
}

fn slot_and_hash(key: &str, slots: usize) -> (usize, u64) {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
    (hash as usize % slots, hash)
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        let inner = Inner { entries: BTreeMap::new(), lookups: 0, last_past: 0, eviction: None };
        Self { unkeyed: OnceLock::new(), inner: Lock::new(inner) }
    }
}

#[cfg(test)]
mod tests;
