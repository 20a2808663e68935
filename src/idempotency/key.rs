//! Which idempotency key a request carries.

use http::{HeaderMap, HeaderName, HeaderValue, Method};
use uuid::Uuid;

use crate::util::headers;

pub(crate) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// The key that the caller supplied, for an API that reads keys from `header`.
///
/// A key in the standard header counts for such an API too. Otherwise a generated key would take
/// its place, and that protects only one call.
#[inline]
pub(crate) fn supplied<'a>(
    headers: &'a HeaderMap,
    header: &HeaderName,
    from_options: Option<&'a HeaderValue>,
) -> Option<&'a HeaderValue> {
    let is_key = |value: &&HeaderValue| !value.as_bytes().trim_ascii().is_empty();
    let in_header = |name: &HeaderName| headers::find(headers, name).filter(is_key);
    let in_standard = || if header == IDEMPOTENCY_KEY { None } else { in_header(&IDEMPOTENCY_KEY) };
    in_header(header).or_else(in_standard).or(from_options.filter(is_key))
}

pub(crate) fn generate() -> Option<HeaderValue> {
    Uuid::new_v4().to_string().try_into().ok()
}

/// Whether a request without a key gets one, when the API honours keys.
pub(crate) fn is_needed(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PATCH)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    #[test]
    fn the_first_key_that_is_not_blank_counts() {
        for ([own, standard, option], expected) in [
            (["a", "b", "c"], Some("a")),
            (["", "b", "c"], Some("b")),
            ([" ", "\t", "c"], Some("c")),
            (["", "", " "], None),
        ] {
            let headers = headers(&[("request-id", own), ("idempotency-key", standard)]);
            let option = HeaderValue::from_static(option);
            let key = supplied(&headers, &HeaderName::from_static("request-id"), Some(&option));
            assert_eq!(key.map(|key| key.to_str().unwrap()), expected);
        }
    }
}
