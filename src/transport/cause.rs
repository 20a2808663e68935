//! Finding what kind of failure an error is: first by the types in its chain, and then by its text.

use std::error::Error;
use std::io;

use hyper_util::client::legacy;

use super::KnownError;
use crate::report::{CallError, ErrorKind, NotSent, chain, find};

impl ErrorKind {
    /// The kind of any error from `send()`, or from reading a response's body.
    ///
    /// ```
    /// use reqwest_resilience::ErrorKind;
    ///
    /// fn should_use_cache(error: &reqwest_middleware::Error) -> bool {
    ///     matches!(ErrorKind::of(error), ErrorKind::CircuitOpen | ErrorKind::Deadline)
    /// }
    /// ```
    pub fn of(error: &(dyn Error + 'static)) -> Self {
        for link in chain(error) {
            #[cfg(feature = "astral")]
            if let Some(astral_reqwest_middleware::Error::Middleware(inner)) = link.downcast_ref() {
                return of_middleware(link, inner.downcast_ref());
            }
            if let Some(reqwest_middleware::Error::Middleware(inner)) = link.downcast_ref() {
                return of_middleware(link, inner.downcast_ref());
            } else if let Some(ours) = link.downcast_ref::<CallError>() {
                return ours.kind();
            } else if let Some(reqwest) = link.downcast_ref() {
                return of_reqwest(reqwest);
            }
        }
        Self::Other
    }
}

/// Another middleware's error is `Other`, even if it wraps a reqwest error.
fn of_middleware(error: &(dyn Error + 'static), ours: Option<&CallError>) -> ErrorKind {
    match ours {
        Some(ours) => ours.kind(),
        None if NotSent::find(error).is_some() => ErrorKind::NotSent,
        None => ErrorKind::Other,
    }
}

fn of_reqwest(error: &reqwest::Error) -> ErrorKind {
    let hyper = find::<hyper::Error>(error);
    if let Some(hyper) = hyper.filter(|hyper| hyper.is_user()) {
        of_user_error(hyper)
    } else if let Some(ours) = CallError::find(error) {
        ours.kind()
    } else if let Some(kind) = of_known_error(error) {
        kind
    } else if error.is_connect() {
        of_connect(error)
    } else if error.is_timeout() {
        ErrorKind::ReadTimeout
    } else if error.is_redirect() {
        ErrorKind::Redirect
    } else if let Some(hyper) = hyper {
        if hyper.is_parse() { ErrorKind::InvalidResponse } else { ErrorKind::ConnectionLost }
    } else if io_kinds(error).any(is_broken_connection) {
        ErrorKind::ConnectionLost
    } else if error.is_builder() || find::<legacy::Error>(error).is_some() {
        ErrorKind::InvalidRequest
    } else if error.is_request() || is_foreign_body_error(error) {
        // HTTP/3 does not go through hyper, and its errors have types that we cannot name.
        ErrorKind::ConnectionLost
    } else if error.is_decode() || error.is_body() {
        ErrorKind::InvalidResponse
    } else {
        ErrorKind::Other
    }
}

fn of_user_error(error: &hyper::Error) -> ErrorKind {
    match error.source() {
        _ if error.is_body_write_aborted() => ErrorKind::RequestBody,
        Some(source) if source.is::<reqwest::Error>() => ErrorKind::RequestBody,
        // "dispatch task is gone": the runtime that ran the connection has shut down.
        Some(_) => ErrorKind::ConnectionLost,
        None => ErrorKind::InvalidRequest,
    }
}

fn of_known_error(error: &reqwest::Error) -> Option<ErrorKind> {
    match KnownError::of_reqwest(error)? {
        KnownError::HandshakeRefused => Some(ErrorKind::Tls),
        KnownError::HandshakeFailed if error.is_connect() => Some(ErrorKind::Connect),
        KnownError::NotForHttp2 => Some(ErrorKind::InvalidRequest),
        KnownError::NotHttp2 => Some(ErrorKind::InvalidResponse),
        _ => None,
    }
}

/// Whether a body failed for another reason than a bad encoding, which is always an `io::Error`.
fn is_foreign_body_error(error: &reqwest::Error) -> bool {
    chain(error).filter_map(|link| link.downcast_ref()).any(reqwest::Error::is_body)
        && io_kinds(error).next().is_none()
}

fn of_connect(error: &reqwest::Error) -> ErrorKind {
    if error.is_timeout() {
        ErrorKind::ConnectTimeout
    } else if error.is_dns() {
        ErrorKind::Dns
    } else if io_kinds(error).any(|kind| kind == io::ErrorKind::InvalidData) {
        // rustls errors arrive as `InvalidData`. native-tls errors have no type to detect, so they
        // count as plain connect errors.
        ErrorKind::Tls
    } else {
        ErrorKind::Connect
    }
}

/// Whether this machine has run out of file descriptors or memory. That shows nothing about the
/// server, and passes when other connections close.
pub(crate) fn is_local_fault(error: &(dyn Error + 'static)) -> bool {
    // ENFILE and EMFILE, or WSAEMFILE and WSAENOBUFS. `io::ErrorKind` has no names for them.
    let codes = if cfg!(windows) { [10024, 10055] } else { [23, 24] };
    chain(error).filter_map(|link| link.downcast_ref::<io::Error>()).any(|error| {
        error.kind() == io::ErrorKind::OutOfMemory
            || error.raw_os_error().is_some_and(|code| codes.contains(&code))
    })
}

fn io_kinds(error: &reqwest::Error) -> impl Iterator<Item = io::ErrorKind> {
    chain(error).filter_map(|link| link.downcast_ref()).map(io::Error::kind)
}

fn is_broken_connection(kind: io::ErrorKind) -> bool {
    use io::ErrorKind::*;
    matches!(kind, ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof | NotConnected)
}
