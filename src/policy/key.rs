//! Which idempotency key a request carries.

use http::{HeaderMap, HeaderName, HeaderValue, Method};

pub(crate) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// The key that the caller supplied, for an API that reads it from `header`.
///
/// One in the standard header counts for such an API too, or it would be passed over for a
/// generated key that protects only this call.
pub(crate) fn supplied<'a>(
    headers: &'a HeaderMap,
    header: &HeaderName,
    from_options: Option<&'a HeaderValue>,
) -> Option<&'a HeaderValue> {
    let standard = (header != IDEMPOTENCY_KEY).then(|| headers.get(IDEMPOTENCY_KEY)).flatten();
    let mut candidates = headers.get(header).into_iter().chain(standard).chain(from_options);
    candidates.find(|key| !key.as_bytes().trim_ascii().is_empty())
}

/// Whether a request without a key gets one, when the API honours keys.
pub(crate) fn is_needed(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PATCH)
}

/// A key under which the server has stored a conflict, and would answer with that again.
#[derive(Clone, Debug)]
pub(crate) struct SpentKey {
    pub(crate) key: HeaderValue,
    pub(crate) round: u32,
}

impl SpentKey {
    /// What to send instead of `key`, if that is the spent one.
    ///
    /// It is derived and not random, so that a caller who starts over after a crash sends the same
    /// keys in the same order, and is still protected.
    pub(crate) fn successor_of(&self, key: &HeaderValue) -> Option<HeaderValue> {
        let successor = || [key.as_bytes(), format!("-{}", self.round).as_bytes()].concat();
        (key == self.key).then(|| HeaderValue::from_bytes(&successor()).ok())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::headers;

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

    #[test]
    fn only_post_and_patch_are_given_a_key() {
        let methods = [Method::GET, Method::PUT, Method::DELETE, Method::POST, Method::PATCH];
        assert_eq!(methods.map(|method| is_needed(&method)), [false, false, false, true, true]);
    }

    #[test]
    fn only_the_spent_key_has_a_successor() {
        let spent = SpentKey { key: HeaderValue::from_static("order-7"), round: 3 };
        assert_eq!(spent.successor_of(&spent.key).unwrap(), "order-7-3");
        assert_eq!(spent.successor_of(&HeaderValue::from_static("order-8")), None);
    }
}
