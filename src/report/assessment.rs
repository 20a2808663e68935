//! What the result of an attempt means.
//!
//! `retry::assessment` works it out, once for each attempt. The retry rules, every gate and the
//! history then read the same [`Assessment`], so they cannot disagree about what happened.

use std::time::Duration;

use http::StatusCode;

use super::ErrorKind;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Assessment {
    pub(crate) class: Class,
    pub(crate) effect: Effect,
    /// `None` if no response came.
    pub(crate) status: Option<StatusCode>,
    /// The kind of the error, or of a break in the body.
    pub(crate) error_kind: Option<ErrorKind>,
    pub(crate) retry_after: Option<Duration>,
    /// The classifier or the server said not to retry.
    pub(crate) is_vetoed: bool,
    /// The classifier called it a success.
    pub(crate) is_approved: bool,
    /// The server asked the client to slow down.
    pub(crate) is_throttled: bool,
    /// The server timed out, or said that it has too much to do.
    pub(crate) is_overload: bool,
    /// The caller cut the attempt off within a time that is usual for this server.
    pub(crate) is_cut_short: bool,
    /// The server refused the token that we sent.
    pub(crate) refuses_token: bool,
    /// No server got the request.
    pub(crate) never_left: bool,
    /// This machine could not open a connection, which shows nothing about the server.
    pub(crate) is_local_fault: bool,
    /// The connection refused the request before the server saw it. The call will resend it at
    /// once.
    pub(crate) is_resent_at_once: bool,
    /// The API has another endpoint that is not ejected, so a failure here is not the whole API's.
    pub(crate) has_other_endpoint: bool,
    /// The seconds until another endpoint can take the partition's calls, rounded up. A 429 or a
    /// quota holds the API back only until then. It is `None` if the answer has neither.
    pub(crate) other_endpoint_in: Option<u8>,
}

/// What an attempt shows about the server that it went to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ServerState {
    Answered,
    /// It is up, but wants fewer calls. That may hold for one tenant only.
    Throttled,
    Failed,
    /// The attempt shows nothing about the server, as when the caller cut it off.
    Unknown,
}

impl Assessment {
    /// An attempt of this `class` that may have acted, and of which nothing else is known.
    pub(crate) fn new(class: Class) -> Self {
        Self { class, effect: Effect::Possible, ..Self::default() }
    }

    /// Whether a response came that is not a transient failure.
    pub(crate) fn is_answer(&self) -> bool {
        self.status.is_some() && !self.class.is_transient()
    }

    /// Whether it is a failure with the status 429, or one that counts as a 429.
    pub(crate) fn asks_to_slow_down(&self) -> bool {
        !self.is_answer()
            && (self.is_throttled || self.status == Some(StatusCode::TOO_MANY_REQUESTS))
    }

    /// Whether the answer's 429 or quota holds back only its own endpoint, since another is free.
    pub(crate) fn limits_only_its_endpoint(&self) -> bool {
        self.other_endpoint_in == Some(0)
    }

    /// The state of the server, as a circuit breaker counts it.
    pub(crate) fn server(&self) -> ServerState {
        match self.status {
            // Callers with short timeouts must not open the circuit for all the others.
            _ if self.is_cut_short || self.is_local_fault => ServerState::Unknown,
            Some(_) if self.is_answer() => ServerState::Answered,
            Some(status) if self.is_throttled || status.is_client_error() => ServerState::Throttled,
            Some(_) => ServerState::Failed,
            None if self.class.is_transient() && !self.is_resent_at_once => ServerState::Failed,
            None => ServerState::Unknown,
        }
    }

    /// The state of the endpoint. A permanent fault such as a bad certificate is a failure here
    /// too.
    pub(crate) fn endpoint(&self) -> ServerState {
        if self.shows_broken_endpoint() { ServerState::Failed } else { self.server() }
    }

    /// Whether the request may succeed at another endpoint.
    pub(crate) fn may_pass_elsewhere(&self) -> bool {
        self.class.is_transient() || self.shows_broken_endpoint()
    }

    /// Whether it shows a fault such as a bad certificate, or an answer that is not HTTP.
    fn shows_broken_endpoint(&self) -> bool {
        let is_garbled = self.error_kind == Some(ErrorKind::InvalidResponse) && !self.is_vetoed;
        self.class == Class::Misconfigured || (self.class == Class::Permanent && is_garbled)
    }
}

/// The row of the retry table that an outcome falls in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Class {
    #[default]
    Success,
    Permanent,
    Unauthorized,
    Transient,
    /// A 500 or an answer that is not HTTP, which may be a fault that comes every time.
    InternalError,
    /// Transient, but the server says not to retry.
    Declined,
    /// No request can get through until someone fixes a certificate, a proxy or a signer.
    Misconfigured,
    /// A later middleware did not send the request, and asks for another try.
    Postponed,
}

impl Class {
    pub(crate) fn is_transient(self) -> bool {
        matches!(self, Self::Transient | Self::InternalError | Self::Declined)
    }
}

/// Whether an attempt may have acted. A call's effect is the greatest among its attempts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    /// The request was not sent, or the server refused it.
    #[default]
    None,
    /// A 503 or a 408 that shows a refusal. It counts as `None`, except where caution costs almost
    /// nothing: a conflict that follows it may have been caused by this request.
    Unlikely,
    Possible,
}
