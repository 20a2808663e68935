//! Input from servers and from users, across all folders: very large, and random.
//!
//! No test here measures time. The sizes are such that a quadratic cost would make a test seem to hang.

mod large_answers;
mod large_settings;
mod random_headers;
mod random_settings;

use std::sync::{Arc, Mutex};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Api, Step, ok};

const MB: usize = 1_000_000;

/// One generator for each case of a property. They are the same in every run.
fn cases(count: u64) -> impl Iterator<Item = StdRng> {
    (0..count).map(StdRng::seed_from_u64)
}

fn pick<T: Copy>(rng: &mut StdRng, items: &[T]) -> T {
    items[rng.random_range(0..items.len())]
}

/// An API, and the function that sets its answer.
fn controlled() -> (Api, impl Fn(Step)) {
    let answer = Arc::new(Mutex::new(ok()));
    let current = Arc::clone(&answer);
    let api = Api::from_fn(move |_| current.lock().unwrap().clone());
    (api, move |step| *answer.lock().unwrap() = step)
}

#[track_caller]
fn assert_short(text: &str, cause: &str) {
    assert!(text.len() < 5000, "{} bytes for {cause}", text.len());
    assert!(text.contains(cause), "no {cause} in {text}");
}
