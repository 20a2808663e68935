//! What tells one version of a file from another (RFC 9110, section 8.8).

use std::time::Duration;

use http::header::{DATE, ETAG, LAST_MODIFIED};
use http::{HeaderMap, HeaderName, HeaderValue};

/// Which validator the user wants.
pub(crate) enum ValidatorChoice {
    Standard,
    Header(HeaderName),
    Immutable,
}

#[derive(Clone)]
pub(crate) enum Validator {
    ETag(HeaderValue),
    LastModified(HeaderValue),
    /// Usually a header that the user named. The server does not compare it, so the client must.
    Header(HeaderName, HeaderValue),
    /// The user promises that there is only one version.
    Immutable,
}

impl Validator {
    /// The validator of a response, if it has one that can prove a resume.
    pub(crate) fn of(headers: &HeaderMap, choice: &ValidatorChoice) -> Option<Self> {
        match choice {
            ValidatorChoice::Standard => Self::standard(headers),
            ValidatorChoice::Header(name) => joined(headers, name)
                .map(|value| Self::Header(name.clone(), value))
                .or_else(|| Self::standard(headers)),
            ValidatorChoice::Immutable => Some(Self::Immutable),
        }
    }

    fn standard(headers: &HeaderMap) -> Option<Self> {
        if let Some(etag) = headers.get(ETAG).filter(|etag| !is_blank(etag)) {
            let is_weak = matches!(etag.as_bytes(), [b'W' | b'w', b'/', ..]);
            return (!is_weak).then(|| Self::ETag(etag.clone()));
        }
        let date = |value: &HeaderValue| httpdate::parse_http_date(value.to_str().ok()?).ok();
        let modified = headers.get(LAST_MODIFIED)?;
        // Dates have a resolution of one second, so a file can change again in that second and keep
        // its date.
        let is_settled = date(headers.get(DATE)?)? >= date(modified)? + Duration::from_secs(1);
        is_settled.then(|| Self::LastModified(modified.clone()))
    }

    /// The validator in a request's own `If-Range`.
    pub(crate) fn of_if_range(value: &HeaderValue) -> Self {
        let is_date = value.to_str().is_ok_and(|text| httpdate::parse_http_date(text).is_ok());
        if is_date { Self::LastModified(value.clone()) } else { Self::ETag(value.clone()) }
    }

    /// The value for `If-Range`, which takes only the standard validators.
    pub(crate) fn if_range(&self) -> Option<&HeaderValue> {
        match self {
            Self::ETag(value) | Self::LastModified(value) => Some(value),
            Self::Header(..) | Self::Immutable => None,
        }
    }

    /// Whether a response says that it is of another version.
    pub(crate) fn differs_from(&self, headers: &HeaderMap) -> bool {
        match self {
            Self::ETag(known) => headers.get(ETAG).is_some_and(|new| new != known),
            Self::LastModified(known) => headers.get(LAST_MODIFIED).is_some_and(|new| new != known),
            Self::Header(name, known) => joined(headers, name).is_some_and(|new| new != known),
            Self::Immutable => false,
        }
    }

    /// Stops using `If-Range` for a date, if a `206` came without that date. If it returns true,
    /// the request must be sent again.
    ///
    /// A server that has checked `If-Range` may leave the date out, but so may one that ignores the
    /// header. Without `If-Range` the server must send the date, and the client compares it.
    pub(crate) fn drop_if_range_unless_dated(&mut self, headers: &HeaderMap) -> bool {
        let Self::LastModified(date) = self else { return false };
        let is_missing = !headers.contains_key(LAST_MODIFIED);
        if is_missing {
            *self = Self::Header(LAST_MODIFIED, date.clone());
        }
        is_missing
    }

    /// Fails, with the reason, if a `206` must repeat this validator and does not.
    pub(crate) fn check_repeated(&self, headers: &HeaderMap) -> Result<(), &'static str> {
        match self {
            Self::ETag(_) if !headers.contains_key(ETAG) => {
                Err("the resumed response came without the `ETag`")
            }
            Self::LastModified(_) | Self::Header(LAST_MODIFIED, _)
                if !headers.contains_key(LAST_MODIFIED) =>
            {
                Err("the resumed response came without `Last-Modified`")
            }
            Self::Header(name, _) if joined(headers, name).is_none() => {
                Err("the resumed response came without the `validator_header`")
            }
            _ => Ok(()),
        }
    }
}

/// All the values of a header as one list, as a proxy may have joined them.
fn joined(headers: &HeaderMap, name: &HeaderName) -> Option<HeaderValue> {
    let values = headers.get_all(name).iter().filter(|value| !is_blank(value));
    let list = Vec::from_iter(values.map(HeaderValue::as_bytes)).join(&b", "[..]);
    HeaderValue::from_bytes(&list).ok().filter(|list| !list.is_empty())
}

fn is_blank(value: &HeaderValue) -> bool {
    value.as_bytes().trim_ascii().is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    #[test]
    fn only_a_strong_validator_is_used() {
        let validator = |pairs: &[_]| Validator::standard(&headers(pairs))?.if_range().cloned();
        let modified = ("last-modified", "Sun, 06 Nov 1994 08:49:37 GMT");
        let later = ("date", "Sun, 06 Nov 1994 08:49:38 GMT");
        assert_eq!(validator(&[("etag", "\"a\""), modified, later]).unwrap(), "\"a\"");
        assert_eq!(validator(&[modified, later]).unwrap(), modified.1);
        assert_eq!(validator(&[("etag", "W/\"a\""), modified, later]), None);
        assert_eq!(validator(&[modified, ("date", modified.1)]), None);
        assert_eq!(validator(&[modified]), None);
        assert_eq!(validator(&[("etag", "w/\"a\"")]), None);
        assert_eq!(validator(&[("etag", ""), modified, later]).unwrap(), modified.1);
    }

    #[test]
    fn every_value_of_a_named_header_counts() {
        let choice = ValidatorChoice::Header(HeaderName::from_static("x-hash"));
        let first = headers(&[("x-hash", "crc=1"), ("x-hash", "md5=2")]);
        let validator = Validator::of(&first, &choice).unwrap();
        assert!(!validator.differs_from(&headers(&[("x-hash", "crc=1, md5=2")])));
        assert!(validator.differs_from(&headers(&[("x-hash", "crc=1"), ("x-hash", "md5=3")])));
        assert!(Validator::of(&headers(&[("x-hash", " ")]), &choice).is_none());
    }

    #[test]
    fn a_resumed_response_must_repeat_a_named_header_or_a_date() {
        let value = HeaderValue::from_static("1");
        let named = Validator::Header(HeaderName::from_static("x-hash"), value.clone());
        assert!(named.check_repeated(&headers(&[("x-hash", "1")])).is_ok());
        assert!(named.check_repeated(&headers(&[])).is_err());

        let dated = Validator::LastModified(value);
        assert!(dated.check_repeated(&headers(&[])).is_err());
        let differs =
            ["1", "2"].map(|date| dated.differs_from(&headers(&[("last-modified", date)])));
        assert_eq!(differs, [false, true]);
    }
}
