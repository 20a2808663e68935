//! What the result of an attempt means. The middleware, the outbox and downloads all ask here.

use std::time::{Duration, SystemTime};

use http::{Method, StatusCode};
use reqwest::Response;
use url::Url;

use super::{Class, Outcome, Verdict, retry_after};
use crate::report::{Attempt, ErrorKind, History, StopReason};
use crate::transport::is_redirected;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Assessment {
    pub(crate) class: Class,
    /// The kind of the error, or of a break in the body.
    pub(crate) error_kind: Option<ErrorKind>,
    /// The classifier or the server said not to retry.
    pub(crate) is_vetoed: bool,
    /// The server asked the client to slow down.
    pub(crate) is_throttled: bool,
    pub(crate) may_have_acted: bool,
    pub(crate) retry_after: Option<Duration>,
}

/// What is known about an attempt besides its [`Outcome`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Circumstances {
    /// What the user's classifier said.
    pub(crate) verdict: Option<Verdict>,
    /// A rate limit counts the answer as a 429.
    pub(crate) is_throttled: bool,
    /// The request is a keyed write, and an earlier attempt may still be running.
    pub(crate) conflict_may_pass: bool,
}

impl Assessment {
    /// `got_further` tells whether the request reached a server before this outcome came about, as
    /// it does before a redirect. It is asked only if the outcome looks like a rejection.
    #[inline]
    pub(crate) fn of(
        outcome: &Outcome<'_>,
        Circumstances { verdict, is_throttled, conflict_may_pass }: Circumstances,
        got_further: impl FnOnce() -> bool,
    ) -> Self {
        let class = Class::of(outcome, verdict, is_throttled, conflict_may_pass);
        let failure_headers = outcome.headers().filter(|_| class != Class::Success);
        let asked = failure_headers.and_then(|it| retry_after::parse(it, SystemTime::now()));
        let looks_rejected = outcome.status().is_some_and(is_rejection)
            || outcome.error_kind.is_some_and(precedes_sending);
        Self {
            class,
            error_kind: outcome.error_kind,
            is_vetoed: outcome.is_vetoed(verdict),
            is_throttled: is_throttled && class.is_transient(),
            may_have_acted: !looks_rejected || got_further(),
            retry_after: asked.max(verdict.and_then(Verdict::wait)),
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

fn is_rejection(status: StatusCode) -> bool {
    status.is_client_error() || status == StatusCode::SERVICE_UNAVAILABLE
}

fn precedes_sending(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(
        kind,
        Dns | Connect | ConnectTimeout | Tls | InvalidRequest | CircuitOpen | RateLimited | NoToken
    )
}

/// What a finished call means to code that can make the call again later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Success,
    Permanent,
    /// The failure may pass, and the call had no attempts, time or budget left.
    Transient,
    /// The failure may pass, but the call had a reason not to resend: a 401, a header that forbids
    /// it, its `Repeat`, or a caller that had gone.
    NotRetried,
    /// The client refused the call, for a reason that may pass.
    NotSent,
}

impl History {
    pub(crate) fn ending(&self) -> Ending {
        use StopReason::*;
        match self.stop_reason {
            Success => Ending::Success,
            Permanent => Ending::Permanent,
            _ if self.attempts.is_empty() => Ending::NotSent,
            Unauthorized | ServerDeclined | UnsafeToResend | Cancelled => Ending::NotRetried,
            BodyNotReplayable | AttemptsExhausted | RetryAfterTooLong | Deadline | BudgetSpent
            | CircuitOpen | RateLimited | NoToken => Ending::Transient,
        }
    }

    /// Assesses a result that came without a history, as a call of one attempt. An error of
    /// reqwest's own has none, and neither has any result from a client without `Resilience`.
    pub(crate) fn from_result(
        method: &Method,
        url: &Url,
        result: &reqwest_middleware::Result<Response>,
        circumstances: Circumstances,
    ) -> Self {
        let outcome = Outcome {
            method,
            url,
            head: result.as_ref().map(|response| (response.status(), response.headers())),
            error_kind: result.as_ref().err().map(|error| ErrorKind::of(error)),
            body: &[],
        };
        let reached = result.as_ref().map_or_else(|error| error.url(), |it| Some(it.url()));
        let got_further = || reached.is_some_and(|to| is_redirected(url, to));
        let Assessment { class, error_kind, may_have_acted, retry_after, .. } =
            Assessment::of(&outcome, circumstances, got_further);

        let (status, duration, wait) = (outcome.status(), Duration::ZERO, Duration::ZERO);
        Self {
            attempts: [Attempt { status, error_kind, duration, wait, is_hedge: false }].into(),
            key: None,
            stop_reason: match class {
                Class::Success => StopReason::Success,
                Class::Permanent => StopReason::Permanent,
                Class::Unauthorized => StopReason::Unauthorized,
                Class::Declined => StopReason::ServerDeclined,
                Class::Transient | Class::InternalError => StopReason::AttemptsExhausted,
            },
            retry_after,
            may_have_acted,
            may_resend: false,
            cause: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::with_outcome;

    #[test]
    fn a_failure_is_a_rejection_only_if_the_server_cannot_have_acted() {
        let rejects = |status: u16| is_rejection(status.try_into().unwrap());
        assert_eq!([401, 408, 429, 503].map(rejects), [true; 4]);
        assert_eq!([200, 303, 500, 502, 504].map(rejects), [false; 5]);

        for (kind, transient, unsent) in [
            (ErrorKind::Dns, true, true),
            (ErrorKind::Connect, true, true),
            (ErrorKind::ConnectTimeout, true, true),
            (ErrorKind::Tls, false, true),
            (ErrorKind::ReadTimeout, true, false),
            (ErrorKind::Deadline, true, false),
            (ErrorKind::ConnectionLost, true, false),
            (ErrorKind::Redirect, false, false),
            (ErrorKind::Other, false, false),
        ] {
            let class = with_outcome(Err(kind), |it| Class::of(it, None, false, false));
            assert_eq!(
                (class.is_transient(), precedes_sending(kind)),
                (transient, unsent),
                "{kind}"
            );
        }
    }
}
