//! Finding what kind of failure an error is, by the types in its chain and never by its text.

use std::error::Error;
use std::io;

use crate::report::{CallError, ErrorKind, chain};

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
            if let Some(reqwest_middleware::Error::Middleware(foreign)) = link.downcast_ref() {
                // Another middleware's error is `Other`, even if it wraps a reqwest error.
                return foreign.downcast_ref().map_or(Self::Other, CallError::kind);
            } else if let Some(ours) = link.downcast_ref::<CallError>() {
                return ours.kind();
            } else if let Some(reqwest) = link.downcast_ref() {
                return of_reqwest(reqwest);
            }
        }
        Self::Other
    }
}

fn of_reqwest(error: &reqwest::Error) -> ErrorKind {
    let hyper = chain(error).find_map(|link| link.downcast_ref::<hyper::Error>());
    if hyper.is_some_and(hyper::Error::is_user) {
        // The underlying error comes from the user's own body stream.
        ErrorKind::RequestBody
    } else if let Some(ours) = CallError::find(error) {
        ours.kind()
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
    } else if error.is_builder() || error.is_request() {
        ErrorKind::InvalidRequest
    } else if error.is_decode() || error.is_body() {
        ErrorKind::InvalidResponse
    } else {
        ErrorKind::Other
    }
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

fn io_kinds(error: &reqwest::Error) -> impl Iterator<Item = io::ErrorKind> {
    chain(error).filter_map(|link| link.downcast_ref()).map(io::Error::kind)
}

fn is_broken_connection(kind: io::ErrorKind) -> bool {
    use io::ErrorKind::*;
    matches!(kind, ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof | NotConnected)
}
