//! The state of one download: its offset, and how it resumes after an interruption.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, IF_RANGE, RANGE, TRANSFER_ENCODING};
use http::{Extensions, HeaderValue, Method, StatusCode};
use reqwest::{Request, Response};
use reqwest_middleware::{ClientWithMiddleware, Error};
use tokio::time::{Instant, sleep_until};

use super::error::Cause;
use super::version::Version;
use super::{Download, OnProgress, Progress};
use crate::config::defaults;
use crate::report::{ErrorKind, History};
use crate::retry::{Backoff, Circumstances, Class, Ending};
use crate::scope;
use crate::util::jitter;
use crate::util::time::after;

pub(super) struct Transfer {
    client: ClientWithMiddleware,
    request: Request,
    extensions: Extensions,
    backoff: Backoff,
    max_fruitless: u32,
    on_progress: Option<OnProgress>,
    /// `None` until the first response.
    version: Option<Version>,
    /// The response being read, and the offset at which a resumed one must end.
    reading: Option<(Response, Option<u64>)>,
    received: u64,
    resumes: u32,
    /// Resumes since the last new byte.
    fruitless: u32,
}

/// Why a request or its response ended early.
enum Break {
    Final(Cause),
    /// Another request may get further, after at least this wait.
    Transient(Cause, Option<Duration>),
}

impl Break {
    /// Classifies a call that failed before it delivered any bytes.
    fn after(history: &History, cause: Cause) -> Self {
        match history.ending() {
            Ending::Transient | Ending::NotSent => Self::Transient(cause, history.retry_after()),
            Ending::Success | Ending::Permanent | Ending::NotRetried => Self::Final(cause),
        }
    }
}

impl Transfer {
    pub(super) fn new(download: Download) -> Result<Self, Cause> {
        let Download { mut request, backoff, max_fruitless, on_progress } = download;
        backoff.validate().map_err(Cause::Setting)?;
        let extensions = std::mem::take(request.extensions());
        let (client, request) = request.build_split();
        let mut request = request.map_err(|error| Cause::Transport(error.without_url().into()))?;
        if request.method() != Method::GET || request.headers().contains_key(RANGE) {
            return Err(Cause::Unsuitable("it must be a GET without a `Range` of its own"));
        }
        // reqwest may decompress the body, and the server cannot use an offset into the
        // decompressed bytes.
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let (version, reading) = (None, None);
        Ok(Self {
            client,
            request,
            extensions,
            backoff,
            max_fruitless,
            on_progress,
            version,
            reading,
            received: 0,
            resumes: 0,
            fruitless: 0,
        })
    }

    /// The next bytes, or `None` when the file is whole.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Cause> {
        loop {
            match self.read().await {
                Ok(chunk) => return Ok(chunk),
                Err(Break::Final(cause)) => return Err(cause),
                Err(Break::Transient(..)) if self.length() == Some(self.received) => {
                    return Ok(None);
                }
                Err(Break::Transient(cause, wait)) => {
                    self.pause(cause, wait.unwrap_or_default()).await?
                }
            }
        }
    }

    async fn read(&mut self) -> Result<Option<Bytes>, Break> {
        let (mut response, end) = match self.reading.take() {
            Some(reading) => reading,
            None => self.open().await?,
        };
        let Some(chunk) = response.chunk().await.map_err(broken_body)? else {
            // A server may send only part of the requested range. If the file's length is unknown,
            // only another request can show that a resumed response reached the end.
            let is_whole = self.length().map_or(end.is_none(), |length| length == self.received);
            return if is_whole {
                Ok(None)
            } else {
                Err(Break::Transient(Cause::EndedEarly, None))
            };
        };
        self.received += chunk.len() as u64;
        if end.is_some_and(|end| self.received > end) {
            return Err(Break::Final(Cause::BadRange(
                "the body is longer than its `Content-Range`",
            )));
        }
        if !chunk.is_empty() {
            self.fruitless = 0;
        }
        self.reading = Some((response, end));
        self.report();
        Ok(Some(chunk))
    }

    async fn open(&mut self) -> Result<(Response, Option<u64>), Break> {
        let unsuitable = Cause::Unsuitable("its body is a stream");
        let mut request = self.request.try_clone().ok_or(Break::Final(unsuitable))?;
        let resumed = self.version.as_mut().filter(|_| self.received > 0);
        if let Some(validator) = resumed.as_ref().and_then(|version| version.validator.clone()) {
            request.headers_mut().insert(IF_RANGE, validator);
            let range = format!("bytes={}-", self.received).parse();
            request.headers_mut().extend(range.map(|range| (RANGE, range)));
        }
        let mut extensions = self.extensions.clone();
        let result = self.client.execute_with_extensions(request, &mut extensions).await;
        let history = history_of(&self.request, &result);
        let response = match result {
            Ok(response) => response,
            Err(error) => return Err(Break::after(&history, Cause::Transport(error))),
        };
        if History::of(&response).is_some_and(|history| !history.may_resend) {
            self.max_fruitless = 0;
        }
        let status = response.status();
        if !status.is_success()
            && let transient @ Break::Transient(..) = Break::after(&history, Cause::Status(status))
        {
            return Err(transient);
        }
        let Some(version) = resumed else {
            if !matches!(status, StatusCode::OK | StatusCode::NON_AUTHORITATIVE_INFORMATION) {
                return Err(Break::Final(Cause::Status(status)));
            }
            self.version = Some(Version::new(response.headers(), response.content_length()));
            self.report();
            return Ok((response, None));
        };
        let end = version.check_resumed(status, response.headers(), self.received);
        match end.map_err(Break::Final)? {
            end if end == self.received => Err(Break::Transient(Cause::EndedEarly, None)),
            _ if may_be_decoded(&response) => Err(Break::Final(Cause::BadRange(
                "the resumed response has no length, so it may be compressed",
            ))),
            end => Ok((response, Some(end))),
        }
    }

    /// Waits before the next request, or fails with `cause` if no more requests are allowed.
    async fn pause(&mut self, cause: Cause, asked: Duration) -> Result<(), Cause> {
        // Before the first response there is nothing to resume, and the client's own retries are
        // enough.
        let Some(version) = &self.version else {
            return Err(cause);
        };
        if self.received > 0 && version.validator.is_none() {
            return Err(Cause::NoValidator(Box::new(cause)));
        }
        let at =
            after(Instant::now(), asked.max(self.backoff.wait(self.fruitless, jitter::sample())));
        if self.fruitless >= self.max_fruitless
            || asked > defaults::MAX_RETRY_AFTER
            || !scope::allows_until(at)
        {
            return Err(cause);
        }
        self.fruitless += 1;
        self.resumes = self.resumes.saturating_add(1);
        sleep_until(at).await;
        Ok(())
    }

    fn length(&self) -> Option<u64> {
        self.version.as_ref()?.length
    }

    fn report(&mut self) {
        let progress =
            Progress { received: self.received, total: self.length(), resumes: self.resumes };
        if let Some(on_progress) = &mut self.on_progress {
            on_progress(&progress);
        }
    }
}

/// A server may send a compressed file whatever `Accept-Encoding` says. reqwest then decodes it and
/// removes `Content-Encoding` and `Content-Length`, so the missing length is the only sign.
fn may_be_decoded(response: &Response) -> bool {
    response.content_length().is_none() && !response.headers().contains_key(TRANSFER_ENCODING)
}

fn history_of(request: &Request, result: &Result<Response, Error>) -> History {
    let recorded = result.as_ref().map_or_else(|error| History::of_error(error), History::of);
    recorded.cloned().unwrap_or_else(|| {
        History::from_result(request.method(), request.url(), result, Circumstances::default())
    })
}

fn broken_body(error: reqwest::Error) -> Break {
    let error = error.without_url().into();
    let kind = ErrorKind::of(&error);
    // With a deadline the user has limited the whole response, and a resume would bypass that
    // limit.
    if kind != ErrorKind::Deadline && Class::of_error(kind).is_transient() {
        Break::Transient(Cause::Transport(error), None)
    } else {
        Break::Final(Cause::Transport(error))
    }
}
