//! The errors and bodies that reqwest would make, for servers that take its place.

use std::io;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use reqwest::Url;

type Chunks = BoxStream<'static, io::Result<Bytes>>;

/// The error of a request to `url` whose connection failed in this way.
///
/// `reqwest::Error` has no public constructor, but reading a body that fails gives one.
pub(super) fn error(kind: io::ErrorKind, url: &Url) -> reqwest_middleware::Error {
    let failing = body(stream::iter([Err(kind.into())]).boxed(), None);
    failing.collect().now_or_never().unwrap().unwrap_err().with_url(url.clone()).into()
}

/// A response's body. Like one from the network, it may state its `length`.
pub(super) fn body(chunks: Chunks, length: Option<u64>) -> reqwest::Body {
    reqwest::Body::wrap(Incoming { chunks: Mutex::new(chunks), left: length })
}

struct Incoming {
    /// The lock makes it `Sync`, which reqwest asks for.
    chunks: Mutex<Chunks>,
    left: Option<u64>,
}

impl Body for Incoming {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let chunk = ready!(self.chunks.get_mut().unwrap().poll_next_unpin(cx));
        if let (Some(Ok(data)), Some(left)) = (&chunk, &mut self.left) {
            *left -= data.len() as u64;
        }
        Poll::Ready(chunk.map(|chunk| chunk.map(Frame::data)))
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
