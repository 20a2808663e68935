//! What a response's media type says about its body: whether it is a stream, and where the
//! messages of that stream end.

use std::mem;

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use crate::util::headers;

pub(super) const EVENT_STREAM: &[u8] = b"text/event-stream";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) fn media_type(headers: &HeaderMap) -> &[u8] {
    let value = headers::find(headers, &CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    value.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii()
}

/// Whether the media type says that the body is a series of messages, with pauses between them.
pub(super) fn is_stream(headers: &HeaderMap) -> bool {
    const STARTS: [&[u8]; 11] = [
        EVENT_STREAM,
        b"multipart/x-mixed-replace",
        b"application/x-ndjson",
        b"application/ndjson",
        b"application/jsonl",
        b"application/x-jsonl",
        b"application/json-seq",
        b"application/stream+",
        b"application/grpc",
        b"application/connect+",
        b"application/vnd.amazon.eventstream",
    ];
    let media_type = media_type(headers);
    STARTS.iter().any(|start| {
        media_type.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start))
    })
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
}

/// Counts the whole parts of a body as it grows. It looks at each byte once.
#[derive(Default)]
pub(crate) struct PartCounter {
    scanned: usize,
    line_start: usize,
    has_data: bool,
    count: usize,
}

impl PartCounter {
    /// How many whole parts `body` starts with. Comments and empty lines do not count.
    pub(crate) fn count(&mut self, framing: Framing, body: &[u8]) -> usize {
        if framing == Framing::Bytes {
            return body.len();
        }
        let new = mem::replace(&mut self.scanned, body.len())..body.len();
        for end in new.filter(|&at| matches!(body[at], b'\r' | b'\n')) {
            let start = mem::replace(&mut self.line_start, end + 1);
            let line = &body[start..end];
            let line = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| start == 0).unwrap_or(line);
            match (framing, line) {
                _ if body[..=end].ends_with(b"\r\n") => {}
                (Framing::Events, []) => self.count += usize::from(mem::take(&mut self.has_data)),
                (Framing::Events, _) => self.has_data |= line.starts_with(b"data"),
                _ => self.count += usize::from(!line.is_empty()),
            }
        }
        self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The count is the same if the body comes byte by byte.
    fn count(framing: Framing, body: &[u8]) -> usize {
        let mut counter = PartCounter::default();
        let counts =
            Vec::from_iter((1..=body.len()).map(|end| counter.count(framing, &body[..end])));
        assert_eq!(counts.last(), Some(&PartCounter::default().count(framing, body)));
        counter.count
    }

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
            assert_eq!(count(Framing::Events, body.as_bytes()), events, "{body:?}");
        }
        assert_eq!(count(Framing::Lines, b"\n{}\r\n\r\n{}\n{"), 2);
    }
}
