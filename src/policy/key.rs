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
