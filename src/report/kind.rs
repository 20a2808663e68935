//! The kinds of failure. `transport::cause` finds the kind of an error.

use std::fmt;

/// What went wrong with an attempt that got no usable response, or with a call that made none.
///
/// [`ErrorKind::of`] gives the kind of any error from `send()` or from reading a body.
///
/// ```
/// use reqwest_resilience::{ErrorKind, Resilience};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// let resilience = Resilience::builder().kill_switch(true).build()?;
/// # let client = reqwest_resilience::testing::FakeServer::script([200]).client(resilience);
/// let error = client.get("https://api.example.com/orders").send().await.unwrap_err();
/// assert_eq!(ErrorKind::of(&error), ErrorKind::CircuitOpen);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The host's name could not be resolved.
    Dns,
    /// The connection was refused, or broke before it was ready.
    Connect,
    /// DNS, TCP and TLS together took longer than the connect timeout.
    ConnectTimeout,
    /// The TLS handshake cannot succeed, as when one side does not trust the other's certificate.
    Tls,
    /// The server sent nothing for longer than the read timeout, or the idle timeout of a body.
    ReadTimeout,
    /// The deadline or the total timeout has passed, or the deadline of a scope or an operation.
    Deadline,
    /// The connection, or the HTTP/2 stream, was closed or reset before the response was whole.
    ConnectionLost,
    /// The request or its options are malformed.
    InvalidRequest,
    /// The request's body stream, or its body factory, failed.
    RequestBody,
    /// The response is not HTTP, or its body cannot be decoded.
    InvalidResponse,
    /// A redirect was not followed: it was not safe, or it was part of a loop.
    Redirect,
    /// The circuit breaker is open, or the kill switch is on. Nothing was sent.
    CircuitOpen,
    /// A limit on rate, concurrency or cost allowed no request in time. Nothing was sent.
    RateLimited,
    /// There is no valid token, and the refresher gave none. Nothing was sent.
    NoToken,
    /// The attempt was dropped: by the caller, or because its hedge won.
    Cancelled,
    /// Anything else, such as the error of another middleware.
    Other,
    /// The signer failed, or a hook or a later middleware gave a [`NotSent`](crate::NotSent).
    /// This describes only the last attempt. The history tells whether an earlier one may have
    /// acted.
    NotSent,
    /// The address guard of a webhook client permits no address of the URL. Nothing was sent.
    ForbiddenAddress,
}

impl ErrorKind {
    /// The name that logs and metrics give as `error.type`, such as `read_timeout`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Dns => "dns",
            Self::Connect => "connect",
            Self::ConnectTimeout => "connect_timeout",
            Self::Tls => "tls",
            Self::ReadTimeout => "read_timeout",
            Self::Deadline => "deadline",
            Self::ConnectionLost => "connection_lost",
            Self::InvalidRequest => "invalid_request",
            Self::RequestBody => "request_body",
            Self::InvalidResponse => "invalid_response",
            Self::Redirect => "redirect",
            Self::CircuitOpen => "circuit_open",
            Self::RateLimited => "rate_limited",
            Self::NoToken => "no_token",
            Self::Cancelled => "cancelled",
            Self::Other => "other",
            Self::NotSent => "not_sent",
            Self::ForbiddenAddress => "forbidden_address",
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
