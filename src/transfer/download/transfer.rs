//! The state of one download: its offset, and what each response adds to it.

mod recovery;

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use http::header::ACCEPT_RANGES;
use http::{HeaderMap, StatusCode};
use reqwest::Response;

use super::Download;
use super::checksum::Checksum;
use super::error::{DownloadCause, Interruption};
use super::pace::Pace;
use super::progress::{self, OnProgress, Progress};
use super::range::{self, Wanted};
use super::resumes::Resumes;
use super::source::{self, Body, Source};
use super::validator::ValidatorChoice;
use super::version::Version;
use crate::report::{Validate, require_above_zero};
use crate::transport::ReadAhead;

const MAY_BE_COMPRESSED: &str = "the partial response has no length, so it may be compressed";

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
    pub(crate) source: Source,
    pub(crate) validator: ValidatorChoice,
    pub(crate) checksum: Option<Checksum>,
    sink: Sink,
    resumes: Resumes,
    pace: Option<Pace>,
    on_progress: Option<OnProgress>,
    /// `None` until the first response, unless a saved part is continued.
    version: Option<Version>,
    /// The headers that `Progress` shows. `None` until the first response.
    headers: Option<Arc<HeaderMap>>,
    body: Option<Body>,
    offset: u64,
    /// The highest offset that `Progress` has shown.
    received: u64,
    /// The latest response has brought a byte.
    is_fruitful: bool,
    /// The body has ended with its connection, and only a request for more can tell if it is whole.
    is_end_in_doubt: bool,
    /// Why an endpoint did not have the right file. It is the error if no other gives a byte.
    refusal: Option<DownloadCause>,
}

impl Transfer {
    pub(crate) fn new(download: Download, sink: Sink) -> Result<Self, DownloadCause> {
        let Download { request, backoff, max_fruitless, pace, on_progress, .. } = download;
        let window = pace.as_ref().map(|pace| pace.window);
        let checks = backoff.validate().and(require_above_zero("min_speed", window));
        let checksum = checks.and(download.checksum.transpose()).map_err(DownloadCause::Setting)?;
        // A file with a checksum needs no validator: a bad splice is found, and it starts over.
        let needs_none = checksum.is_some() && sink == Sink::File;
        let validator = if needs_none { ValidatorChoice::Immutable } else { download.validator };
        Ok(Self {
            source: Source::new(request)?,
            validator,
            checksum,
            sink,
            resumes: Resumes::new(backoff, max_fruitless),
            pace,
            on_progress,
            version: None,
            headers: None,
            body: None,
            offset: 0,
            received: 0,
            is_fruitful: false,
            is_end_in_doubt: false,
            refusal: None,
        })
    }

    /// Makes the first request ask for what follows `offset` bytes of `version`.
    pub(crate) fn continue_from(&mut self, version: Version, offset: u64) {
        self.version = Some(version);
        self.offset = offset;
    }

    /// What happens next, or `None` when the file is whole.
    pub(crate) async fn next(&mut self) -> Result<Option<TransferEvent>, DownloadCause> {
        loop {
            // The rare paths are boxed, so that the future for each chunk stays small.
            let event = match self.body.take() {
                Some(body) => self.read(body).await,
                None => Box::pin(self.request()).await,
            };
            let interruption = match event {
                Ok(Some(event)) => return Ok(Some(event)),
                Err(Interruption::Transient(..)) if self.length() == Some(self.offset) => None,
                ended => ended.err(),
            };
            let mismatch = || self.checksum.as_ref()?.mismatch().map(Interruption::WrongBytes);
            let Some(interruption) = interruption.or_else(mismatch) else { return Ok(None) };
            Box::pin(self.recover(interruption)).await?;
        }
    }

    async fn request(&mut self) -> Result<Option<TransferEvent>, Interruption> {
        let is_resume = self.offset > 0 || self.is_end_in_doubt;
        // Reading ahead hides a slow body, so it is limited to one window. A resume reads
        // nothing ahead, since the call's own retry would drop bytes that the download can keep.
        let bytes = if is_resume { 0 } else { usize::MAX };
        let time = self.pace.as_ref().map(|pace| pace.window);
        self.source.mirrors.rounds.read_ahead = Some(ReadAhead { bytes, time });
        let Some(version) = self.version.as_mut().filter(|_| is_resume) else {
            let response = self.source.send(HeaderMap::new()).await?;
            return self.start(response).map(Some);
        };
        let response = self.source.send(version.ask_from(self.offset)).await?;
        let (status, headers) = (response.status(), response.headers());
        let is_end_check = mem::take(&mut self.is_end_in_doubt);
        if is_end_check && !may_have_more(&response, version, self.offset) {
            return Ok(None);
        } else if is_end_check && version.validator.is_none() {
            return Err(Interruption::ENDED_EARLY);
        }
        let mirrors = &mut self.source.mirrors;
        if status == StatusCode::PARTIAL_CONTENT
            && let Some(validator) = &mut version.validator
            && validator.drop_if_range_unless_dated(headers)
            && mirrors.rounds.take_attempt()
        {
            return Box::pin(self.request()).await;
        }
        let cause = match version.check_resumed(status, headers, self.offset) {
            Ok(end) if mirrors.may_continue() => {
                let body = self.resume(response, end)?;
                return self.read(body).await;
            }
            Ok(_) => DownloadCause::BadRange("after a wrong checksum, it keeps to one endpoint"),
            Err(cause) => cause,
        };
        let has_whole_file = version.wanted == Wanted::Whole
            && source::is_whole_file(status)
            && !version.may_be_partial(headers, length_of(&response));
        // A file can start over with this very response. It must not do so after an end check:
        // those are not counted as resumes, so it could go on for ever.
        let may_start_over = self.sink == Sink::File && !is_end_check;
        if has_whole_file && may_start_over && self.wait_to_go_home().is_none() {
            self.source.mirrors.home_lacks_ranges = !matches!(cause, DownloadCause::Changed);
            self.start_over();
            self.start(response).map(Some)
        } else if source::may_be_due_to_range(status) {
            Err(Interruption::CannotResume(cause))
        } else {
            Err(Interruption::Final(cause))
        }
    }

    /// Takes `response` as the wanted bytes from their start.
    fn start(&mut self, response: Response) -> Result<TransferEvent, Interruption> {
        let (status, headers) = (response.status(), response.headers());
        let mut version = Version::new(headers, length_of(&response), &self.validator);
        version.wanted = self.source.wanted;
        let end = match version.wanted {
            Wanted::Whole if source::is_whole_file(status) => Ok(None),
            Wanted::Whole => Err(DownloadCause::Status(status)),
            _ if status == StatusCode::PARTIAL_CONTENT && source::may_be_decoded(&response) => {
                Err(DownloadCause::BadRange(MAY_BE_COMPRESSED))
            }
            _ => version.check_first(status, headers, self.source.request.headers()),
        };
        let end = end.map_err(Interruption::Final)?;
        if let Some(checksum) = &mut self.checksum {
            checksum.hasher.reset();
        }
        self.source.mirrors.started();
        self.refusal = None;
        self.version = Some(version.clone());
        self.headers = Some(Arc::new(headers.clone()));
        self.body = Some(Body { response, end });
        self.report();
        Ok(TransferEvent::Start(version))
    }

    /// Takes `response` as the bytes from the offset to `end`.
    fn resume(&mut self, response: Response, end: u64) -> Result<Body, Interruption> {
        if end == self.offset {
            return Err(Interruption::ENDED_EARLY);
        }
        if source::may_be_decoded(&response) {
            return Err(bad_range(MAY_BE_COMPRESSED));
        }
        let continues_saved_part = self.headers.is_none();
        self.source.mirrors.resumed(continues_saved_part);
        self.refusal = None;
        // Saved bytes count as received only now that the server has confirmed their version.
        if continues_saved_part {
            self.headers = Some(progress::of_whole_file(response.headers(), self.length()).into());
            self.resumes.advanced_to(self.offset);
            self.report();
        }
        Ok(Body { response, end: Some(end) })
    }

    async fn read(&mut self, mut body: Body) -> Result<Option<TransferEvent>, Interruption> {
        let chunk = match &mut self.pace {
            Some(pace) => pace.chunk(&mut body).await,
            None => body.chunk().await,
        };
        let Some(chunk) = chunk? else {
            // A body can end early with no error, and a server may send only part of a range. If
            // the file's length is unknown, only another request can show that a range was the
            // last.
            let is_whole = self.length().map_or(body.end.is_none(), |length| length == self.offset);
            self.is_end_in_doubt = is_whole && self.must_check_end_of(&body.response);
            return if self.is_end_in_doubt {
                Box::pin(self.request()).await
            } else if is_whole {
                Ok(None)
            } else {
                Err(Interruption::ENDED_EARLY)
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
        if let Some(checksum) = &mut self.checksum {
            checksum.hasher.update(&chunk);
        }
        self.is_fruitful |= !chunk.is_empty();
        self.offset = offset;
        self.body = Some(body);
        self.report();
        Ok(Some(TransferEvent::Bytes(chunk)))
    }

    /// Whether `response` may have been cut with no sign of it, and a range could show that.
    fn must_check_end_of(&mut self, response: &Response) -> bool {
        let has_ranges = match response.headers().get(ACCEPT_RANGES) {
            Some(unit) => unit == "bytes",
            None => self.version.as_ref().is_some_and(|version| version.validator.is_some()),
        };
        let may_be_cut = self.length().is_none() && source::may_end_with_connection(response);
        // A right checksum needs no check. After a wrong one, the check counts as a retry.
        let rounds = &mut self.source.mirrors.rounds;
        let is_needed =
            |checksum: &Checksum| checksum.mismatch().is_some() && rounds.take_attempt();
        may_be_cut
            && has_ranges
            && self.source.may_resend
            && self.checksum.as_ref().is_none_or(is_needed)
    }

    fn start_over(&mut self) {
        self.offset = 0;
        self.is_end_in_doubt = false;
        if let Some(version) = &mut self.version {
            version.length = None;
        }
        self.resumes.started_over();
    }

    fn length(&self) -> Option<u64> {
        self.version.as_ref()?.size()
    }

    fn report(&mut self) {
        if let (Some(on_progress), Some(headers)) = (&mut self.on_progress, &self.headers) {
            self.received = self.received.max(self.offset);
            let (length, received) = (self.version.as_ref().and_then(Version::size), self.received);
            let Resumes { count: resumes, restarts, .. } = self.resumes;
            let headers = Arc::clone(headers);
            on_progress(&Progress { received, length, resumes, restarts, headers });
        }
    }
}

/// Judges the `response` to an end check, which asks for the bytes after a body that may have been
/// cut at `offset`. A server without ranges cannot show a cut, so the body then counts as whole.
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
