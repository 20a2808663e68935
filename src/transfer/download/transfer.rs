//! The state of one download: its offset, and how it resumes or starts over after a break.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT_RANGES;
use http::{HeaderMap, StatusCode};
use reqwest::Response;
use tokio::time::{Instant, sleep_until};

use super::error::{DownloadCause, Interruption};
use super::progress::{self, OnProgress, Progress};
use super::range;
use super::resumes::Resumes;
use super::source::{self, Body, Requester};
use super::validator::ValidatorChoice;
use super::version::Version;
use crate::scope;
use crate::util::jitter;
use crate::util::time::after;

/// Where the bytes go. A file can take them back, and a stream cannot.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sink {
    File,
    Stream,
}

pub(crate) enum TransferEvent {
    /// The first byte of this version comes next. Any earlier bytes are void.
    Start(Version),
    Bytes(Bytes),
}

pub(crate) struct Transfer {
    pub(crate) source: Requester,
    pub(crate) validator: ValidatorChoice,
    destination: Sink,
    resumes: Resumes,
    on_progress: Option<OnProgress>,
    /// `None` until the first response, unless a saved part is continued.
    version: Option<Version>,
    /// The headers that `Progress` shows. `None` until the first response.
    headers: Option<Arc<HeaderMap>>,
    body: Option<Body>,
    offset: u64,
    /// The body has ended with its connection, and only a request for more can tell if it is whole.
    is_end_in_doubt: bool,
}

impl Transfer {
    pub(crate) fn new(
        source: Requester,
        destination: Sink,
        validator: ValidatorChoice,
        resumes: Resumes,
        on_progress: Option<OnProgress>,
    ) -> Self {
        Self {
            source,
            validator,
            destination,
            resumes,
            on_progress,
            version: None,
            headers: None,
            body: None,
            offset: 0,
            is_end_in_doubt: false,
        }
    }

    /// Makes the first request ask for what follows `offset` bytes of `version`.
    pub(crate) fn continue_from(&mut self, version: Version, offset: u64) {
        self.version = Some(version);
        self.offset = offset;
    }

    /// What happens next, or `None` when the file is whole.
    pub(crate) async fn next(&mut self) -> Result<Option<TransferEvent>, DownloadCause> {
        loop {
            match self.advance().await {
                Ok(event) => return Ok(event),
                Err(Interruption::Transient(..)) if self.length() == Some(self.offset) => {
                    return Ok(None);
                }
                Err(interruption) => self.recover(interruption).await?,
            }
        }
    }

    async fn advance(&mut self) -> Result<Option<TransferEvent>, Interruption> {
        if let Some(body) = self.body.take() {
            return self.read(body).await;
        }
        let is_resume = self.offset > 0 || self.is_end_in_doubt;
        let Some(version) = self.version.as_mut().filter(|_| is_resume) else {
            let response = self.source.send(HeaderMap::new()).await?;
            return self.start(response).map(Some);
        };
        let response = self.source.send(version.ask_from(self.offset)).await?;
        let (status, headers) = (response.status(), response.headers());
        if mem::take(&mut self.is_end_in_doubt) {
            if !may_have_more(&response, version, self.offset) {
                return Ok(None);
            } else if version.validator.is_none() {
                return Err(Interruption::Transient(DownloadCause::EndedEarly, None));
            }
        }
        if status == StatusCode::PARTIAL_CONTENT
            && version
                .validator
                .as_mut()
                .is_some_and(|known| known.compare_date_if_missing(headers))
        {
            return Box::pin(self.advance()).await;
        }
        match version.check_resumed(status, headers, self.offset) {
            Ok(end) => {
                let body = self.resume(response, end)?;
                self.read(body).await
            }
            // The server has sent the whole file, so starting over needs no other request.
            Err(_)
                if self.destination == Sink::File
                    && source::is_whole_file(status)
                    && !version.may_be_partial(headers, length_of(&response)) =>
            {
                self.start_over();
                self.start(response).map(Some)
            }
            Err(cause) if source::may_be_due_to_range(status) => {
                Err(Interruption::CannotResume(cause))
            }
            Err(cause) => Err(Interruption::Final(cause)),
        }
    }

    /// Takes `response` as the file from its first byte.
    fn start(&mut self, response: Response) -> Result<TransferEvent, Interruption> {
        if !source::is_whole_file(response.status()) {
            return Err(Interruption::Final(DownloadCause::Status(response.status())));
        }
        let version = Version::new(response.headers(), length_of(&response), &self.validator);
        self.version = Some(version.clone());
        self.headers = Some(Arc::new(response.headers().clone()));
        self.body = Some(Body { response, end: None });
        self.report();
        Ok(TransferEvent::Start(version))
    }

    /// Takes `response` as the bytes from the offset to `end`.
    fn resume(&mut self, response: Response, end: u64) -> Result<Body, Interruption> {
        if end == self.offset {
            return Err(Interruption::Transient(DownloadCause::EndedEarly, None));
        }
        if source::may_be_decoded(&response) {
            return Err(bad_range("the resumed response has no length, so it may be compressed"));
        }
        // Saved bytes count as received only now that the server has confirmed their version.
        if self.headers.is_none() {
            self.headers = Some(progress::of_whole_file(response.headers(), self.length()).into());
            self.resumes.advanced_to(self.offset);
            self.report();
        }
        Ok(Body { response, end: Some(end) })
    }

    async fn read(&mut self, mut body: Body) -> Result<Option<TransferEvent>, Interruption> {
        let Some(chunk) = body.chunk().await? else {
            // A body can end early with no error, and a server may send only part of a range. If
            // the file's length is unknown, only another request can show that a range was the
            // last.
            let is_whole = self.length().map_or(body.end.is_none(), |length| length == self.offset);
            self.is_end_in_doubt = is_whole && self.can_check_end_of(&body.response);
            return if self.is_end_in_doubt {
                Box::pin(self.advance()).await
            } else if is_whole {
                Ok(None)
            } else {
                Err(Interruption::Transient(DownloadCause::EndedEarly, None))
            };
        };
        let offset = self.offset + chunk.len() as u64;
        if body.end.is_some_and(|end| offset > end) {
            return Err(bad_range("the body is longer than its `Content-Range`"));
        }
        // Only a middleware that rewrites the body can pass the stated length, which is then void.
        if let Some(version) = &mut self.version {
            version.length = version.length.filter(|&length| offset <= length);
        }
        if !chunk.is_empty() {
            self.resumes.advanced_to(offset);
        }
        self.offset = offset;
        self.body = Some(body);
        self.report();
        Ok(Some(TransferEvent::Bytes(chunk)))
    }

    /// Whether `response` may have been cut with no sign of it, and a range could show that.
    fn can_check_end_of(&self, response: &Response) -> bool {
        let has_ranges = match response.headers().get(ACCEPT_RANGES) {
            Some(unit) => unit == "bytes",
            None => self.version.as_ref().is_some_and(|version| version.validator.is_some()),
        };
        let may_be_cut = self.length().is_none() && source::may_end_with_connection(response);
        may_be_cut && has_ranges && self.source.may_resend
    }

    /// Gets ready for the next request after an interruption, or fails if none is allowed.
    async fn recover(&mut self, interruption: Interruption) -> Result<(), DownloadCause> {
        // Before the first response there is nothing to resume, and the client's own retries are
        // enough.
        let (cause, asked) = match (interruption, &self.version) {
            (Interruption::Final(cause), _) | (Interruption::Transient(cause, _), None) => {
                return Err(cause);
            }
            (Interruption::Transient(cause, asked), Some(version)) => {
                if self.offset == 0 || version.validator.is_some() {
                    return self.pause(cause, asked).await;
                }
                (DownloadCause::NoValidator(Box::new(cause)), asked)
            }
            (Interruption::CannotResume(cause), _) => (cause, None),
        };
        if self.destination == Sink::Stream {
            return Err(cause);
        }
        self.pause(cause, asked).await?;
        self.start_over();
        Ok(())
    }

    /// Waits before the next request, or fails with `cause` if no more requests are allowed.
    async fn pause(
        &mut self,
        cause: DownloadCause,
        asked: Option<Duration>,
    ) -> Result<(), DownloadCause> {
        let wait = self.resumes.next(asked.unwrap_or_default(), jitter::sample());
        let at = wait.map(|wait| after(Instant::now(), wait));
        let at = at.filter(|&at| self.source.may_resend && scope::allows_until(at)).ok_or(cause)?;
        sleep_until(at).await;
        Ok(())
    }

    fn start_over(&mut self) {
        self.offset = 0;
        self.is_end_in_doubt = false;
        self.resumes.started_over();
    }

    fn length(&self) -> Option<u64> {
        self.version.as_ref()?.length
    }

    fn report(&mut self) {
        let length = self.length();
        let Resumes { furthest: received, count: resumes, restarts, .. } = self.resumes;
        if let (Some(on_progress), Some(headers)) = (&mut self.on_progress, &self.headers) {
            let headers = Arc::clone(headers);
            on_progress(&Progress { received, length, resumes, restarts, headers });
        }
    }
}

/// Whether the file may go on after `offset`, where a body ended that may have been cut. `response`
/// answers a request for the rest. A server without ranges cannot say, so the body counts as whole.
fn may_have_more(response: &Response, version: &Version, offset: u64) -> bool {
    let headers = response.headers();
    match response.status() {
        // If reqwest has decoded the file, it has also checked its end, and the offset means nothing.
        StatusCode::PARTIAL_CONTENT => {
            !source::may_be_decoded(response) || source::says_close(response)
        }
        // A server without ranges may give each answer a new validator, and no check would end.
        StatusCode::OK if version.differs_from(headers) => {
            headers.get(ACCEPT_RANGES).is_some_and(|unit| unit == "bytes")
                || length_of(response).is_some()
        }
        StatusCode::OK => length_of(response).is_some_and(|length| length > offset),
        status => !source::may_be_due_to_range(status),
    }
}

fn length_of(response: &Response) -> Option<u64> {
    range::body_length(response.headers(), response.content_length())
}

fn bad_range(reason: &'static str) -> Interruption {
    Interruption::CannotResume(DownloadCause::BadRange(reason))
}
