//! The redirect policy of `client_builder`.
//!
//! reqwest shows a policy neither the method nor the headers. So each attempt works out what its
//! request allows, and the policy reads that from the attempt that is being polled.

use http::header::{AUTHORIZATION, COOKIE, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use reqwest::Request;
use reqwest::redirect::Policy;
use url::Url;

use super::progress::CURRENT_ATTEMPT;

/// A header whose name ends with one of these is taken to hold a credential.
const SECRET_NAMES: [&str; 6] = ["key", "token", "secret", "signature", "auth", "authorization"];

/// Which redirects a request may follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Redirects {
    /// A read without credentials.
    #[default]
    All,
    /// A read whose credentials reqwest strips when a hop changes the origin. It puts them back on
    /// a hop that stays within the other origin, so that hop is not followed.
    WhileStripped,
    /// A read with a credential that reqwest never strips.
    WithinOrigin,
    /// A write. After a 301, 302 or 303, reqwest would send a GET, whose result would hide the
    /// write's.
    SameRequestWithinOrigin,
}

impl Redirects {
    #[inline]
    pub(crate) fn of_read<'a>(
        headers: impl IntoIterator<Item = (&'a HeaderName, &'a HeaderValue)>,
    ) -> Self {
        let mut allowed = Self::All;
        for (name, value) in headers {
            if matches!(*name, AUTHORIZATION | COOKIE | PROXY_AUTHORIZATION) {
                allowed = Self::WhileStripped;
            } else if value.is_sensitive()
                || SECRET_NAMES.iter().any(|it| name.as_str().ends_with(it))
            {
                return Self::WithinOrigin;
            }
        }
        allowed
    }

    pub(crate) fn has_credential(headers: &HeaderMap) -> bool {
        Self::of_read(headers) != Self::All
    }

    /// `previous` starts with the request's own URL.
    fn allow(self, status: StatusCode, next: &Url, previous: &[Url]) -> bool {
        let is_at = |url: Option<&Url>| url.is_some_and(|url| url.origin() == next.origin());
        let is_home = is_at(previous.first());
        match self {
            Self::All => true,
            Self::WhileStripped => is_home || !is_at(previous.last()),
            Self::WithinOrigin => is_home,
            Self::SameRequestWithinOrigin => is_home && matches!(status.as_u16(), 307 | 308),
        }
    }
}

/// Whether `request` seems to have a credential in its query, or in a header other than `except`.
pub(crate) fn carries_credential(request: &Request, except: &HeaderName) -> bool {
    let is_secret = |name: &str| {
        let name = name.to_ascii_lowercase();
        SECRET_NAMES.iter().chain(&["sig", "password"]).any(|it| name.ends_with(it))
    };
    Redirects::of_read(request.headers().iter().filter(|(name, _)| *name != except))
        != Redirects::All
        || request.url().query_pairs().any(|(name, _)| is_secret(&name))
}

/// A redirect that is not allowed is returned as the response. A request that does not pass
/// through the middleware follows all.
pub(super) fn policy() -> Policy {
    Policy::custom(|hop| {
        let allowed = CURRENT_ATTEMPT.try_with(|attempt| attempt.redirects()).unwrap_or_default();
        if allowed.allow(hop.status(), hop.url(), hop.previous()) {
            Policy::default().redirect(hop)
        } else {
            hop.stop()
        }
    })
}
