//! Proving that a `206` continues the same bytes (RFC 9110, sections 13.1.5, 14.4 and 15.3.7).

use std::time::Duration;

use http::header::{CONTENT_ENCODING, CONTENT_RANGE, DATE, ETAG, LAST_MODIFIED};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::error::Cause;

/// What the first response said of the file.
#[derive(Debug)]
pub(super) struct Version {
    etag: Option<HeaderValue>,
    last_modified: Option<HeaderValue>,
    encoding: Option<HeaderValue>,
    /// For `If-Range`.
    pub(super) validator: Option<HeaderValue>,
    pub(super) length: Option<u64>,
}

impl Version {
    pub(super) fn new(headers: &HeaderMap, length: Option<u64>) -> Self {
        let etag = headers.get(ETAG).filter(|etag| !etag.as_bytes().trim_ascii().is_empty());
        let (etag, last_modified) = (etag.cloned(), headers.get(LAST_MODIFIED).cloned());
        let date =
            |name| httpdate::parse_http_date(headers.get::<HeaderName>(name)?.to_str().ok()?).ok();
        // Dates have a resolution of one second, so a file can change again in that second and keep
        // its date.
        let is_settled = date(LAST_MODIFIED)
            .zip(date(DATE))
            .is_some_and(|(changed, now)| now >= changed + Duration::from_secs(1));
        let validator = match &etag {
            Some(etag) => Some(etag.clone())
                .filter(|etag| !matches!(etag.as_bytes(), [b'W' | b'w', b'/', ..])),
            None => last_modified.clone().filter(|_| is_settled),
        };
        Self { etag, last_modified, encoding: encoding(headers).cloned(), validator, length }
    }

    /// Checks the response to a request for the bytes from `offset`, and returns the offset at
    /// which its body must end.
    pub(super) fn check_resumed(
        &mut self,
        status: StatusCode,
        headers: &HeaderMap,
        offset: u64,
    ) -> Result<u64, Cause> {
        let range = headers
            .get(CONTENT_RANGE)
            .and_then(|value| value.to_str().ok())
            .and_then(content_range);
        let (span, length) = match (status, range) {
            (StatusCode::OK | StatusCode::PARTIAL_CONTENT, _)
            | (StatusCode::RANGE_NOT_SATISFIABLE, Some(_))
                if self.differs_from(headers) =>
            {
                return Err(Cause::Changed);
            }
            (StatusCode::OK, _) => return Err(Cause::BadRange("the server ignores `Range`")),
            (StatusCode::PARTIAL_CONTENT, Some((Some(span), length))) => (span, length),
            (StatusCode::PARTIAL_CONTENT, _) => {
                return Err(Cause::BadRange("`Content-Range` is missing or malformed"));
            }
            // A body of unknown length broke after its last byte, so the file is already complete.
            (StatusCode::RANGE_NOT_SATISFIABLE, Some((None, Some(length)))) if length == offset => {
                ((offset, offset), Some(length))
            }
            _ => return Err(Cause::Status(status)),
        };
        if self.length.zip(length).is_some_and(|(known, stated)| known != stated) {
            return Err(Cause::Changed);
        }
        self.length = self.length.or(length);
        let (start, end) = span;
        if start != offset || self.length.is_some_and(|length| end > length) {
            return Err(Cause::BadRange("`Content-Range` is not the range that was asked for"));
        }
        if start < end && encoding(headers) != self.encoding.as_ref() {
            return Err(Cause::BadRange("the `Content-Encoding` has changed"));
        }
        if start < end && self.etag.is_some() && !headers.contains_key(ETAG) {
            return Err(Cause::BadRange("the resumed response came without the `ETag`"));
        }
        Ok(end)
    }

    fn differs_from(&self, headers: &HeaderMap) -> bool {
        let (known, name) = if self.etag.is_some() {
            (&self.etag, ETAG)
        } else {
            (&self.last_modified, LAST_MODIFIED)
        };
        headers.get(name).is_some_and(|stated| known.as_ref() != Some(stated))
    }
}

fn encoding(headers: &HeaderMap) -> Option<&HeaderValue> {
    headers.get(CONTENT_ENCODING).filter(|name| !name.as_bytes().eq_ignore_ascii_case(b"identity"))
}

/// The start and the exclusive end, and the file's length. Either may be `*`.
type ContentRange = (Option<(u64, u64)>, Option<u64>);

fn content_range(text: &str) -> Option<ContentRange> {
    let number = |digits: &str| digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'));
    let (unit, rest) = text.trim().split_once(' ')?;
    let (span, length) = rest.split_once('/').filter(|_| unit.eq_ignore_ascii_case("bytes"))?;
    let length = if length == "*" { None } else { Some(number(length)?) };
    if span == "*" {
        return Some((None, length));
    }
    let (first, last) = span.split_once('-')?;
    let (start, end) = (number(first)?, number(last)?.checked_add(1)?);
    (start < end).then_some((Some((start, end)), length))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    #[test]
    fn a_content_range_is_read_strictly() {
        assert_eq!(content_range("bytes 5-9/10"), Some((Some((5, 10)), Some(10))));
        assert_eq!(content_range("Bytes 5-5/*"), Some((Some((5, 6)), None)));
        assert_eq!(content_range("bytes */10"), Some((None, Some(10))));
        for text in [
            "",
            "bytes",
            "items 5-9/10",
            "bytes 5-4/10",
            "bytes +5-9/10",
            "bytes 5-9",
            "bytes 0-18446744073709551615/*",
        ] {
            assert_eq!(content_range(text), None, "{text}");
        }
    }

    #[test]
    fn only_a_strong_validator_is_used() {
        let validator = |pairs: &[_]| Version::new(&headers(pairs), None).validator;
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
    fn a_416_completes_only_the_same_version() {
        let resume = |etag| {
            let mut version = Version::new(&headers(&[("etag", "\"a\"")]), None);
            let answer = headers(&[("etag", etag), ("content-range", "bytes */5")]);
            version.check_resumed(StatusCode::RANGE_NOT_SATISFIABLE, &answer, 5)
        };
        assert!(matches!(resume("\"a\""), Ok(5)));
        assert!(matches!(resume("\"b\""), Err(Cause::Changed)));
    }
}
