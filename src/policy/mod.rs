//! The decisions, each beside its settings.
//!
//! Nothing here awaits, locks, reads a clock or draws a random number. The time and the samples
//! are arguments, so every rule can be tested as a table.

pub(crate) mod adaptive;
pub(crate) mod backoff;
pub(crate) mod breaker;
pub(crate) mod budget;
pub(crate) mod circuit;
pub(crate) mod classify;
pub(crate) mod hedge;
pub(crate) mod key;
pub(crate) mod pacer;
pub(crate) mod quota;
pub(crate) mod rate_limit;
pub(crate) mod read_ahead;
pub(crate) mod renewal;
pub(crate) mod resend;
pub(crate) mod retry;
pub(crate) mod retry_after;
pub(crate) mod timeouts;

#[cfg(test)]
pub(crate) fn headers(pairs: &[(&'static str, &str)]) -> http::HeaderMap {
    let name = http::HeaderName::from_static;
    pairs.iter().map(|(key, value)| (name(key), value.as_bytes().try_into().unwrap())).collect()
}

/// Shows `look` the outcome of a GET that got this status, or failed in this way.
#[cfg(test)]
fn with_outcome<T>(
    result: Result<u16, crate::report::ErrorKind>,
    look: impl FnOnce(&classify::Outcome<'_>) -> T,
) -> T {
    let (headers, error) = (headers(&[]), reqwest_middleware::Error::middleware(std::fmt::Error));
    look(&classify::Outcome {
        method: &http::Method::GET,
        url: &"https://api.example.com".parse().unwrap(),
        head: result.map(|status| (status.try_into().unwrap(), &headers)).or(Err(&error)),
        error_kind: result.err(),
        body: &[],
    })
}
