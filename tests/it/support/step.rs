//! What a scripted server does with one request.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, HeaderValue, Response};
use http_body::{Body, Frame, SizeHint};
use tokio::time::sleep;

use super::ms;

/// Longer than any test waits.
const NEVER: Duration = Duration::from_secs(1_000_000);

#[derive(Clone, Default)]
pub struct Step {
    delay: Duration,
    /// `None` closes the connection.
    status: Option<u16>,
    headers: HeaderMap,
    whole: Option<Bytes>,
    /// Each after its delay.
    pieces: Vec<(Duration, Piece)>,
}

#[derive(Clone)]
enum Piece {
    Data(Bytes),
    Trailers(HeaderMap),
    Cut,
}

pub fn status(status: u16) -> Step {
    Step { status: Some(status), ..Step::default() }
}

pub fn ok() -> Step {
    status(200)
}

/// Reads the request, then closes the connection.
pub fn closed() -> Step {
    Step::default()
}

/// Reads the request, then says nothing.
pub fn silence() -> Step {
    closed().after(NEVER)
}

impl Step {
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub fn header(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.headers.append(name, HeaderValue::from_bytes(value.as_ref()).unwrap());
        self
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { whole: Some(body.into()), ..self }
    }

    /// Declares a length for a body that is sent in chunks.
    pub fn length(self, length: usize) -> Self {
        self.header("content-length", length.to_string())
    }

    pub fn chunk(self, delay: Duration, data: impl Into<Bytes>) -> Self {
        self.piece(delay, Piece::Data(data.into()))
    }

    pub fn trailer(self, name: &'static str, value: &'static str) -> Self {
        let trailers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
        self.header("trailer", name).piece(ms(0), Piece::Trailers(trailers))
    }

    /// The delay lets hyper flush what came before.
    pub fn then_cut(self) -> Self {
        self.piece(ms(5), Piece::Cut)
    }

    pub fn then_stall(self) -> Self {
        self.piece(NEVER, Piece::Cut)
    }

    fn piece(mut self, delay: Duration, piece: Piece) -> Self {
        self.pieces.push((delay, piece));
        self
    }

    pub(super) async fn play(self) -> io::Result<Response<reqwest::Body>> {
        pause(self.delay).await;
        let status = self.status.ok_or(io::ErrorKind::ConnectionReset)?;
        let body = if self.pieces.is_empty() {
            self.whole.unwrap_or_default().into()
        } else {
            let stated = self.headers.get("content-length");
            let length = stated.and_then(|it| it.to_str().ok()?.parse().ok());
            let frames = Box::pin(stream::iter(self.pieces).then(|(delay, piece)| async move {
                pause(delay).await;
                match piece {
                    Piece::Data(data) => Ok(Frame::data(data)),
                    Piece::Trailers(trailers) => Ok(Frame::trailers(trailers)),
                    Piece::Cut => Err(io::Error::from(io::ErrorKind::ConnectionReset)),
                }
            }));
            reqwest::Body::wrap(Pieces { frames, length })
        };
        let mut response = Response::builder().status(status).body(body).unwrap();
        *response.headers_mut() = self.headers;
        Ok(response)
    }
}

/// A body that knows its `Content-Length`, as hyper's do.
struct Pieces {
    frames: Pin<Box<dyn Stream<Item = io::Result<Frame<Bytes>>> + Send + Sync>>,
    length: Option<u64>,
}

impl Body for Pieces {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.frames.poll_next_unpin(cx)
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

async fn pause(delay: Duration) {
    if !delay.is_zero() {
        sleep(delay).await;
    }
}
