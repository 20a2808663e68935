//! What a fake server must do in reqwest's place, so that an attempt sees no difference.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryFutureExt};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use reqwest_middleware::Result;
use url::Url;

use super::Sign;
use super::connect::timed;
use super::errors::as_connect_error;
pub(crate) use super::errors::request_error as error;
use super::foreign_body::BoxedBody;
use super::progress::CURRENT_ATTEMPT;
use crate::report::BoxError;

/// Runs `dial` as the connect of the attempt, as the connector of `client_builder` would if the
/// attempt expects that kind of client.
pub(crate) async fn connect(dial: impl Future<Output = io::Result<()>>, url: &Url) -> Result<()> {
    let dial = dial.err_into::<BoxError>();
    let connected = match CURRENT_ATTEMPT.try_with(Arc::clone) {
        Ok(progress) if progress.expects_our_client => {
            progress.signs.note(Sign::InSight);
            timed(dial, progress, Duration::MAX).await
        }
        _ => dial.await,
    };
    connected.map_err(|cause| error(as_connect_error(cause), url))
}

pub(crate) async fn read_body(body: Option<reqwest::Body>, url: &Url) -> Result<Bytes> {
    let body = body.unwrap_or_default();
    // hyper asks this once it has a connection, and a tracked body reports that.
    body.is_end_stream();
    let collected = body.collect().await.map_err(|cause| error(io::Error::other(cause), url))?;
    Ok(collected.to_bytes())
}

/// A response's body. Like one from the network, it may state its length.
pub(crate) fn body(
    frames: impl Stream<Item = io::Result<Frame<Bytes>>> + Send + 'static,
    length: Option<u64>,
) -> reqwest::Body {
    reqwest::Body::wrap(BoxedBody::new(StreamBody::new(frames), length))
}
