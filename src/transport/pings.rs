//! The HTTP/2 pings of `client_builder`, which find a dead connection before a retry would use it.

use std::time::Duration;

use reqwest::ClientBuilder;

use super::READ_TIMEOUT;
use super::errors::as_reqwest_error;
use crate::report::{CallError, ErrorKind, chain};
use crate::util::time::FOREVER;

/// h2's texts for a GOAWAY with `ENHANCE_YOUR_CALM`. Streams that the server has not accepted get the
/// first. The others only see the connection close, and get the second.
const CLOSED: [&str; 2] = [
    "connection error received: detected excessive load",
    "stream closed because of a broken pipe",
];

/// A dead connection is found just before the client's read timeout runs out. A timeout below the
/// default is ignored, since an unanswered ping also ends the calls that have a longer one.
pub(crate) fn enable(builder: ClientBuilder, read: Duration) -> ClientBuilder {
    if read >= FOREVER {
        return builder;
    }
    let read = read.max(READ_TIMEOUT);
    builder.http2_keep_alive_interval(read / 2).http2_keep_alive_timeout(read * 2 / 5)
}

/// Adds the likely cause to `error`, if the server closed the connection after a silence in which
/// it may have been pinged.
#[cold]
pub(crate) fn explain(error: reqwest::Error, silence: Duration) -> reqwest::Error {
    let is_closed = |text: String| CLOSED.iter().any(|start| text.starts_with(start));
    if silence < READ_TIMEOUT / 2 || !chain(&error).map(ToString::to_string).any(is_closed) {
        return error;
    }
    let text = format!(
        "the server closed its HTTP/2 connection after {}s of silence, as it may if it limits \
         pings; the client's `read_timeout` spaces them out, and so does reqwest's \
         `http2_keep_alive_interval`",
        silence.as_secs()
    );
    let url = error.url().cloned();
    let explained = CallError::caused(ErrorKind::ConnectionLost, text, error.without_url().into());
    let explained = as_reqwest_error(explained.into());
    match url {
        Some(url) => explained.with_url(url),
        None => explained,
    }
}
