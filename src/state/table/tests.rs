use std::ops::Range;

use super::*;

/// An entry that says whether it must be retained.
type Flag = Lock<bool>;

impl Retain for Flag {
    fn must_retain(&self, _: Instant) -> bool {
        *self.lock()
    }
}

/// Looks up `keys`, and gives how many were missing.
fn fill(table: &Table<Flag>, capacity: usize, keys: Range<usize>, retain: bool) -> usize {
    let (now, mut misses) = (Instant::now(), 0);
    for key in keys {
        table.get_or_insert(Some(&key.to_string()), capacity, now, || {
            misses += 1;
            Flag::new(retain)
        });
    }
    misses
}

fn size(table: &Table<Flag>) -> usize {
    table.inner.lock().entries.len()
}

#[test]
fn a_candidate_that_must_now_be_retained_is_spared() {
    let table = Table::default();
    fill(&table, 10, 0..11, false);
    *table.get(Some("1")).unwrap().lock() = true;
    fill(&table, 10, 11..100, false);
    assert!(table.get(Some("1")).is_some());
}

#[test]
fn many_partitions_evict_nothing_that_matters() {
    let (table, now) = (Table::default(), Instant::now());
    let held = table.get_or_insert(Some("held"), 100, now, Flag::default);
    table.get_or_insert(Some("retained"), 100, now, || Flag::new(true));
    table.get_or_insert(None, 100, now, Flag::default);
    table.get_or_insert(Some("idle"), 100, now, Flag::default);

    fill(&table, 100, 0..100_000, false);
    assert_eq!(size(&table), 102);
    assert!(Arc::ptr_eq(&table.get(Some("held")).unwrap(), &held));
    assert!(table.get(Some("retained")).is_some());
    assert!(table.get(None).is_some());
    assert!(table.get(Some("idle")).is_none());
}

#[test]
fn a_new_key_evicts_the_least_recently_used() {
    let table = Table::default();
    for keys in [0..100, 0..1, 100..101, 2..3, 101..102] {
        fill(&table, 100, keys, false);
    }
    let is_left = ["0", "1", "2", "3", "4"].map(|key| table.get(Some(key)).is_some());
    assert_eq!(is_left, [true, false, true, false, true]);
}

#[test]
fn keys_that_come_in_turn_miss_in_proportion_to_their_excess() {
    for excess in [1, 100, 1000, 3000] {
        let (table, keys) = (Table::default(), 0..10_000 + excess);
        fill(&table, 10_000, keys.clone(), false);
        let misses: usize = (0..3).map(|_| fill(&table, 10_000, keys.clone(), false)).sum();
        assert!(misses / 3 <= 3 * excess, "{misses} in 3 rounds, for {excess}");
    }
}

#[test]
fn entries_that_ask_to_be_kept_cannot_outgrow_the_table() {
    for capacity in [1, 100] {
        let table = Table::default();
        fill(&table, capacity, 0..10_000, true);
        assert_eq!(size(&table), 2 * capacity);
        assert!(table.get(Some("0")).is_some());
    }
}

#[test]
fn the_table_shrinks_after_a_crowd_has_left() {
    let (table, now) = (Table::default(), Instant::now());
    let hold = |key: usize| table.get_or_insert(Some(&key.to_string()), 10, now, Flag::default);
    let crowd = Vec::from_iter((0..1000).map(hold));
    assert_eq!(size(&table), 1000);
    drop(crowd);
    fill(&table, 10, 1000..1200, false);
    assert_eq!(size(&table), 10);
}
