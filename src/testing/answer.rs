//! What a fake server does with one request.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_RANGE, TRAILER};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use http_body::Frame;
use reqwest::{Response, ResponseBuilderExt};
use siphasher::sip::SipHasher13;

use super::received::Received;
use crate::transfer::download::range::Wanted;
use crate::transport::fake;
use crate::util::time::pause;

/// Longer than any test waits.
const NEVER: Duration = Duration::from_secs(1_000_000);
/// A cut waits this long, so that the reader first gets the bytes before it.
const BEFORE_CUT: Duration = Duration::from_millis(5);

/// What a [`FakeServer`](super::FakeServer) does with one request.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::testing::Answer;
///
/// let throttled = Answer::status(429).header("retry-after", "2");
/// let proxy_gave_up = Answer::status(504).after(Duration::from_secs(8)).applied(true);
/// let broken_download = Answer::status(200).header("content-length", "10").body("half").then_cut();
/// ```
///
/// # Panics
///
/// A method panics if it is given a status or a header that HTTP does not allow.
#[derive(Clone, Debug)]
#[must_use]
pub struct Answer {
    delay: Duration,
    /// `None` closes the connection.
    status: Option<StatusCode>,
    pub(crate) is_applied: bool,
    headers: HeaderMap,
    body: Bytes,
    /// What follows `body`, each after its delay.
    pieces: Vec<(Duration, Piece)>,
}

#[derive(Clone, Debug)]
enum Piece {
    Data(Bytes),
    Trailers(HeaderMap),
    Cut,
}

impl Answer {
    /// Responds with this status. A write counts as applied if it is a 2xx.
    #[track_caller]
    pub fn status(status: u16) -> Self {
        let status = StatusCode::from_u16(status).expect("a status has three digits");
        Self { status: Some(status), is_applied: status.is_success(), ..Self::closed() }
    }

    /// Serves a file as a web server does: with an `ETag` that follows from its bytes, and as a 206
    /// if `request` asks for a range. Give it a shorter [`body`](Self::body) to cut it.
    pub fn file(request: &Received, file: impl Into<Bytes>) -> Self {
        let (file, headers) = (file.into(), &request.headers);
        let length = file.len() as u64;
        let etag = format!("\"{:x}\"", SipHasher13::new().hash(&file));
        let is_same = headers.get(IF_RANGE).is_none_or(|known| *known == etag);
        let wanted = Wanted::of(headers).filter(|_| is_same).unwrap_or(Wanted::Whole);
        let (start, end) = wanted.within(Some(length));
        let end = end.unwrap_or(length);
        let head = match wanted {
            Wanted::Whole => Self::status(200),
            _ if start < end => Self::status(206)
                .header(CONTENT_RANGE, format!("bytes {start}-{}/{length}", end - 1)),
            _ => return Self::status(416).header(CONTENT_RANGE, format!("bytes */{length}")),
        };
        let body = file.slice(start as usize..end as usize);
        head.header(ETAG, etag).header(CONTENT_LENGTH, body.len().to_string()).body(body)
    }

    /// Applies the write, and then closes the connection, so that the reply is lost.
    pub fn lost() -> Self {
        Self::closed().applied(true)
    }

    /// Reads the request, and closes the connection without applying it.
    pub fn closed() -> Self {
        Self {
            delay: Duration::ZERO,
            status: None,
            is_applied: false,
            headers: HeaderMap::new(),
            body: Bytes::new(),
            pieces: Vec::new(),
        }
    }

    /// Reads the request, and then neither applies it nor responds.
    pub fn silence() -> Self {
        Self::closed().after(NEVER)
    }

    /// Says whether a write takes effect, whatever the client is told. It does so when it arrives.
    pub fn applied(self, is_applied: bool) -> Self {
        Self { is_applied, ..self }
    }

    /// Waits before it responds, or closes the connection.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Adds a header to the response.
    #[track_caller]
    pub fn header(mut self, name: impl AsRef<str>, value: impl AsRef<[u8]>) -> Self {
        let (name, value) = field(name.as_ref(), value.as_ref());
        self.headers.append(name, value);
        self
    }

    /// The body, which comes with the head.
    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// Adds `data` to the body, this long after what came before it.
    pub fn chunk(self, delay: Duration, data: impl Into<Bytes>) -> Self {
        self.piece(delay, Piece::Data(data.into()))
    }

    /// Ends the body with a trailer.
    #[track_caller]
    pub fn trailer(self, name: impl AsRef<str>, value: impl AsRef<[u8]>) -> Self {
        let trailers = HeaderMap::from_iter([field(name.as_ref(), value.as_ref())]);
        self.header(TRAILER, name.as_ref()).piece(Duration::ZERO, Piece::Trailers(trailers))
    }

    /// Breaks the connection after the body so far.
    pub fn then_cut(self) -> Self {
        self.piece(BEFORE_CUT, Piece::Cut)
    }

    /// Goes silent after the body so far.
    pub fn then_stall(self) -> Self {
        self.piece(NEVER, Piece::Cut)
    }

    fn piece(mut self, delay: Duration, piece: Piece) -> Self {
        self.pieces.push((delay, piece));
        self
    }

    pub(crate) async fn play(mut self, request: &Received) -> io::Result<Response> {
        pause(self.delay).await;
        let status = self.status.ok_or(io::ErrorKind::ConnectionReset)?;
        let length =
            self.headers.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        if self.pieces.is_empty() && length > Some(self.body.len() as u64) {
            // A real connection would end before the stated length.
            self = self.then_cut();
        }
        let body = if matches!(status.as_u16(), 204 | 304) {
            reqwest::Body::default()
        } else if request.method == Method::HEAD {
            if self.pieces.is_empty() {
                self.headers.entry(CONTENT_LENGTH).or_insert(self.body.len().into());
            }
            reqwest::Body::default()
        } else if self.pieces.is_empty() {
            self.body.into()
        } else {
            fake::body(frames(self.body, self.pieces), length)
        };
        let response = http::Response::builder().status(status).url(request.url.clone()).body(body);
        let mut response = response.map_err(io::Error::other)?;
        *response.headers_mut() = self.headers;
        Ok(response.into())
    }
}

/// The same as [`Answer::status`].
impl From<u16> for Answer {
    #[track_caller]
    fn from(status: u16) -> Self {
        Self::status(status)
    }
}

#[track_caller]
fn field(name: &str, value: &[u8]) -> (HeaderName, HeaderValue) {
    let name = name.parse().expect("the header's name is not valid");
    (name, value.try_into().expect("the header's value is not valid"))
}

fn frames(
    start: Bytes,
    pieces: Vec<(Duration, Piece)>,
) -> impl Stream<Item = io::Result<Frame<Bytes>>> {
    let start = (!start.is_empty()).then_some((Duration::ZERO, Piece::Data(start)));
    stream::iter(start.into_iter().chain(pieces)).then(|(delay, piece)| async move {
        pause(delay).await;
        match piece {
            Piece::Data(data) => Ok(Frame::data(data)),
            Piece::Trailers(trailers) => Ok(Frame::trailers(trailers)),
            Piece::Cut => Err(io::ErrorKind::ConnectionReset.into()),
        }
    })
}
