//! What a response's media type says about its body: whether it is a stream, and where the
//! messages of that stream end.

use std::mem;

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use crate::util::headers;

pub(super) const EVENT_STREAM: &[u8] = b"text/event-stream";

pub(super) fn media_type(headers: &HeaderMap) -> &[u8] {
    let value = headers::find(headers, &CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    value.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii()
}

/// Whether the media type says that the body is a series of messages, with pauses between them.
pub(super) fn is_stream(headers: &HeaderMap) -> bool {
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

pub(super) fn is_json(media_type: &[u8]) -> bool {
    let mut suffixes = media_type.rsplit(|&byte| byte == b'/' || byte == b'+');
    let is_stream = media_type.eq_ignore_ascii_case(b"application/stream+json");
    !is_stream && suffixes.next().is_some_and(|suffix| suffix.eq_ignore_ascii_case(b"json"))
}

/// The parts in which a classifier is shown a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    Events,
    Lines,
    Bytes,
}

impl Framing {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let media_type = media_type(headers);
        let names_json = || media_type.windows(4).any(|word| word.eq_ignore_ascii_case(b"json"));
        match is_stream(headers) {
            true if media_type.eq_ignore_ascii_case(EVENT_STREAM) => Self::Events,
            true if names_json() => Self::Lines,
            _ => Self::Bytes,
        }
    }

    /// How many whole parts `body` starts with. Comments and empty lines are none.
    pub(crate) fn count(self, body: &[u8]) -> usize {
        if self == Self::Bytes {
            return body.len();
        }
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let (mut count, mut has_data, mut follows_cr) = (0, false, false);
        for line in body.split_inclusive(|byte| b"\r\n".contains(byte)) {
            match (self, line) {
                (_, b"\n") if follows_cr => {}
                (Self::Events, b"\n" | b"\r") => count += usize::from(mem::take(&mut has_data)),
                (Self::Events, _) => has_data |= line.starts_with(b"data"),
                (_, [_, .., b'\n' | b'\r']) => count += 1,
                _ => {}
            }
            follows_cr = line.ends_with(b"\r");
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_whole_at_the_empty_line_after_its_data() {
        for (body, events) in [
            ("data: a\n", 0),
            ("data: a\r\n", 0),
            ("data: a\r\n\r", 1),
            ("data: a\r\rdata\n\ndata: c", 2),
            ("\u{feff}data: a\ndata: b\n\n\n", 1),
            (": data\n\nretry: 5\n\n", 0),
        ] {
            assert_eq!(Framing::Events.count(body.as_bytes()), events, "{body:?}");
        }
        assert_eq!(Framing::Lines.count(b"\n{}\r\n\r\n{}\n{"), 2);
    }
}
