//! Building errors that reqwest's predicates recognise.
//!
//! `reqwest::Error` has no public constructor, and `Error::Middleware` answers false to
//! `is_timeout()`. So our errors are passed through library code that wraps them, without any I/O.

use std::future::{Ready, ready};
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::Uri;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use reqwest_middleware::Error;
use tower_service::Service;
use url::Url;

use crate::report::{BoxError, CallError, ErrorKind, Refusal, Timeout};
use crate::util::sync::Lock;

/// The error of a call that was refused before any attempt.
pub(crate) fn refusal_error(refusal: Refusal, url: &Url) -> Error {
    match refusal {
        Refusal::Deadline(timeout) => timeout_error(timeout, url),
        refusal => Error::middleware(CallError::refused(refusal)),
    }
}

/// The error of a write that was not sent again after the server refused its stream.
pub(crate) fn refused_stream_error(url: &Url) -> Error {
    let text = "a refused stream does not prove that the write did not act, so it was not sent \
                again; `repeat` or a `classifier` can allow that";
    request_error(CallError::worded(ErrorKind::ConnectionLost, text), url)
}

/// An error for which `is_timeout()` holds, and `is_connect()` too if that is what timed out.
pub(crate) fn timeout_error(timeout: Timeout, url: &Url) -> Error {
    let mut source: BoxError = CallError::timeout(timeout).into();
    if let Timeout::Connect(_) = timeout {
        source = as_connect_error(source);
    }
    request_error(source, url)
}

/// The error that reqwest would give for a request to `url` that failed with `source`.
pub(crate) fn request_error(source: impl Into<BoxError>, url: &Url) -> Error {
    as_reqwest_error(source.into()).with_url(url.clone()).into()
}

pub(crate) fn lost_connection_error(message: &str) -> Error {
    as_reqwest_error(io::Error::new(io::ErrorKind::ConnectionAborted, message).into()).into()
}

pub(crate) fn as_reqwest_error(source: BoxError) -> reqwest::Error {
    let failing = StreamBody::new(stream::iter([Err::<Frame<Bytes>, _>(source)]));
    match reqwest::Body::wrap(failing).frame().now_or_never() {
        Some(Some(Err(error))) => error,
        _ => unreachable!("the body's first frame is an error"),
    }
}

/// `is_connect()` looks for the error type of hyper's client. To get one, this runs a hyper client
/// with a connector that always fails.
pub(crate) fn as_connect_error(source: BoxError) -> BoxError {
    let connector = FailingConnector(Arc::new(Lock::new(Some(source))));
    let mut builder = Client::builder(TokioExecutor::new());
    let client = builder.pool_max_idle_per_host(0).build::<_, String>(connector.clone());
    match client.get(Uri::from_static("http://localhost")).now_or_never() {
        Some(Err(error)) => error.into(),
        _ => connector.take_error(),
    }
}

#[derive(Clone)]
struct FailingConnector(Arc<Lock<Option<BoxError>>>);

impl FailingConnector {
    fn take_error(&self) -> BoxError {
        self.0.lock().take().unwrap_or_else(|| "the connect failed".into())
    }
}

impl Service<Uri> for FailingConnector {
    type Response = TokioIo<tokio::net::TcpStream>;
    type Error = BoxError;
    type Future = Ready<Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        ready(Err(self.take_error()))
    }
}
