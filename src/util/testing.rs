//! Shorthands for unit tests.

use std::cell::Cell;
use std::time::SystemTime;

thread_local! {
    pub(crate) static WALL_CLOCK: Cell<SystemTime> = Cell::new(SystemTime::now());
}

pub(crate) fn headers(pairs: &[(&'static str, &str)]) -> http::HeaderMap {
    let name = http::HeaderName::from_static;
    pairs.iter().map(|(key, value)| (name(key), value.as_bytes().try_into().unwrap())).collect()
}

/// Calls `look` with the outcome of a GET that got this status, or failed in this way.
pub(crate) fn with_outcome<T>(
    result: Result<u16, crate::report::ErrorKind>,
    look: impl FnOnce(&crate::Outcome<'_>) -> T,
) -> T {
    let headers = headers(&[]);
    let error = reqwest_middleware::Error::middleware(std::fmt::Error);
    look(&crate::Outcome {
        method: &http::Method::GET,
        url: &"https://api.example.com".parse().unwrap(),
        head: result.map(|status| (status.try_into().unwrap(), &headers)).or(Err(&error)),
        error_kind: result.err(),
        body: &[],
    })
}
