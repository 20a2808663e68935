//! Origins: the scheme, host and port to which tokens, keys and limits are bound.

use std::borrow::Cow;
use std::fmt;

use url::{Position, Url};

/// The origin of `url` as text, such as `https://api.example.com:8443`.
///
/// Every call needs this, so it borrows from the URL unless the URL contains credentials.
pub(crate) fn of(url: &Url) -> Cow<'_, str> {
    if has_credentials(url) {
        Cow::Owned(url.origin().ascii_serialization())
    } else {
        Cow::Borrowed(&url[..Position::AfterPort])
    }
}

/// Cuts `url` down to its origin.
pub(crate) fn cut(url: &mut Url) {
    // These two fail only for a URL without a host, which has no credentials either.
    let _ = url.set_username("");
    let _ = url.set_password(None);
    url.set_path("");
    url.set_query(None);
    url.set_fragment(None);
}

pub(crate) fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Whether `url` has a user name or a password. Many APIs take their token as a user name alone.
pub(crate) fn has_credentials(url: &Url) -> bool {
    !url.username().is_empty() || url.password().is_some()
}

/// Whether `url` is an origin and no more.
pub(crate) fn is_bare(url: &Url) -> bool {
    matches!(url.as_str().strip_prefix(&*of(url)), Some("" | "/"))
}

/// Whether `segment` is `.` or `..`, perhaps percent-encoded. A URL parser removes those.
pub(crate) fn is_dot_segment(segment: &str) -> bool {
    let spellings = [".", "..", "%2e", ".%2e", "%2e.", "%2e%2e"];
    spellings.iter().any(|dots| segment.eq_ignore_ascii_case(dots))
}

/// The rest of `url`'s path, if `url` is `base` or lies below it. Empty segments do not count.
pub(crate) fn below<'a>(url: &'a Url, base: &Url) -> Option<&'a str> {
    let mut segments = base.path().split('/').filter(|segment| !segment.is_empty());
    let rest = segments.try_fold(url.path(), |path, segment| {
        let rest = path.trim_start_matches('/').strip_prefix(segment)?;
        (rest.is_empty() || rest.starts_with('/')).then_some(rest)
    });
    rest.filter(|_| of(url) == of(base))
}

/// An origin that the user named in a setting. A bad one is kept for `build()` to report.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    Valid(Url),
    Invalid(String),
}

impl From<&str> for Origin {
    fn from(text: &str) -> Self {
        match Url::parse(text) {
            Ok(url) if is_http(&url) && is_bare(&url) => Self::Valid(url),
            _ => Self::Invalid(without_secrets(text)),
        }
    }
}

impl Origin {
    /// The text that [`of`] gives for URLs of this origin.
    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Valid(url) => &url[..Position::AfterPort],
            Self::Invalid(text) => text,
        }
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// Enough of a bad URL for the user to recognise it. It may not parse, so it is cut as text.
pub(crate) fn without_secrets(text: &str) -> String {
    let (scheme, rest) = text.split_at(text.find("://").map_or(0, |at| at + 3));
    if rest.contains('@') {
        // A password may contain `/`, and a query `@`, so the host cannot be found reliably.
        return format!("{scheme}…@…");
    }
    match rest.find(['/', '?', '#']) {
        Some(at) if at + 1 < rest.len() => format!("{scheme}{}…", &rest[..=at]),
        _ => text.to_owned(),
    }
}
