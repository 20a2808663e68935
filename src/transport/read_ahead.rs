//! How much of a response's body is read before `send()` returns.
//!
//! A failure while reading ahead can be retried. But the caller of a streaming API wants the first
//! bytes at once, so `send()` waits only for a body that looks like a small document.

use std::time::Duration;

use http::HeaderMap;

use super::media_type::{EVENT_STREAM, is_json, media_type};

/// The longest wait for a body of unknown length. A slower body is treated as a stream.
const UNKNOWN_LENGTH_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReadAhead {
    pub(crate) bytes: usize,
    /// With `None`, only the call's timeouts limit the wait.
    pub(crate) time: Option<Duration>,
}

impl ReadAhead {
    /// To find out whether a body of up to `limit` bytes arrives whole.
    #[inline]
    pub(crate) fn to_verify(
        headers: &HeaderMap,
        length: Option<u64>,
        limit: usize,
    ) -> Option<Self> {
        let media_type = media_type(headers);
        let whole = match length {
            Some(length) => {
                length <= limit as u64 && !media_type.eq_ignore_ascii_case(EVENT_STREAM)
            }
            None => is_json(media_type),
        };
        // Read one extra byte, to see the end of a body of exactly `limit` bytes.
        (whole && limit > 0).then(|| Self::to_peek(length, limit.saturating_add(1)))
    }

    /// To show a classifier the first `bytes`.
    #[inline]
    pub(crate) fn to_peek(length: Option<u64>, bytes: usize) -> Self {
        Self { bytes, time: length.is_none().then_some(UNKNOWN_LENGTH_WAIT) }
    }

    /// Limits the wait beside a streamed upload. The rest of the body may be an answer to chunks
    /// that the caller sends only once it has the response.
    pub(crate) fn beside_upload(self, is_streamed: bool) -> Self {
        Self { time: self.time.or(is_streamed.then_some(UNKNOWN_LENGTH_WAIT)), ..self }
    }

    /// Limits the wait to that of `other`.
    pub(crate) fn in_time_of(self, other: Option<Self>) -> Self {
        Self { time: self.time.into_iter().chain(other.and_then(|other| other.time)).min(), ..self }
    }

    /// To free the connection of a response that is about to be retried after `wait`.
    pub(crate) fn to_drain(wait: Duration) -> Self {
        let time = wait.clamp(Duration::from_millis(10), Duration::from_secs(1));
        Self { bytes: 64 * 1024, time: Some(time) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    #[test]
    fn only_small_documents_are_verified() {
        for (media_type, length, expected) in [
            ("image/png", Some(100), Some(None)),
            ("application/json", Some(101), None),
            ("Application/JSON; charset=utf-8", None, Some(Some(UNKNOWN_LENGTH_WAIT))),
            ("application/problem+json", None, Some(Some(UNKNOWN_LENGTH_WAIT))),
            ("application/x-ndjson", None, None),
            ("application/stream+json", None, None),
            ("text/plain", None, None),
            ("text/event-stream ; x=y", Some(10), None),
        ] {
            let plan = ReadAhead::to_verify(&headers(&[("content-type", media_type)]), length, 100);
            assert_eq!(plan.map(|plan| plan.time), expected, "{media_type}");
        }
    }

    #[test]
    fn a_drain_is_capped_in_bytes_and_in_time() {
        for (wait, time) in [(0, 10), (200, 200), (60_000, 1000)] {
            let expected = ReadAhead { bytes: 65_536, time: Some(Duration::from_millis(time)) };
            assert_eq!(ReadAhead::to_drain(Duration::from_millis(wait)), expected);
        }
    }

    #[test]
    fn a_limit_of_zero_reads_nothing() {
        let json = headers(&[("content-type", "application/json")]);
        assert_eq!(ReadAhead::to_verify(&json, None, 0), None);
    }
}
