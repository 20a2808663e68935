//! Keeping one partition's response from another, when the middleware stack has an HTTP cache.
//!
//! A cache keys on the URL, and we cannot see whether there is one, or on which side:
//!
//! - A cache before us never sees the token, and its hits never reach us. So it must not store any
//!   response to a request that got a credential here.
//! - A cache after us sees the token, but ignores it unless the server sends `Vary`. So a named
//!   partition tells it neither to store a response nor to reuse one unchecked. It then holds only
//!   the responses of calls without a partition, which may use them.

use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderValue};
use reqwest_middleware::Result;

use crate::transport::{Reply, lost_connection_error};

pub(crate) fn mark_response(headers: &mut HeaderMap) {
    headers.append(CACHE_CONTROL, HeaderValue::from_static("no-store"));
}

/// With `no-cache` in place of `max-age=0`, some servers would stop answering 304.
pub(crate) fn mark_request(headers: &mut HeaderMap) {
    headers.append(CACHE_CONTROL, HeaderValue::from_static("no-store, max-age=0"));
}

/// Refuses a response that a later cache stored for a call without a partition. A cache may still
/// give one if the request fails, or if the server answers 304 to the stored validator.
///
/// Such a response has no peer address. It also has a warning from 110 to 113 (RFC 7234, section
/// 5.5), or the two headers with which `http-cache` reports a hit.
#[inline(never)]
pub(crate) fn refuse_stored(reply: Box<Reply>) -> Result<Box<Reply>> {
    let has = |name, start: &[u8]| {
        reply.head.headers.get_all(name).iter().any(|value| value.as_bytes().starts_with(start))
    };
    let is_stored =
        has("warning", b"11") || (has("x-cache", b"HIT") && has("x-cache-lookup", b"HIT"));
    if is_stored && !reply.has_peer() {
        return Err(lost_connection_error(
            "a cache answered with a stored response that may be another partition's (`cache_isolation`)",
        ));
    }
    Ok(reply)
}
