//! The headers in which the remaining time and the attempt number travel to a trusted peer.
//!
//! Each value is sent under our header name and under Envoy's, since an Envoy proxy on the way may
//! strip or rewrite its own header.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::util::time::millis;

static TIME_LEFT_MS: [HeaderName; 2] = [
    HeaderName::from_static("x-request-timeout-ms"),
    HeaderName::from_static("x-envoy-expected-rq-timeout-ms"),
];
/// Counted from 1.
static ATTEMPT: [HeaderName; 2] = [
    HeaderName::from_static("x-request-attempt"),
    HeaderName::from_static("x-envoy-attempt-count"),
];

pub(crate) fn write(headers: &mut HeaderMap, time_left: Option<Duration>, attempt: usize) {
    // reqwest copies the headers several times, and a static value is the cheapest to copy.
    let attempt = if attempt == 1 { HeaderValue::from_static("1") } else { attempt.into() };
    insert_both(headers, &ATTEMPT, attempt);
    if let Some(time_left) = time_left {
        // To Envoy, zero means no limit.
        insert_both(headers, &TIME_LEFT_MS, millis(time_left).max(1).into());
    }
}

fn insert_both(headers: &mut HeaderMap, [ours, envoys]: &[HeaderName; 2], value: HeaderValue) {
    headers.insert(ours, value.clone());
    headers.insert(envoys, value);
}

#[cfg(feature = "server")]
pub(crate) fn time_left(headers: &HeaderMap) -> Option<Duration> {
    numbers(headers, &TIME_LEFT_MS).filter(|&millis| millis > 0).min().map(Duration::from_millis)
}

#[cfg(feature = "server")]
pub(crate) fn is_retry(headers: &HeaderMap) -> bool {
    numbers(headers, &ATTEMPT).any(|attempt| attempt > 1)
}

#[cfg(feature = "server")]
fn numbers(headers: &HeaderMap, names: &[HeaderName; 2]) -> impl Iterator<Item = u64> {
    let values = names.iter().flat_map(|name| headers.get_all(name));
    values.filter_map(|value| value.to_str().ok()?.trim().parse().ok())
}
