//! Whether a failure is transient: by the classifier, the server's headers, or a table.

use std::fmt;
use std::time::Duration;

use http::{HeaderMap, Method, StatusCode};
use url::Url;

use super::AssessOptions;
use crate::report::{Class, ErrorKind};
use crate::transport::KnownError;

pub(crate) const X_SHOULD_RETRY: &str = "x-should-retry";
const OVERRIDE_HEADERS: [&str; 3] = [X_SHOULD_RETRY, "stripe-should-retry", "transient-error"];

pub(crate) type Classifier = dyn Fn(&Outcome<'_>) -> Option<Verdict> + Send + Sync;

/// The result of an attempt, as your classifier sees it.
///
/// See [`ResilienceBuilder::classifier`](crate::ResilienceBuilder::classifier).
pub struct Outcome<'a> {
    pub(crate) method: &'a Method,
    pub(crate) url: &'a Url,
    pub(crate) head: Result<(StatusCode, &'a HeaderMap), &'a reqwest_middleware::Error>,
    pub(crate) error_kind: Option<ErrorKind>,
    pub(crate) body: &'a [u8],
    pub(crate) has_whole_body: bool,
}

impl<'a> Outcome<'a> {
    pub(crate) fn new(
        method: &'a Method,
        url: &'a Url,
        head: Result<(StatusCode, &'a HeaderMap), &'a reqwest_middleware::Error>,
    ) -> Self {
        let error_kind = head.err().map(|error| ErrorKind::of(error));
        Self { method, url, head, error_kind, body: &[], has_whole_body: false }
    }

    /// The request's method.
    pub fn method(&self) -> &Method {
        self.method
    }

    /// The request's URL.
    pub fn url(&self) -> &Url {
        self.url
    }

    /// The response's status, if a response came.
    pub fn status(&self) -> Option<StatusCode> {
        Some(self.head.ok()?.0)
    }

    /// The response's headers, if a response came.
    pub fn headers(&self) -> Option<&HeaderMap> {
        Some(self.head.ok()?.1)
    }

    /// The start of the response's body. It is empty unless
    /// [`classifier_peek`](crate::ResilienceBuilder::classifier_peek) is set.
    pub fn body(&self) -> &[u8] {
        self.body
    }

    /// Whether [`body`](Self::body) is all of the body. If you need more, answer
    /// [`Verdict::ReadMore`].
    pub fn has_whole_body(&self) -> bool {
        self.has_whole_body
    }

    /// The error, if no response came.
    pub fn error(&self) -> Option<&reqwest_middleware::Error> {
        self.head.err()
    }

    /// The kind of that error.
    pub fn error_kind(&self) -> Option<ErrorKind> {
        self.error_kind
    }

    pub(crate) fn known_error(&self) -> Option<KnownError> {
        // If the request's own body failed, its error may be about a download that feeds it.
        KnownError::of(self.error().filter(|_| self.error_kind != Some(ErrorKind::RequestBody))?)
    }

    /// Whether the classifier or the server has said not to retry this.
    pub(crate) fn is_vetoed(&self, verdict: Option<Verdict>) -> bool {
        match (verdict, self.head) {
            (None, Ok((status, headers))) => {
                status.as_u16() >= 400 && should_retry(headers) == Some(false)
            }
            _ => verdict == Some(Verdict::Permanent),
        }
    }
}

/// # For tests
///
/// These need the feature `testing`.
#[cfg(feature = "testing")]
impl<'a> Outcome<'a> {
    /// The outcome of a `request` that got this `response`.
    ///
    /// ```
    /// use reqwest_resilience::{Outcome, Verdict};
    ///
    /// fn classify(outcome: &Outcome<'_>) -> Option<Verdict> {
    ///     outcome.body().starts_with(b"THROTTLED").then_some(Verdict::Rejected)
    /// }
    ///
    /// let request = reqwest::Request::new(http::Method::GET, "https://api.example.com".parse()?);
    /// let response = http::Response::new("THROTTLED");
    /// assert_eq!(classify(&Outcome::fake_response(&request, &response)), Some(Verdict::Rejected));
    /// # Ok::<(), reqwest_resilience::BoxError>(())
    /// ```
    pub fn fake_response(
        request: &'a reqwest::Request,
        response: &'a http::Response<impl AsRef<[u8]>>,
    ) -> Self {
        let head = Ok((response.status(), response.headers()));
        let body = response.body().as_ref();
        Self { body, has_whole_body: true, ..Self::new(request.method(), request.url(), head) }
    }

    /// The outcome of a `request` that failed with `error`, which counts as one of this `kind`.
    pub fn fake_error(
        request: &'a reqwest::Request,
        error: &'a reqwest_middleware::Error,
        kind: ErrorKind,
    ) -> Self {
        Self { error_kind: Some(kind), ..Self::new(request.method(), request.url(), Err(error)) }
    }
}

impl fmt::Debug for Outcome<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outcome")
            .field("method", &self.method)
            .field("status", &self.status())
            .field("error_kind", &self.error_kind)
            .finish_non_exhaustive()
    }
}

/// A classifier's opinion of an [`Outcome`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It is no failure, so the call returns the response. For an error, this counts as
    /// `Permanent`.
    Success,
    /// Worth a retry, if a resend is safe.
    Transient,
    /// Worth a retry after this wait, which is treated like a `Retry-After`.
    TransientAfter(Duration),
    /// A failure that a retry cannot fix.
    Permanent,
    /// Worth a retry, and the server did not act on the request, as with a 429.
    ///
    /// [`Repeat::IfRejected`](crate::Repeat::IfRejected) then sends a write again. After a redirect
    /// the outcome stays unknown, since the answer may be to a later request.
    Rejected,
    /// The server did not act on the request, because of its token. It is handled as a 401 is: one
    /// refresh, and one resend.
    RefreshToken,
    /// It is too early to tell. The classifier is asked again when the next event or the next part
    /// of the body has come, and when the body has ended. A break in the body meanwhile is retried,
    /// if a resend is safe.
    ///
    /// The usual rules decide if nothing comes within the read timeout, or if the classifier has seen
    /// all that [`classifier_peek`](crate::ResilienceBuilder::classifier_peek) allows.
    ReadMore,
}

impl Verdict {
    pub(crate) fn wait(self) -> Option<Duration> {
        match self {
            Self::TransientAfter(wait) => Some(wait),
            _ => None,
        }
    }
}

impl Class {
    /// The classifier's verdict has priority, then the server's retry headers, then the table.
    pub(crate) fn of(outcome: &Outcome<'_>, options: &AssessOptions) -> Self {
        let &AssessOptions { verdict, is_throttled, conflict_may_pass, .. } = options;
        match (verdict, outcome.head) {
            (Some(Verdict::Transient | Verdict::TransientAfter(_) | Verdict::Rejected), _) => {
                Self::Transient
            }
            (Some(Verdict::RefreshToken), _) => Self::Unauthorized,
            (Some(Verdict::Success), Ok(_)) => Self::Success,
            (Some(Verdict::Success | Verdict::Permanent), _) => Self::Permanent,
            (None | Some(Verdict::ReadMore), Ok((status, headers))) => {
                let status = if is_throttled { StatusCode::TOO_MANY_REQUESTS } else { status };
                Self::of_response(status, headers, conflict_may_pass)
            }
            (_, Err(_)) if outcome.known_error() == Some(KnownError::Misconfigured) => {
                Self::Misconfigured
            }
            // A host name can be pointed to another address later. An address in the URL cannot.
            (_, Err(_))
                if outcome.error_kind == Some(ErrorKind::ForbiddenAddress)
                    && outcome.url.domain().is_some() =>
            {
                Self::Misconfigured
            }
            (_, Err(_)) => outcome.error_kind.map_or(Self::Permanent, Self::of_error),
        }
    }

    fn of_response(status: StatusCode, headers: &HeaderMap, conflict_may_pass: bool) -> Self {
        let by_status = match standard(status).as_u16() {
            ..=399 => return Self::Success,
            401 => Self::Unauthorized,
            408 | 429 | 502..=504 => Self::Transient,
            409 if conflict_may_pass => Self::Transient,
            500 => Self::InternalError,
            _ => Self::Permanent,
        };
        match should_retry(headers) {
            None => by_status,
            Some(true) => Self::Transient,
            Some(false) if by_status.is_transient() => Self::Declined,
            Some(false) => Self::Permanent,
        }
    }

    pub(crate) fn of_error(kind: ErrorKind) -> Self {
        use ErrorKind::*;
        match kind {
            Dns | Connect | ConnectTimeout | ReadTimeout | Deadline | ConnectionLost => {
                Self::Transient
            }
            Tls => Self::Misconfigured,
            NotSent => Self::Postponed,
            _ => Self::Permanent,
        }
    }
}

/// The registered status that a server error counts as. Other statuses stay as they are.
pub(crate) fn standard(status: StatusCode) -> StatusCode {
    match status.as_u16() {
        ..=508 | 510 | 511 => status,
        // "Overloaded", at Anthropic and others.
        529 => StatusCode::SERVICE_UNAVAILABLE,
        // Cloudflare could not reach the origin, or got no usable answer from it.
        520..=530 => StatusCode::BAD_GATEWAY,
        // RFC 9110, section 15, asks this for an unknown 5xx and for anything above 599.
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// Whether an overloaded server answers with this status.
pub(crate) fn says_overloaded(status: StatusCode) -> bool {
    matches!(standard(status).as_u16(), 429 | 503 | 504)
}

/// Whether a server that is down, or a gateway before it, answers with this status.
pub(crate) fn says_down(status: StatusCode) -> bool {
    matches!(standard(status).as_u16(), 502..=504)
}

/// What the server's headers say about retrying. If they disagree, "no" wins, since it is safer.
fn should_retry(headers: &HeaderMap) -> Option<bool> {
    let values = OVERRIDE_HEADERS.iter().flat_map(|name| headers.get_all(*name));
    // A proxy may join a repeated header into one list.
    let words = values.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    let read = |word: &[u8]| str::from_utf8(word.trim_ascii()).ok()?.to_lowercase().parse().ok();
    words.filter_map(read).min()
}

/// Calls `look` with the outcome of a GET that got this status, or failed in this way.
#[cfg(test)]
pub(crate) fn with_outcome<T>(
    result: Result<u16, ErrorKind>,
    look: impl FnOnce(&Outcome<'_>) -> T,
) -> T {
    let (headers, url) = (HeaderMap::new(), "https://api.example.com".parse().unwrap());
    let error = reqwest_middleware::Error::middleware(fmt::Error);
    let head = result.map(|status| (status.try_into().unwrap(), &headers)).or(Err(&error));
    look(&Outcome { error_kind: result.err(), ..Outcome::new(&Method::GET, &url, head) })
}

#[cfg(test)]
mod tests;
