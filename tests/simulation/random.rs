//! Random choices from a seed.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// Draws from short lists, not from ranges, so that events often fall on the same instant.
pub(super) struct Random(Xoshiro256PlusPlus);

impl Random {
    pub(super) fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub(super) fn chance(&mut self, percent: u32) -> bool {
        self.0.random_ratio(percent, 100)
    }

    pub(super) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.random_range(..choices.len())].clone()
    }

    pub(super) fn millis(&mut self, choices: &[u64]) -> Duration {
        super::ms(self.pick(choices))
    }

    pub(super) fn maybe<T>(
        &mut self,
        percent: u32,
        draw: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        self.chance(percent).then(|| draw(self))
    }

    pub(super) fn several<T>(
        &mut self,
        count: usize,
        mut draw: impl FnMut(&mut Self) -> T,
    ) -> Vec<T> {
        (0..count).map(|_| draw(self)).collect()
    }
}
