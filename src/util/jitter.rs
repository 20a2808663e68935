//! The crate's source of random jitter.

#[cfg(feature = "testing")]
thread_local! {
    /// Only `testing::Repeatable` sets this. Otherwise the jitter is random, whatever the features.
    pub(crate) static SEEDED: std::cell::RefCell<Option<rand::rngs::StdRng>> =
        const { std::cell::RefCell::new(None) };
}

/// A uniform sample from 0 up to 1.
pub(crate) fn sample() -> f64 {
    #[cfg(feature = "testing")]
    if let Some(sample) = SEEDED.with_borrow_mut(|rng| rng.as_mut().map(rand::RngExt::random)) {
        return sample;
    }
    rand::random()
}
