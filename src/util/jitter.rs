//! The crate's source of random jitter. Unit tests can seed it.

/// A uniform sample from 0 up to 1.
#[cfg(not(test))]
pub(crate) fn sample() -> f64 {
    rand::random()
}

#[cfg(test)]
pub(crate) use seeded::*;

#[cfg(test)]
mod seeded {
    use std::cell::RefCell;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    thread_local! {
        static RNG: RefCell<StdRng> = RefCell::new(StdRng::seed_from_u64(0));
    }

    pub(crate) fn seed(seed: u64) {
        RNG.set(StdRng::seed_from_u64(seed));
    }

    pub(crate) fn sample() -> f64 {
        RNG.with_borrow_mut(|rng| rng.random())
    }
}
