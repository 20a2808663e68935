//! Sending a download's requests, and judging how they fail.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONNECTION, TRANSFER_ENCODING};
use http::{Extensions, HeaderMap, HeaderValue, Method, StatusCode, Version};
use reqwest::{Request, Response};
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};

use super::error::{DownloadCause, Interruption};
use super::mirrors::Mirrors;
use super::range::Wanted;
use crate::config::CallOptions;
use crate::report::{Class, ErrorKind, History};
use crate::retry::Ending;
use crate::scope;
use crate::state::PartitionName;

pub(crate) struct Source {
    client: ClientWithMiddleware,
    pub(crate) request: Request,
    extensions: Extensions,
    /// Whether `Repeat` allows another request. It is false until the first response.
    pub(crate) may_resend: bool,
    pub(crate) wanted: Wanted,
    pub(crate) mirrors: Mirrors,
}

impl Source {
    pub(crate) fn new(mut builder: RequestBuilder) -> Result<Self, DownloadCause> {
        let extensions = std::mem::take(builder.extensions());
        let (client, request) = builder.build_split();
        let mut request =
            request.map_err(|error| DownloadCause::Transport(error.without_url().into()))?;
        if request.method() != Method::GET {
            return Err(DownloadCause::Unsuitable("it must be a GET"));
        }
        let rule = "its `Range` must be one of `bytes=a-b`, `bytes=a-` and `bytes=-n`";
        let wanted = Wanted::of(request.headers()).ok_or(DownloadCause::Unsuitable(rule))?;
        // reqwest may decompress the body, and the server cannot use an offset into the
        // decompressed bytes.
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let mirrors = Mirrors::default();
        Ok(Self { client, request, extensions, may_resend: false, wanted, mirrors })
    }

    /// The partition that the request's options or the current scope name.
    pub(crate) fn partition(&self) -> Option<PartitionName> {
        let own =
            self.extensions.get::<CallOptions>().and_then(|options| options.partition.clone());
        own.or_else(|| scope::current()?.options.partition.clone())
    }

    /// Makes one call, with `extra` headers. A transient status is an interruption.
    pub(crate) async fn send(&mut self, extra: HeaderMap) -> Result<Response, Interruption> {
        let unsuitable = DownloadCause::Unsuitable("its body is a stream");
        let mut request = self.request.try_clone().ok_or(Interruption::Final(unsuitable))?;
        request.headers_mut().extend(extra);
        let mut extensions = self.extensions.clone();
        if let Some(affinity) = self.mirrors.affinity() {
            extensions.get_or_insert_default::<CallOptions>().affinity = Some(affinity);
        }
        let call = self.client.execute_with_extensions(request, &mut extensions);
        let result = self.mirrors.rounds.run(call).await;
        let recorded = result.as_ref().map_or_else(|error| History::of_error(error), History::of);
        let (method, url) = (self.request.method(), self.request.url());
        let history =
            recorded.cloned().unwrap_or_else(|| History::from_result(method, url, &result));
        let response =
            result.map_err(|error| failed_call(&history, DownloadCause::Transport(error)))?;
        self.may_resend = History::of(&response).is_none_or(|history| history.may_resend);
        let status = response.status();
        match failed_call(&history, DownloadCause::Status(status)) {
            transient @ Interruption::Transient(..) if !status.is_success() => Err(transient),
            _ => Ok(response),
        }
    }
}

/// A response that is being read.
pub(crate) struct Body {
    pub(crate) response: Response,
    /// The offset at which it must end, if it is a range.
    pub(crate) end: Option<u64>,
}

impl Body {
    pub(crate) async fn chunk(&mut self) -> Result<Option<Bytes>, Interruption> {
        self.response.chunk().await.map_err(|error| {
            let error = error.without_url().into();
            let kind = ErrorKind::of(&error);
            let cause = DownloadCause::Transport(error);
            match kind {
                // The user has limited the whole response, and a resume would bypass that limit.
                ErrorKind::Deadline => Interruption::Final(cause),
                _ if Class::of_error(kind).is_transient() => {
                    Interruption::Transient(cause, Duration::ZERO)
                }
                // A range from the middle of a compressed file cannot be decoded.
                ErrorKind::InvalidResponse if self.end.is_some() => {
                    Interruption::CannotResume(cause)
                }
                _ => Interruption::Final(cause),
            }
        })
    }
}

/// Whether a response with this status has the file from its first byte.
pub(crate) fn is_whole_file(status: StatusCode) -> bool {
    matches!(status, StatusCode::OK | StatusCode::NON_AUTHORITATIVE_INFORMATION)
}

/// Whether another endpoint may have the bytes. S3 answers 403 for a file that it lacks.
pub(crate) fn may_be_elsewhere(cause: &DownloadCause) -> bool {
    match cause {
        DownloadCause::Status(status) => matches!(status.as_u16(), 403 | 404 | 410 | 416),
        other => matches!(other, DownloadCause::BadRange(_) | DownloadCause::Changed),
    }
}

/// Whether the endpoint has sent something that cannot be decoded.
pub(crate) fn is_garbled(cause: &DownloadCause) -> bool {
    matches!(cause, DownloadCause::Transport(error) if ErrorKind::of(error) == ErrorKind::InvalidResponse)
}

/// Whether the body ends where its connection does. A server that dies then looks like one that has
/// finished.
pub(crate) fn may_end_with_connection(response: &Response) -> bool {
    may_be_decoded(response)
        && response.version() <= Version::HTTP_11
        && (says_close(response) || response.remote_addr().is_some())
}

pub(crate) fn says_close(response: &Response) -> bool {
    let is_close = |value: &HeaderValue| value.as_bytes().eq_ignore_ascii_case(b"close");
    response.version() == Version::HTTP_10
        || response.headers().get(CONNECTION).is_some_and(is_close)
}

/// Whether the `Range` header may have caused this status, so that a request without it may work.
pub(crate) fn may_be_due_to_range(status: StatusCode) -> bool {
    status.is_success() || matches!(status.as_u16(), 400 | 412 | 416 | 501)
}

/// A server may send a compressed file whatever `Accept-Encoding` says. reqwest then decodes it and
/// removes `Content-Encoding` and `Content-Length`, so the missing length is the only sign.
pub(crate) fn may_be_decoded(response: &Response) -> bool {
    response.content_length().is_none() && !response.headers().contains_key(TRANSFER_ENCODING)
}

/// Classifies a call that failed before it delivered any bytes.
fn failed_call(history: &History, cause: DownloadCause) -> Interruption {
    match history.ending() {
        Ending::Transient | Ending::NotSent => {
            Interruption::Transient(cause, history.retry_after().unwrap_or_default())
        }
        Ending::Success | Ending::Permanent | Ending::NotRetried => Interruption::Final(cause),
    }
}
