//! What the result of an attempt means. The middleware, the outbox and downloads all ask here.

use std::time::{Duration, SystemTime};

use http::{Method, StatusCode};
use reqwest::Response;
use url::Url;

use super::{Class, Effect, Observed, Outcome, Verdict, effect, retry_after};
use crate::report::{Attempt, CallError, ErrorKind, History, StopReason};
use crate::transport::has_changed;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Assessment {
    pub(crate) class: Class,
    /// The kind of the error, or of a break in the body.
    pub(crate) error_kind: Option<ErrorKind>,
    /// The classifier or the server said not to retry.
    pub(crate) is_vetoed: bool,
    /// The classifier called it a success.
    pub(crate) is_approved: bool,
    /// The server asked the client to slow down.
    pub(crate) is_throttled: bool,
    /// No server got the request.
    pub(crate) never_left: bool,
    /// The connection turned the request away unseen, and the call will send it again at once.
    pub(crate) is_resent_at_once: bool,
    pub(crate) effect: Effect,
    pub(crate) retry_after: Option<Duration>,
}

/// The part of an [`Assessment`] that outlives the call, in its history.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(any(feature = "outbox-sqlite", feature = "outbox-postgres")), expect(dead_code))]
pub(crate) struct AssessmentSummary {
    pub(crate) class: Class,
    pub(crate) is_vetoed: bool,
    pub(crate) is_approved: bool,
    pub(crate) is_throttled: bool,
    pub(crate) never_left: bool,
    /// Another endpoint was in use, so a failure says nothing about the API as a whole.
    pub(crate) has_other_endpoint: bool,
}

/// What the user's hooks and settings add to an attempt's [`Outcome`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AssessOptions {
    /// What the user's classifier said.
    pub(crate) verdict: Option<Verdict>,
    /// A rate limit counts the answer as a 429.
    pub(crate) is_throttled: bool,
    /// The request is a keyed write, and an earlier attempt may still be running.
    pub(crate) conflict_may_pass: bool,
    pub(crate) strict_rejections: bool,
}

impl Assessment {
    const SUCCESS: Self = Self {
        class: Class::Success,
        error_kind: None,
        is_vetoed: false,
        is_approved: false,
        is_throttled: false,
        never_left: false,
        is_resent_at_once: false,
        effect: Effect::Possible,
        retry_after: None,
    };

    /// Whether another endpoint may do better.
    pub(crate) fn may_pass_elsewhere(&self) -> bool {
        self.class.is_transient() || self.shows_broken_endpoint()
    }

    /// Whether it is a fault of the endpoint that no retry there would cure, such as a bad
    /// certificate or an answer that is not HTTP.
    pub(crate) fn shows_broken_endpoint(&self) -> bool {
        let is_garbled = self.error_kind == Some(ErrorKind::InvalidResponse) && !self.is_vetoed;
        self.class == Class::Misconfigured || (self.class == Class::Permanent && is_garbled)
    }

    /// `observe` is not called for a plain success.
    #[inline]
    pub(crate) fn of<'a>(
        outcome: &Outcome<'_>,
        options: AssessOptions,
        observe: impl FnOnce() -> Observed<'a>,
    ) -> Self {
        let is_overruled = options.verdict.is_some() || options.is_throttled;
        if outcome.status().is_some_and(|status| status.is_success()) && !is_overruled {
            Self::SUCCESS
        } else {
            Self::in_full(outcome, options, &observe())
        }
    }

    #[cold]
    fn in_full(outcome: &Outcome<'_>, mut options: AssessOptions, observed: &Observed<'_>) -> Self {
        let AssessOptions { verdict, is_throttled, conflict_may_pass, .. } = options;
        let class = Class::of(outcome, verdict, is_throttled, conflict_may_pass);
        options.is_throttled &= class.is_transient();
        let effect = Effect::of(outcome, &options, observed);
        let asked = match outcome.head {
            Ok(_) if class == Class::Success => None,
            Ok((status, headers)) => {
                // A classifier may know that an API throttles with a 400 or a 403.
                let by_classifier = verdict.is_some() && class.is_transient();
                let is_throttled = is_throttled
                    || status == StatusCode::TOO_MANY_REQUESTS
                    || (by_classifier && !status.is_server_error());
                retry_after::of_failure(headers, is_throttled, SystemTime::now())
            }
            Err(error) => CallError::postponement(error),
        };
        Self {
            class: match class {
                Class::Postponed if effect != Effect::None => Class::Permanent,
                // The signer of a nested `Resilience` has failed.
                Class::Postponed if asked.is_none() => Class::Misconfigured,
                class => class,
            },
            error_kind: outcome.error_kind,
            is_vetoed: outcome.is_vetoed(verdict),
            is_approved: class == Class::Success && verdict.is_some(),
            is_throttled: options.is_throttled,
            never_left: effect::never_left(outcome, observed),
            is_resent_at_once: false,
            effect,
            retry_after: asked.max(verdict.and_then(Verdict::wait)),
        }
    }

    #[inline]
    pub(crate) fn summary(&self) -> AssessmentSummary {
        let Self { class, is_vetoed, is_approved, is_throttled, never_left, .. } = *self;
        AssessmentSummary {
            class,
            is_vetoed,
            is_approved,
            is_throttled,
            never_left,
            has_other_endpoint: false,
        }
    }

    /// Adds that the response's body broke while it was read ahead.
    pub(crate) fn body_broke(&mut self, kind: ErrorKind) {
        self.error_kind = Some(kind);
        if Class::of_error(kind).is_transient() {
            self.class = Class::Transient;
        }
    }
}

/// What a finished call means to code that can make the call again later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Success,
    Permanent,
    /// The failure may be temporary, and the call had no attempts, time or budget left.
    Transient,
    /// The failure may be temporary, but the call had a reason not to resend: a 401, a bad
    /// certificate, a header that forbids it, its `Repeat`, or a caller that had gone.
    NotRetried,
    /// The client refused the call, for a reason that may be temporary.
    NotSent,
}

impl History {
    pub(crate) fn ending(&self) -> Ending {
        use StopReason::*;
        let was_postponed = |it: &Attempt| it.error_kind == Some(ErrorKind::NotSent);
        match self.stop_reason {
            Success => Ending::Success,
            Permanent if self.last.is_some_and(|it| it.class == Class::Misconfigured) => {
                Ending::NotRetried
            }
            Permanent => Ending::Permanent,
            _ if self.attempts.iter().all(was_postponed) => Ending::NotSent,
            Unauthorized | ServerDeclined | UnsafeToResend | Cancelled => Ending::NotRetried,
            BodyNotReplayable | AttemptsExhausted | RetryAfterTooLong | Deadline | BudgetSpent
            | CircuitOpen | RateLimited | NoToken | NotSent => Ending::Transient,
        }
    }

    /// Assesses a result that came without a history, as a call of one attempt. An error of
    /// reqwest's own has none, and neither has any result from a client without `Resilience`.
    pub(crate) fn from_result(
        method: &Method,
        url: &Url,
        result: &reqwest_middleware::Result<Response>,
    ) -> Self {
        let head = result.as_ref().map(|response| (response.status(), response.headers()));
        let reached = result.as_ref().map_or_else(|error| error.url(), |it| Some(it.url()));
        let is_redirected = reached.is_some_and(|reached| has_changed(url, reached));
        let observed = Observed { is_redirected, ..Observed::default() };
        Self::of_one(&Outcome::new(method, url, head), AssessOptions::default(), observed)
    }

    /// The history of a call whose only attempt had this `outcome`.
    pub(crate) fn of_one(
        outcome: &Outcome<'_>,
        options: AssessOptions,
        observed: Observed<'_>,
    ) -> Self {
        let assessment = Assessment::of(outcome, options, || observed);
        let Assessment { class, error_kind, effect, retry_after, .. } = assessment;

        Self {
            attempts: [Attempt {
                status: outcome.status(),
                error_kind,
                duration: Duration::ZERO,
                wait: Duration::ZERO,
                is_hedge: false,
                endpoint: None,
            }]
            .into(),
            key: None,
            stop_reason: match class {
                Class::Success => StopReason::Success,
                Class::Permanent | Class::Misconfigured => StopReason::Permanent,
                Class::Postponed => StopReason::NotSent,
                Class::Unauthorized => StopReason::Unauthorized,
                Class::Declined => StopReason::ServerDeclined,
                Class::Transient | Class::InternalError => StopReason::AttemptsExhausted,
            },
            retry_after,
            effect,
            last: Some(assessment.summary()),
            may_resend: false,
            cause: None,
        }
    }
}
