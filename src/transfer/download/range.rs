//! The headers that say which bytes a request wants, and which a response has.

use http::header::{CONTENT_LENGTH, CONTENT_RANGE, RANGE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue};

/// The bytes of the file that the user's request asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wanted {
    Whole,
    /// The start, and the exclusive end.
    Span(u64, Option<u64>),
    Last(u64),
}

impl Wanted {
    /// `None` if the request has a `Range` that is not one valid range of bytes.
    pub(crate) fn of(request: &HeaderMap) -> Option<Self> {
        let mut values = request.get_all(RANGE).iter();
        let Some(value) = values.next() else { return Some(Self::Whole) };
        let (unit, span) = value.to_str().ok()?.trim().split_once('=')?;
        let wanted = match span.trim().split_once('-')? {
            ("", count) => Self::Last(number(count).filter(|&count| count > 0)?),
            (first, "") => Self::Span(number(first)?, None),
            (first, last) => {
                let (start, end) = (number(first)?, number(last)?.saturating_add(1));
                (start < end).then_some(Self::Span(start, Some(end)))?
            }
        };
        (unit.eq_ignore_ascii_case("bytes") && values.next().is_none()).then_some(wanted)
    }

    /// The start and the exclusive end of the wanted bytes, in a file of this `length`.
    pub(crate) fn within(self, length: Option<u64>) -> (u64, Option<u64>) {
        match self {
            Self::Whole => (0, length),
            Self::Span(start, end) => (start, end.into_iter().chain(length).min()),
            Self::Last(count) => (length.unwrap_or(0).saturating_sub(count), length),
        }
    }
}

/// The `Range` for the bytes from `start`. It names the last byte if it can, since some servers
/// ignore a range with an open end.
pub(crate) fn header(start: u64, end: Option<u64>) -> Option<HeaderValue> {
    let last = end.and_then(|end| end.checked_sub(1)).map(|last| last.to_string());
    format!("bytes={start}-{}", last.unwrap_or_default()).parse().ok()
}

/// The length that a body must reach. `size` is what the body says of itself, and that is too small
/// if a layer below took a cut for the end and buffered what it had.
pub(crate) fn body_length(headers: &HeaderMap, size: Option<u64>) -> Option<u64> {
    // `Transfer-Encoding` overrides `Content-Length` (RFC 9112, section 6.3).
    let stated = headers.get(CONTENT_LENGTH).filter(|_| !headers.contains_key(TRANSFER_ENCODING));
    stated.and_then(|value| value.to_str().ok()?.parse().ok()).max(size)
}

/// A `Content-Range`. A part that is `*` is `None`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ContentRange {
    /// The start, and the exclusive end.
    pub(crate) span: Option<(u64, u64)>,
    /// The length of the whole file.
    pub(crate) length: Option<u64>,
}

impl ContentRange {
    /// `None` if the response has no valid one.
    pub(crate) fn of(response: &HeaderMap) -> Option<Self> {
        let (unit, rest) = response.get(CONTENT_RANGE)?.to_str().ok()?.trim().split_once(' ')?;
        let (span, length) = rest.split_once('/').filter(|_| unit.eq_ignore_ascii_case("bytes"))?;
        let length = if length == "*" { None } else { Some(number(length)?) };
        if span == "*" {
            return Some(Self { span: None, length });
        }
        let (first, last) = span.split_once('-')?;
        let (start, end) = (number(first)?, number(last)?.checked_add(1)?);
        (start < end).then_some(Self { span: Some((start, end)), length })
    }
}

fn number(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    #[test]
    fn a_content_range_is_read_strictly() {
        let of = |text| ContentRange::of(&headers(&[("content-range", text)]));
        let content_range = |text| of(text).map(|range| (range.span, range.length));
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
    fn a_body_must_reach_its_content_length() {
        let stated = ("content-length", "10");
        assert_eq!(body_length(&headers(&[stated]), None), Some(10));
        assert_eq!(body_length(&headers(&[stated]), Some(4)), Some(10));
        assert_eq!(body_length(&headers(&[]), Some(4)), Some(4));
        assert_eq!(body_length(&headers(&[stated, ("transfer-encoding", "chunked")]), None), None);
    }
}
