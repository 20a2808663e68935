//! Keeping one partition's response from another, when the middleware stack has an HTTP cache.
//!
//! A cache keys on the URL, and we cannot see whether there is one, or on which side:
//!
//! - A cache before us never sees the token, and its hits never reach us. So it must not store any
//!   response to a request that got a credential here.
//! - A cache after us sees the token, but ignores it unless the server sends `Vary`. So a named
//!   partition tells it neither to store a response nor to reuse one unchecked. It then holds only
//!   the responses of calls without a partition, which may use them.

use http::header::{CACHE_CONTROL, WARNING};
use http::{HeaderMap, HeaderValue};
use reqwest::Response;
use reqwest_middleware::Result;

use crate::transport::lost_connection_error;

#[inline]
pub(crate) fn mark_response(headers: &mut HeaderMap) {
    headers.append(CACHE_CONTROL, HeaderValue::from_static("no-store"));
}

/// With `no-cache` in place of `max-age=0`, some servers would stop answering 304.
pub(crate) fn mark_request(headers: &mut HeaderMap) {
    headers.append(CACHE_CONTROL, HeaderValue::from_static("no-store, max-age=0"));
}

/// When its request fails, a later cache may answer with what it has stored, whoever fetched that.
/// Such a response has no peer, and a warning from 110 to 113 (RFC 7234, section 5.5).
pub(crate) fn refuse_stale(response: Response) -> Result<Response> {
    let is_stale =
        response.headers().get_all(WARNING).iter().any(|it| it.as_bytes().starts_with(b"11"));
    if is_stale && response.remote_addr().is_none() {
        return Err(lost_connection_error(
            "a cache answered with a stored response that may be another partition's (`cache_isolation`)",
        ));
    }
    Ok(response)
}
