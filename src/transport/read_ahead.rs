//! How much of a response's body is read before `send()` returns.
//!
//! A failure while reading ahead can be retried. But the caller of a streaming API wants the first
//! bytes at once, so `send()` waits only for a body that looks like a small document.

use std::time::Duration;

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use crate::util::headers;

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
        let whole = match length {
            Some(length) => length <= limit as u64,
            None => is_json(media_type(headers)),
        };
        // Read one extra byte, to see the end of a body of exactly `limit` bytes.
        Self::to_peek(headers, length, limit.saturating_add(1)).filter(|_| whole && limit > 0)
    }

    /// To show a classifier the first `bytes`.
    #[inline]
    pub(crate) fn to_peek(headers: &HeaderMap, length: Option<u64>, bytes: usize) -> Option<Self> {
        let wanted = bytes > 0 && !media_type(headers).eq_ignore_ascii_case(b"text/event-stream");
        wanted.then_some(Self { bytes, time: length.is_none().then_some(UNKNOWN_LENGTH_WAIT) })
    }

    /// Limits the wait beside a streamed upload. The rest of the body may be an answer to chunks
    /// that the caller sends only once it has the response.
    pub(crate) fn beside_upload(self, is_streamed: bool) -> Self {
        Self { time: self.time.or(is_streamed.then_some(UNKNOWN_LENGTH_WAIT)), ..self }
    }

    /// To free the connection of a response that is about to be retried after `wait`.
    pub(crate) fn to_drain(wait: Duration) -> Self {
        let time = wait.clamp(Duration::from_millis(10), Duration::from_secs(1));
        Self { bytes: 64 * 1024, time: Some(time) }
    }
}

fn media_type(headers: &HeaderMap) -> &[u8] {
    let value = headers::find(headers, &CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    value.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii()
}

/// Whether the media type says that the body is a series of messages, with pauses between them.
pub(crate) fn is_stream(headers: &HeaderMap) -> bool {
    const STARTS: [&str; 11] = [
        "text/event-stream",
        "multipart/x-mixed-replace",
        "application/x-ndjson",
        "application/ndjson",
        "application/jsonl",
        "application/x-jsonl",
        "application/json-seq",
        "application/stream+",
        "application/grpc",
        "application/connect+",
        "application/vnd.amazon.eventstream",
    ];
    let media_type = media_type(headers);
    let has = |start: &&str| {
        media_type
            .get(..start.len())
            .is_some_and(|head| head.eq_ignore_ascii_case(start.as_bytes()))
    };
    STARTS.iter().any(has)
}

fn is_json(media_type: &[u8]) -> bool {
    let mut suffixes = media_type.rsplit(|&byte| byte == b'/' || byte == b'+');
    let is_stream = media_type.eq_ignore_ascii_case(b"application/stream+json");
    !is_stream && suffixes.next().is_some_and(|suffix| suffix.eq_ignore_ascii_case(b"json"))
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
        assert_eq!(ReadAhead::to_peek(&json, None, 0), None);
    }
}
