//! The values that OpenTelemetry's HTTP conventions give to attributes. Logs and metrics both take
//! them from here.

use std::env;
use std::sync::Arc;

use http::{Method, StatusCode};
use url::Url;

use crate::report::{Attempt, ErrorKind};

/// The value of an attribute whose real value is not in its known set.
pub(crate) const OTHER: &str = "_OTHER";

const KNOWN_METHODS_VARIABLE: &str = "OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS";
const STANDARD_METHODS: [&str; 10] =
    ["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS", "QUERY", "TRACE", "CONNECT"];

/// The methods that `http.request.method` may name.
#[derive(Clone, Debug)]
pub(crate) struct KnownMethods(Arc<[Arc<str>]>);

impl KnownMethods {
    pub(crate) fn from_env() -> Self {
        Self::parse(&env::var(KNOWN_METHODS_VARIABLE).unwrap_or_default())
    }

    /// A list replaces the standard methods. An empty one counts as not set.
    fn parse(list: &str) -> Self {
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        let names: Arc<[_]> = names.map(Arc::from).collect();
        Self(if names.is_empty() { STANDARD_METHODS.map(Arc::from).into() } else { names })
    }

    /// The name of `method`, if it is known. Case matters.
    pub(crate) fn find(&self, method: &Method) -> Option<&Arc<str>> {
        self.0.iter().find(|name| ***name == *method.as_str())
    }
}

/// `server.address` and `server.port` of a URL. It exposes nothing else of the URL.
#[derive(Clone, Copy)]
pub(crate) struct Server<'a>(&'a Url);

impl<'a> Server<'a> {
    pub(crate) fn of(url: &'a Url) -> Self {
        Self(url)
    }

    /// The brackets around an IPv6 address are URL syntax, and no part of the address.
    pub(crate) fn address(self) -> Option<&'a str> {
        Some(self.0.host_str()?.trim_matches(['[', ']']))
    }

    pub(crate) fn port(self) -> Option<u16> {
        self.0.port_or_known_default()
    }
}

/// `error.type`: the kind of the attempt's error, and otherwise a status of 400 or more.
pub(crate) fn error_type(attempt: &Attempt) -> Option<&str> {
    let status = attempt.status.as_ref().filter(|status| status.as_u16() >= 400);
    attempt.error_kind.map(ErrorKind::as_str).or(status.map(StatusCode::as_str))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_methods_replaces_the_standard_ones() {
        for (list, expected) in [
            ("", ["GET", "QUERY"].as_slice()),
            (" , ", &["GET", "QUERY"]),
            ("PROPFIND", &["PROPFIND"]),
            ("GET, PROPFIND,", &["GET", "PROPFIND"]),
            ("get", &["get"]),
        ] {
            let known = KnownMethods::parse(list);
            let mut methods = vec!["GET", "get", "QUERY", "PROPFIND"];
            methods.retain(|name| known.find(&name.parse().unwrap()).is_some());
            assert_eq!(methods, expected, "{list:?}");
        }
    }
}
