//! Looking a header up on the path of a healthy call.

use http::{HeaderMap, HeaderName, HeaderValue};

/// Like `HeaderMap::get`. With the few headers of a usual message, comparing every name costs less
/// than hashing one.
#[inline]
pub(crate) fn find<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    headers.keys().any(|other| other == name).then(|| headers.get(name))?
}
