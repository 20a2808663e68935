//! Working out what the result of an attempt means. Calls, downloads and the outbox all ask here.

use std::time::{Duration, SystemTime};

use http::{Method, StatusCode};
use reqwest::Response;
use url::Url;

use super::{Outcome, Verdict, effect, retry_after};
use crate::idempotency::method;
use crate::report::{
    Assessment, Attempt, CallError, Class, Effect, ErrorKind, History, StopReason,
};
use crate::transport::{Observed, has_changed, is_local_fault};

/// What the user's hooks and settings add to an attempt's [`Outcome`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AssessOptions {
    /// What the user's classifier said.
    pub(crate) verdict: Option<Verdict>,
    /// A rate limit counts the answer as a 429.
    pub(crate) is_throttled: bool,
    /// The request is a keyed write, and an earlier attempt may still be running. A 409 is then
    /// transient.
    pub(crate) conflict_may_pass: bool,
    pub(crate) strict_rejections: bool,
}

impl Assessment {
    /// Assesses one attempt. A plain success is quick, and does not call `observe`.
    pub(crate) fn of<'a>(
        outcome: &Outcome<'_>,
        options: AssessOptions,
        observe: impl FnOnce() -> Observed<'a>,
    ) -> Self {
        let is_overruled = options.verdict.is_some() || options.is_throttled;
        if outcome.status().is_some_and(|status| status.is_success()) && !is_overruled {
            Self { status: outcome.status(), ..Self::new(Class::Success) }
        } else {
            Self::in_full(outcome, options, &observe())
        }
    }

    #[cold]
    fn in_full(outcome: &Outcome<'_>, mut options: AssessOptions, observed: &Observed<'_>) -> Self {
        let AssessOptions { verdict, is_throttled, .. } = options;
        let class = Class::of(outcome, &options);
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
                // A `NotSent` is not trusted if the request may have left.
                Class::Postponed if effect != Effect::None => Class::Permanent,
                // The signer of a nested `Resilience` has failed.
                Class::Postponed if asked.is_none() => Class::Misconfigured,
                class => class,
            },
            status: outcome.status(),
            error_kind: outcome.error_kind,
            is_vetoed: outcome.is_vetoed(verdict),
            is_approved: class == Class::Success && verdict.is_some(),
            is_throttled: options.is_throttled,
            never_left: effect::never_left(outcome, observed),
            is_local_fault: outcome
                .error()
                .is_some_and(|error| error.is_connect() && is_local_fault(error)),
            effect,
            retry_after: asked.max(verdict.and_then(Verdict::wait)),
            ..Self::default()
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
        let was_postponed = |attempt: &Attempt| attempt.error_kind == Some(ErrorKind::NotSent);
        match self.stop_reason {
            Success => Ending::Success,
            Permanent if self.last.is_some_and(|last| last.class == Class::Misconfigured) => {
                Ending::NotRetried
            }
            Permanent => Ending::Permanent,
            _ if self.attempts.iter().all(was_postponed) => Ending::NotSent,
            Unauthorized | ServerDeclined | UnsafeToResend | Cancelled => Ending::NotRetried,
            BodyNotReplayable | AttemptsExhausted | RetryAfterTooLong | Deadline | BudgetSpent
            | CircuitOpen | RateLimited | NoToken | NotSent | BodyBroke => Ending::Transient,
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
        let reached =
            result.as_ref().map_or_else(|error| error.url(), |response| Some(response.url()));
        let is_redirected = reached.is_some_and(|reached| has_changed(url, reached));
        let observed = Observed { is_redirected, ..Observed::default() };
        Self::of_one(&Outcome::new(method, url, head), AssessOptions::default(), observed)
    }

    /// The history of a call whose only attempt had this outcome.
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
            last: Some(assessment),
            may_resend: false,
            is_write: !method::is_safe(outcome.method),
            is_scope_without_retries: false,
            cause: None,
            body_end: None,
        }
    }
}
