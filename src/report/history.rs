//! The record of one call's attempts.

use std::error::Error;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{HeaderValue, StatusCode};
use smallvec::SmallVec;
use tokio::time::Instant;
use url::Url;

use super::{Assessment, CallError, Cause, Class, Effect, EndpointName, ErrorKind, StopReason};
use crate::util::origin;
use crate::util::sync::Lock;
use crate::util::text::excerpt;

/// What a call tried, why it stopped, and whether the server may have acted.
///
/// It is on every response ([`History::of`]) and in every error that this crate builds
/// ([`History::of_error`]). reqwest's own errors cannot carry it, and a cancelled call returns
/// nothing: for those, pass a [`HistoryHandle`].
///
/// ```
/// use reqwest_resilience::HistoryHandle;
///
/// async fn pay(request: reqwest_middleware::RequestBuilder) {
///     let handle = HistoryHandle::new();
///     let result = request.with_extension(handle.clone()).send().await;
///     if result.is_ok_and(|response| response.status().is_success()) {
///         println!("paid");
///     } else if handle.get().is_some_and(|history| history.may_have_acted()) {
///         println!("unknown: look the payment up before charging again");
///     } else {
///         println!("not paid");
///     }
/// }
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # use reqwest_resilience::testing::{Answer, FakeServer};
/// # let client = FakeServer::script([Answer::lost()]).client(reqwest_resilience::Resilience::default());
/// # pay(client.post("https://api.example.com/charges")).await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct History {
    pub(crate) attempts: SmallVec<[Attempt; 1]>,
    pub(crate) key: Option<HeaderValue>,
    pub(crate) stop_reason: StopReason,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) effect: Effect,
    /// The assessment of the last attempt whose result counted.
    pub(crate) last: Option<Assessment>,
    /// Whether `Repeat` would allow another attempt. A download checks this before it resumes.
    pub(crate) may_resend: bool,
    /// Messages say that the server may have acted only if this is true.
    pub(crate) is_write: bool,
    /// The call's scope allowed it one attempt only.
    pub(crate) is_scope_without_retries: bool,
    pub(crate) cause: Option<Cause>,
    /// `None` unless the response was handed over before its body had ended.
    pub(crate) body_end: Option<Arc<BodyEnd>>,
}

/// How a body has ended. All copies of a history share it, since they are made before that.
pub(crate) struct BodyEnd {
    /// The index of the body's attempt in the history.
    pub(crate) index: usize,
    pub(crate) start: Instant,
    /// The caller allows less time than the client's settings do. A timeout then does not count
    /// against the server.
    pub(crate) is_impatient: AtomicBool,
    /// The history with the break in it, once the body has broken.
    pub(crate) broken: OnceLock<History>,
}

impl History {
    /// The history of the call that gave `response`, or `None` if the client has no `Resilience`.
    ///
    /// After reading the body has failed, it shows that too.
    pub fn of(response: &reqwest::Response) -> Option<&Self> {
        response.extensions().get()
    }

    /// The history in `error`, if this crate built the error or one of its sources.
    ///
    /// `None` does not mean that nothing was sent: a lost connection is an error of reqwest's own.
    /// To decide about a write, use a [`HistoryHandle`].
    pub fn of_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        CallError::find(error)?.history()
    }

    /// The attempts, in the order in which they started. Empty if nothing was sent.
    pub fn attempts(&self) -> &[Attempt] {
        &self.up_to_date().attempts
    }

    /// The idempotency key that every attempt carried.
    pub fn idempotency_key(&self) -> Option<&str> {
        str::from_utf8(self.key.as_ref()?.as_bytes()).ok()
    }

    /// Why there was no further attempt.
    pub fn stop_reason(&self) -> StopReason {
        self.up_to_date().stop_reason
    }

    /// The wait that the last response asked for, or after a local refusal, how long to wait before
    /// trying again.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Whether any attempt may have taken effect, a successful one included.
    ///
    /// It is false only if every attempt has one of these proofs, and showed no sign of a redirect:
    ///
    /// - The request never left.
    /// - The answer was a 4xx, except 408 and 499.
    /// - It was a 503, 529 or 408 that shows a refusal, as with `Retry-After`.
    /// - Your classifier or `throttled_when` says so.
    ///
    /// So it can be true after a 412, if an earlier attempt lost its response. That attempt may
    /// then have caused the 412.
    ///
    /// It covers only this call. A 409 may mean that another call with the same key is running.
    pub fn may_have_acted(&self) -> bool {
        self.effect == Effect::Possible
    }

    /// The error of your token refresher, signer or body factory, if that is what stopped the call,
    /// or an error that the call replaced because its text held a URL.
    ///
    /// Such errors often quote a URL or a credential, so it is never printed and is available only
    /// here.
    pub fn cause(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        Some(&*self.cause.as_ref()?.0)
    }

    /// This history, with any break of the body that has come since it was made.
    pub(crate) fn up_to_date(&self) -> &Self {
        self.body_end.as_ref().and_then(|end| end.broken.get()).unwrap_or(self)
    }

    /// Records in every copy of this history that the response's body has broken.
    #[cold]
    pub(crate) fn note_break(&self, kind: ErrorKind) {
        let Some(end) = &self.body_end else { return };
        let mut broken = Self { body_end: None, ..self.clone() };
        let attempt = &mut broken.attempts[end.index];
        (attempt.error_kind, attempt.duration) = (Some(kind), end.start.elapsed());
        if broken.stop_reason == StopReason::Success {
            broken.stop_reason = StopReason::BodyBroke;
        }
        end.broken.get_or_init(|| broken);
    }

    /// The settings that would have let the call go on, or else where to look. It is `None` for a
    /// call without an attempt, since the refusal's own text names the setting.
    pub(crate) fn remedy(&self) -> Option<&'static str> {
        use ErrorKind::{Connect, ConnectTimeout, Dns, Redirect};
        let Assessment { class, error_kind, .. } = self.last?;
        let has_no_connection = matches!(error_kind, Some(Connect | ConnectTimeout | Dns));
        Some(match self.stop_reason {
            StopReason::Success | StopReason::Unauthorized | StopReason::Cancelled => return None,
            // The error names the redirect policy.
            StopReason::Permanent if error_kind == Some(Redirect) => return None,
            StopReason::Permanent | StopReason::ServerDeclined => "`classifier`",
            // Only a client from `client_builder` can tell that such a request never left.
            StopReason::UnsafeToResend if has_no_connection && self.may_have_acted() => {
                "`client_builder`, `repeat`, `idempotency_keys`"
            }
            StopReason::UnsafeToResend => "`repeat`, `idempotency_keys`",
            StopReason::AttemptsExhausted if self.is_scope_without_retries => "`Scope::no_retries`",
            StopReason::AttemptsExhausted if class == Class::InternalError => {
                "`max_retries_on_500`, `max_attempts`"
            }
            StopReason::AttemptsExhausted => "`max_attempts`",
            StopReason::BodyNotReplayable if self.cause.is_none() => "`replay_limit`",
            StopReason::RetryAfterTooLong => "`max_retry_after`",
            StopReason::BodyBroke if self.is_write => return None,
            StopReason::BodyBroke => "`Download`, `Events`, `Operation`",
            StopReason::Deadline => "`deadline`",
            StopReason::BudgetSpent => "`retry_budget`",
            StopReason::CircuitOpen => "`circuit_breaker`, `kill_switch`",
            StopReason::RateLimited => "`rate_limit`, `concurrency`, `cost_limit`",
            StopReason::BodyNotReplayable | StopReason::NoToken | StopReason::NotSent => {
                "`History::cause`"
            }
        })
    }
}

/// One line, such as
/// ``2 attempts (503, read_timeout); stopped: deadline (see `deadline`); the server may have acted``.
/// It names the setting that stopped the call, and says "may have acted" only of a write.
impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let history @ Self { attempts, stop_reason, .. } = self.up_to_date();
        match attempts.len() {
            0 => f.write_str("nothing was sent")?,
            1 => f.write_str("1 attempt (")?,
            count => write!(f, "{count} attempts (")?,
        }
        for (attempt, number) in attempts.iter().zip(1..) {
            write!(f, "{attempt}")?;
            if let Some(endpoint) = attempt.endpoint() {
                write!(f, " at {}", excerpt(&origin::of(endpoint)))?;
            }
            f.write_str(if number < attempts.len() { ", " } else { ")" })?;
        }
        write!(f, "; stopped: {stop_reason}")?;
        if let Some(remedy) = history.remedy() {
            write!(f, " (see {remedy})")?;
        }
        if history.is_write && history.may_have_acted() && *stop_reason != StopReason::Success {
            f.write_str("; the server may have acted")?;
        }
        Ok(())
    }
}

impl fmt::Debug for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("History")
            .field("attempts", &self.attempts())
            .field("stop_reason", &self.stop_reason())
            .field("retry_after", &self.retry_after)
            .field("may_have_acted", &self.may_have_acted())
            .finish_non_exhaustive()
    }
}

/// One request of a call, and its result.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub(crate) status: Option<StatusCode>,
    pub(crate) error_kind: Option<ErrorKind>,
    pub(crate) duration: Duration,
    pub(crate) wait: Duration,
    pub(crate) is_hedge: bool,
    pub(crate) endpoint: Option<Arc<EndpointName>>,
}

impl Attempt {
    /// The response's status, if a response came.
    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    /// What went wrong in transport. A response whose body broke has both a status and this.
    pub fn error_kind(&self) -> Option<ErrorKind> {
        self.error_kind
    }

    /// How long the attempt took, with any part of the body that was read ahead, or up to a break in
    /// its body.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// How long the call waited before this attempt: for the backoff, a token or a limit.
    pub fn wait(&self) -> Duration {
        self.wait
    }

    /// Whether this attempt raced the one before it; see [`Hedge`](crate::Hedge).
    pub fn is_hedge(&self) -> bool {
        self.is_hedge
    }

    /// The [endpoint](crate::Api::endpoints) that it went to, if its API has endpoints.
    pub fn endpoint(&self) -> Option<&Url> {
        Some(&self.endpoint.as_ref()?.url)
    }
}

/// The outcome: `503`, `read_timeout`, or `200 then connection_lost`.
impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.status, self.error_kind) {
            (Some(status), None) => f.pad(status.as_str()),
            (Some(status), Some(kind)) => f.pad(&format!("{} then {kind}", status.as_str())),
            (None, kind) => kind.unwrap_or(ErrorKind::Other).fmt(f),
        }
    }
}

/// Gives a call's [`History`] however the call ends: with a response, with any error, or by being
/// dropped. [`History`] has an example.
#[derive(Clone, Debug, Default)]
pub struct HistoryHandle(Arc<Lock<Option<History>>>);

impl HistoryHandle {
    /// An empty handle. Pass a clone of it to `with_extension`.
    pub fn new() -> Self {
        Self::default()
    }

    /// The history of the last call with this handle that has ended.
    pub fn get(&self) -> Option<History> {
        self.0.lock().clone()
    }

    pub(crate) fn set(&self, history: History) {
        *self.0.lock() = Some(history);
    }
}
