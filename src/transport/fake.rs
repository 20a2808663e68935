//! What a fake server must do in reqwest's place, so that an attempt sees no difference.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryFutureExt};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use reqwest_middleware::{Error, Result};
use url::Url;

use super::connect::timed;
use super::errors::{as_connect_error, as_reqwest_error};
use super::progress::CURRENT_ATTEMPT;
use crate::report::BoxError;
use crate::util::sync::Lock;

/// Runs `dial` as the connect of the attempt, under its connect timeout if the client is prepared.
pub(crate) async fn connect(dial: impl Future<Output = io::Result<()>>, url: &Url) -> Result<()> {
    let dial = dial.err_into::<BoxError>();
    let connected = match CURRENT_ATTEMPT.try_with(Arc::clone) {
        Ok(progress) if progress.prepared => timed(dial, progress).await,
        _ => dial.await,
    };
    connected.map_err(|it| error(as_connect_error(it), url))
}

pub(crate) async fn read_body(body: Option<reqwest::Body>, url: &Url) -> Result<Bytes> {
    let body = body.unwrap_or_default();
    // hyper asks this once it has a connection, and a tracked body reports that.
    body.is_end_stream();
    let collected = body.collect().await.map_err(|it| error(io::Error::other(it), url))?;
    Ok(collected.to_bytes())
}

/// The error that reqwest would give for a request to `url` that failed with `source`.
pub(crate) fn error(source: impl Into<BoxError>, url: &Url) -> Error {
    as_reqwest_error(source.into()).with_url(url.clone())
}

/// A response's body that comes as `frames`. Like one from the network, it may state its `length`.
pub(crate) fn body(
    frames: impl Stream<Item = io::Result<Frame<Bytes>>> + Send + 'static,
    length: Option<u64>,
) -> reqwest::Body {
    reqwest::Body::wrap(Streamed { frames: Lock::new(frames.boxed()), length })
}

struct Streamed {
    /// The lock makes it `Sync`, which reqwest asks for.
    frames: Lock<BoxStream<'static, io::Result<Frame<Bytes>>>>,
    length: Option<u64>,
}

impl Body for Streamed {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.frames.lock().poll_next_unpin(cx)
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
