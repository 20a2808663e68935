//! An API with the endpoints `a`, `b` and `c`, which one in-process [`Api`] plays.

use std::time::Duration;

use super::{Api, Step};

/// What calls address, and its origin.
pub const URL: &str = "http://127.0.0.1:1/v1";
pub const ORIGIN: &str = "http://127.0.0.1:1";

/// Each has an origin of its own, and its letter as its path.
pub const A: &str = "http://127.0.0.1:2/a";
pub const B: &str = "http://127.0.0.1:3/b";
pub const C: &str = "http://127.0.0.1:4/c";

pub fn regions() -> reqwest_resilience::Api {
    reqwest_resilience::Api::new("shop", URL).endpoints([A, B, C])
}

/// `answer` gets the endpoint's letter, and the time since the start.
pub fn playing(answer: impl Fn(char, Duration) -> Step + Send + Sync + 'static) -> Api {
    Api::from_fn(move |seen| answer(letter(&seen.path), seen.at))
}

/// The letter of each request's endpoint, in order.
pub fn route(api: &Api) -> String {
    api.seen().iter().map(|seen| letter(&seen.path)).collect()
}

/// The share of the requests in these seconds that went to `endpoint`.
pub fn share(api: &Api, endpoint: char, seconds: std::ops::Range<u64>) -> f64 {
    let mut seen = api.seen();
    seen.retain(|it| seconds.contains(&it.at.as_secs()));
    seen.iter().filter(|it| letter(&it.path) == endpoint).count() as f64 / seen.len() as f64
}

pub fn letter(path: &str) -> char {
    path.chars().nth(1).unwrap()
}
