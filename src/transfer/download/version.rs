//! Proving that a `206` continues the same bytes (RFC 9110, sections 13.1.5, 14.4 and 15.3.7).

use http::header::{CONTENT_ENCODING, CONTENT_RANGE, IF_RANGE, RANGE};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::error::DownloadCause;
use super::range::{self, ContentRange, Wanted};
use super::validator::{Validator, ValidatorChoice};

/// What the response with the first byte said of the file.
#[derive(Clone)]
pub(crate) struct Version {
    pub(crate) validator: Option<Validator>,
    pub(crate) encoding: Option<HeaderValue>,
    /// The length of the whole file.
    pub(crate) length: Option<u64>,
    /// Every offset counts from the first of these bytes.
    pub(crate) wanted: Wanted,
}

impl Version {
    pub(crate) fn new(headers: &HeaderMap, length: Option<u64>, choice: &ValidatorChoice) -> Self {
        let validator = Validator::of(headers, choice);
        Self { validator, encoding: encoding(headers).cloned(), length, wanted: Wanted::Whole }
    }

    /// How many bytes are wanted.
    pub(crate) fn size(&self) -> Option<u64> {
        let (start, end) = self.wanted.within(self.length);
        Some(end?.saturating_sub(start))
    }

    /// Checks the first response to a `request` with a `Range` of its own, and returns the offset
    /// at which its body must end.
    pub(crate) fn check_first(
        &mut self,
        status: StatusCode,
        headers: &HeaderMap,
        request: &HeaderMap,
    ) -> Result<Option<u64>, DownloadCause> {
        let condition = request.get(IF_RANGE).map(Validator::of_if_range);
        if status.is_success() && condition.is_some_and(|own| own.differs_from(headers)) {
            return Err(DownloadCause::Changed);
        }
        if status == StatusCode::PARTIAL_CONTENT {
            self.length = ContentRange::of(headers).and_then(|range| range.length);
        }
        if status.is_success() && matches!((self.wanted, self.length), (Wanted::Last(_), None)) {
            return Err(DownloadCause::BadRange("the response does not say where the file ends"));
        }
        let wants_all = self.wanted.within(self.length) == (0, self.length);
        if status == StatusCode::OK && wants_all && !self.may_be_partial(headers, self.length) {
            Ok(self.length)
        } else if status.is_success() {
            self.check_resumed(status, headers, 0).map(Some)
        } else {
            Err(DownloadCause::Status(status))
        }
    }

    /// The request headers that ask for this version's bytes from `offset`.
    pub(crate) fn ask_from(&self, offset: u64) -> HeaderMap {
        let (start, end) = self.wanted.within(self.length);
        let if_range = self.validator.as_ref().and_then(Validator::if_range).cloned();
        let headers = [(RANGE, range::header(start + offset, end)), (IF_RANGE, if_range)];
        headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// Checks the response to a request for the bytes from `offset`, and returns the offset at
    /// which its body must end.
    pub(crate) fn check_resumed(
        &mut self,
        status: StatusCode,
        headers: &HeaderMap,
        offset: u64,
    ) -> Result<u64, DownloadCause> {
        let (first, _) = self.wanted.within(self.length);
        let position = first + offset;
        let stated = ContentRange::of(headers);
        let describes_file =
            matches!(status.as_u16(), 200 | 206) || (status == 416 && stated.is_some());
        if describes_file && self.differs_from(headers) {
            return Err(DownloadCause::Changed);
        }
        let length = stated.and_then(|range| range.length);
        let (start, end) = match (status.as_u16(), stated.and_then(|range| range.span)) {
            (200, _) => return Err(DownloadCause::BadRange("the server ignores `Range`")),
            (206, span) => {
                span.ok_or(DownloadCause::BadRange("`Content-Range` is missing or malformed"))?
            }
            // A body of unknown length broke after its last byte, so the file is already complete.
            (416, None) if length == Some(position) => (position, position),
            _ => return Err(DownloadCause::Status(status)),
        };
        if self.has_other_length(length) {
            return Err(DownloadCause::Changed);
        }
        let length = self.length.or(length);
        if start != position || self.wanted.within(length).1.is_some_and(|wanted| end > wanted) {
            return Err(DownloadCause::BadRange(
                "`Content-Range` is not the range that was asked for",
            ));
        }
        if start < end && encoding(headers) != self.encoding.as_ref() {
            return Err(DownloadCause::BadRange("the `Content-Encoding` has changed"));
        }
        if let Some(validator) = self.validator.as_ref().filter(|_| start < end) {
            validator.check_repeated(headers).map_err(DownloadCause::BadRange)?;
        }
        self.length = length;
        Ok(end - first)
    }

    /// Whether a `200` to a request for a range may hold only that range. Some servers apply the
    /// range and do not change the status.
    pub(crate) fn may_be_partial(&self, headers: &HeaderMap, length: Option<u64>) -> bool {
        match ContentRange::of(headers) {
            Some(ContentRange { span: Some((0, end)), length: Some(total) }) => end != total,
            _ if headers.contains_key(CONTENT_RANGE) => true,
            _ => self.has_other_length(length) && !self.differs_from(headers),
        }
    }

    fn has_other_length(&self, stated: Option<u64>) -> bool {
        self.length.zip(stated).is_some_and(|(known, stated)| known != stated)
    }

    pub(crate) fn differs_from(&self, headers: &HeaderMap) -> bool {
        self.validator.as_ref().is_some_and(|validator| validator.differs_from(headers))
    }
}

fn encoding(headers: &HeaderMap) -> Option<&HeaderValue> {
    headers.get(CONTENT_ENCODING).filter(|name| !name.as_bytes().eq_ignore_ascii_case(b"identity"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    #[test]
    fn a_416_completes_only_the_same_version() {
        let resume = |etag| {
            let first = headers(&[("etag", "\"a\"")]);
            let mut version = Version::new(&first, None, &ValidatorChoice::Standard);
            let answer = headers(&[("etag", etag), ("content-range", "bytes */5")]);
            version.check_resumed(StatusCode::RANGE_NOT_SATISFIABLE, &answer, 5)
        };
        assert!(matches!(resume("\"a\""), Ok(5)));
        assert!(matches!(resume("\"b\""), Err(DownloadCause::Changed)));
    }

    #[test]
    fn a_resume_must_continue_the_same_bytes() {
        let etag = ("etag", "\"a\"");
        let rest = ("content-range", "bytes 4-9/10");
        for (status, pairs, expected) in [
            (206, &[etag, rest][..], "Ok(10)"),
            (206, &[etag, rest, ("content-encoding", "Identity")], "Ok(10)"),
            (206, &[etag, ("content-range", "bytes 4-6/*")], "Ok(7)"),
            (206, &[("etag", "\"b\""), rest], "Changed"),
            (206, &[etag, ("content-range", "bytes 4-10/11")], "Changed"),
            (206, &[etag, ("content-range", "bytes 4-10/*")], "not the range"),
            (206, &[etag, ("content-range", "bytes 3-9/10")], "not the range"),
            (206, &[etag], "missing or malformed"),
            (206, &[rest], "without the `ETag`"),
            (206, &[etag, rest, ("content-encoding", "gzip")], "`Content-Encoding`"),
            (200, &[etag], "ignores `Range`"),
            (416, &[etag, ("content-range", "bytes */10")], "Status(416)"),
        ] {
            let mut version = Version::new(&headers(&[etag]), Some(10), &ValidatorChoice::Standard);
            let result = version.check_resumed(status.try_into().unwrap(), &headers(pairs), 4);
            assert!(format!("{result:?}").contains(expected), "{pairs:?}: {result:?}");
        }
    }

    #[test]
    fn a_200_may_hold_only_a_part_if_its_range_or_its_length_says_so() {
        let etag = ("etag", "\"a\"");
        let version = Version::new(&headers(&[etag]), Some(10), &ValidatorChoice::Standard);
        for (pair, length, expected) in [
            (("content-range", "bytes 0-9/10"), 10, false),
            (("content-range", "bytes 0-5/10"), 6, true),
            (("content-range", "bytes 4-13/14"), 10, true),
            (etag, 10, false),
            (etag, 6, true),
            (("etag", "\"b\""), 6, false),
        ] {
            let may_be_partial = version.may_be_partial(&headers(&[pair]), Some(length));
            assert_eq!(may_be_partial, expected, "{pair:?}");
        }
    }
}
