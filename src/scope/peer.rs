//! The headers in which the remaining time and the attempt number travel to a trusted peer.
//!
//! Each has a name of ours beside Envoy's, since an Envoy on the way may strip or rewrite its own.

use std::time::Duration;

use http::HeaderMap;

const TIME_LEFT_MS: [&str; 2] = ["x-request-timeout-ms", "x-envoy-expected-rq-timeout-ms"];
/// Counted from 1.
const ATTEMPT: [&str; 2] = ["x-request-attempt", "x-envoy-attempt-count"];

pub(crate) fn write(headers: &mut HeaderMap, time_left: Option<Duration>, attempt: usize) {
    for name in ATTEMPT {
        headers.insert(name, attempt.into());
    }
    if let Some(time_left) = time_left {
        // To Envoy, zero means no limit.
        let millis = u64::try_from(time_left.as_millis()).unwrap_or(u64::MAX).max(1);
        for name in TIME_LEFT_MS {
            headers.insert(name, millis.into());
        }
    }
}

#[cfg(feature = "server")]
pub(super) fn time_left(headers: &HeaderMap) -> Option<Duration> {
    numbers(headers, TIME_LEFT_MS).filter(|&millis| millis > 0).min().map(Duration::from_millis)
}

#[cfg(feature = "server")]
pub(super) fn is_retry(headers: &HeaderMap) -> bool {
    numbers(headers, ATTEMPT).any(|attempt| attempt > 1)
}

#[cfg(feature = "server")]
fn numbers(headers: &HeaderMap, names: [&'static str; 2]) -> impl Iterator<Item = u64> {
    let values = names.into_iter().flat_map(|name| headers.get_all(name));
    values.filter_map(|value| value.to_str().ok()?.trim().parse().ok())
}
