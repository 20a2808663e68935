//! The errors that this crate makes itself, and searching an error's sources.

use std::borrow::Cow;
use std::error::Error;
use std::sync::OnceLock;
use std::time::Duration;
use std::{fmt, io, iter};

use super::{BoxError, ErrorKind, History, NotSent, Refusal};

/// A failure that this crate found itself: a timeout, or a refusal to send a request or to follow
/// a redirect.
///
/// A timeout arrives as the source of a `reqwest::Error`, so that `is_timeout()` works as before.
/// A refusal arrives as `Error::Middleware`. [`ErrorKind::of`] and [`History::of_error`] look
/// through both, so most programs never name this type.
pub struct CallError {
    detail: Detail,
    /// The error is created first, and gets its history when the call ends.
    history: OnceLock<History>,
}

enum Detail {
    /// reqwest recognises a timeout by an `io::Error` in the source chain.
    Timeout(Timeout, io::Error),
    Refused(Refusal),
    /// A message that this crate wrote, so it holds no secret, and perhaps its source.
    Worded(ErrorKind, Cow<'static, str>, Option<BoxError>),
}

/// Which limit ran out, and how long it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timeout {
    Connect(Duration),
    /// The read timeout, while the response's head was awaited.
    Head(Duration),
    /// The connect could not be observed, so either it or the response took too long.
    ConnectOrHead(Duration),
    /// The idle timeout.
    Body(Duration),
    /// The request's own body stream produced no data.
    Source(Duration),
    Deadline(Duration),
    Scope(Duration),
    Operation(Duration),
    Total(Duration),
}

impl Timeout {
    pub(crate) fn limit(self) -> Duration {
        let (Self::Connect(limit)
        | Self::Head(limit)
        | Self::ConnectOrHead(limit)
        | Self::Body(limit)
        | Self::Source(limit)
        | Self::Deadline(limit)
        | Self::Scope(limit)
        | Self::Operation(limit)
        | Self::Total(limit)) = self;
        limit
    }
}

impl CallError {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        match self.detail {
            Detail::Timeout(Timeout::Connect(_), _) => ErrorKind::ConnectTimeout,
            Detail::Timeout(Timeout::Head(_) | Timeout::ConnectOrHead(_) | Timeout::Body(_), _) => {
                ErrorKind::ReadTimeout
            }
            Detail::Timeout(..) => ErrorKind::Deadline,
            Detail::Refused(ref refusal) => refusal.kind(),
            Detail::Worded(kind, ..) => kind,
        }
    }

    /// The call's history. It is `None` only while the call runs, as in a classifier.
    pub fn history(&self) -> Option<&History> {
        self.history.get()
    }

    pub(crate) fn timeout(timeout: Timeout) -> Self {
        Self::new(Detail::Timeout(timeout, io::ErrorKind::TimedOut.into()))
    }

    pub(crate) fn refused(refusal: Refusal) -> Self {
        Self::new(Detail::Refused(refusal))
    }

    /// Replaces an error whose text contains a URL that cannot be removed.
    pub(crate) fn withheld(kind: ErrorKind) -> Self {
        let see = "`History::cause` has it, and `full_urls_in_errors` shows it";
        Self::worded(kind, format!("{kind} error, which is hidden since it quotes a URL ({see})"))
    }

    pub(crate) fn worded(kind: ErrorKind, text: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Detail::Worded(kind, text.into(), None))
    }

    pub(crate) fn caused(kind: ErrorKind, text: String, source: BoxError) -> Self {
        Self::new(Detail::Worded(kind, text.into(), Some(source)))
    }

    fn new(detail: Detail) -> Self {
        Self { detail, history: OnceLock::new() }
    }

    pub(crate) fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        find(error)
    }

    /// The wait that `error` asks for, if it is a [`NotSent`] or a nested `Resilience`'s report of
    /// one.
    pub(crate) fn postponement(error: &(dyn Error + 'static)) -> Option<Duration> {
        match Self::find(error).map(|ours| &ours.detail) {
            Some(&Detail::Refused(Refusal::Postponed { retry_after, .. })) => Some(retry_after),
            _ => NotSent::find(error).map(NotSent::wait),
        }
    }

    /// Attaches `history` to the `CallError` within `error`, if there is one.
    pub(crate) fn explain(error: &(dyn Error + 'static), history: &History) {
        if let Some(ours) = Self::find(error) {
            ours.history.get_or_init(|| history.clone());
        }
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.detail {
            Detail::Timeout(timeout, _) => timeout.fmt(f)?,
            Detail::Refused(refusal) => refusal.fmt(f)?,
            Detail::Worded(_, text, _) => f.write_str(text)?,
        }
        match self.history() {
            Some(history) => write!(f, "; {history}"),
            None => Ok(()),
        }
    }
}

/// `main` prints a returned error with `Debug`, so this shows the text of `Display`.
impl fmt::Debug for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("CallError");
        tuple.field(&format_args!("{self}"));
        if let Detail::Worded(_, _, Some(source)) = &self.detail {
            tuple.field(source);
        }
        tuple.finish()
    }
}

impl Error for CallError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match &self.detail {
            Detail::Timeout(_, timed_out) => Some(timed_out),
            Detail::Worded(_, _, Some(source)) => Some(source.as_ref()),
            _ => None,
        }
    }
}

/// reqwest has a `connect_timeout` and a `read_timeout` too, so the text says which one is meant.
impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connect(limit) => {
                write!(f, "no connection within {limit:?} (the middleware's `connect_timeout`)")
            }
            Self::Head(limit) => {
                write!(f, "no response within {limit:?} (the middleware's `read_timeout`)")
            }
            Self::ConnectOrHead(limit) => write!(
                f,
                "no connection or no response within {limit:?} (the middleware's `read_timeout`); \
                 a client from `Resilience::client_builder` can tell the two apart"
            ),
            Self::Body(limit) => write!(
                f,
                "the response body was silent for {limit:?} (the middleware's `idle_timeout` or `read_timeout`)"
            ),
            Self::Source(limit) => {
                write!(f, "the request's body stream gave nothing for {limit:?} (`deadline`)")
            }
            Self::Deadline(limit) => write!(f, "the call took longer than {limit:?} (`deadline`)"),
            Self::Scope(limit) => {
                write!(f, "the scope took longer than {limit:?} (`Scope::deadline`)")
            }
            Self::Operation(limit) => {
                write!(f, "the operation cannot finish within {limit:?} (`Operation::deadline`)")
            }
            Self::Total(limit) => write!(
                f,
                "the call and its body took longer than {limit:?} (`total_timeout`, or the request's `timeout`)"
            ),
        }
    }
}

/// The first `T` among `error` and its sources.
pub(crate) fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    chain(error).find_map(|link| link.downcast_ref())
}

/// `error` and all its sources.
///
/// A plain walk over `source()` would skip the errors that reqwest-middleware's error and
/// `io::Error` wrap, since both return the source of the wrapped error.
pub(crate) fn chain<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&link| {
        #[cfg(feature = "astral")]
        match link.downcast_ref() {
            Some(astral_reqwest_middleware::Error::Middleware(inner)) => return Some(&**inner),
            Some(astral_reqwest_middleware::Error::Reqwest(inner)) => return Some(inner),
            None => {}
        }
        match link.downcast_ref() {
            Some(reqwest_middleware::Error::Middleware(inner)) => Some(inner.as_ref()),
            Some(reqwest_middleware::Error::Reqwest(inner)) => Some(inner),
            None => match link.downcast_ref::<io::Error>() {
                Some(io) => io.get_ref().map(|inner| inner as _),
                None => link.source(),
            },
        }
    })
}
