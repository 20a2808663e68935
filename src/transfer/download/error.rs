//! Why a download failed.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use http::StatusCode;

use crate::report::{ConfigError, ErrorKind, History};
use crate::util::text::excerpt;

/// Why a [`Download`](crate::Download) failed, such as an error status, a break that it could not
/// resume, or a file that it could not write.
///
/// The bytes that a stream yielded before the error are all of one version, and in order. But no
/// checksum has confirmed them, and after a [mismatch](Self::is_mismatch) some are wrong.
pub struct DownloadError(pub(crate) DownloadCause);

#[derive(Debug)]
pub(crate) enum DownloadCause {
    Setting(ConfigError),
    /// The request breaks this rule for downloads.
    Unsuitable(&'static str),
    Transport(reqwest_middleware::Error),
    Status(StatusCode),
    /// The last call failed transiently, and its history says why it was not retried again.
    GaveUp(Box<DownloadCause>, Box<History>),
    /// The transfer broke, and there is no validator to prove that a resume gets the same file.
    NoValidator(Box<DownloadCause>),
    /// The transfer broke, and the operation around it allows no more requests.
    NoAttempts(Box<DownloadCause>),
    Changed,
    /// The response to a `Range` request does not have the right bytes, for this reason.
    BadRange(&'static str),
    EndedEarly,
    /// Fewer than this many bytes came in a second.
    TooSlow(u64),
    Mismatch {
        expected: String,
        found: String,
    },
    File(PathBuf, io::Error),
}

impl DownloadError {
    /// Whether the file changed on the server midway. Starting over gets the new version.
    ///
    /// [`to_file`](crate::Download::to_file) starts over by itself, so it fails in this way only
    /// when it may make no more requests, or when the request's own `If-Range` does not match.
    pub fn is_changed(&self) -> bool {
        matches!(self.0.root(), DownloadCause::Changed)
    }

    /// Whether the bytes do not have the checksum that `sha256` or `sha512` asked for.
    pub fn is_mismatch(&self) -> bool {
        matches!(self.0.root(), DownloadCause::Mismatch { .. })
    }

    /// The status, if the server answered with one that ended the download.
    pub fn status(&self) -> Option<StatusCode> {
        match *self.0.root() {
            DownloadCause::Status(status) => Some(status),
            _ => None,
        }
    }
}

impl DownloadCause {
    fn root(&self) -> &Self {
        match self {
            Self::NoValidator(cause) | Self::NoAttempts(cause) | Self::GaveUp(cause, _) => {
                cause.root()
            }
            other => other,
        }
    }
}

impl fmt::Display for DownloadCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting(error) => error.fmt(f),
            Self::Unsuitable(rule) => {
                write!(f, "the request cannot be a download: {rule}")
            }
            Self::Transport(error) => write!(f, "the download failed ({})", ErrorKind::of(error)),
            Self::GaveUp(cause, history) => write!(f, "{cause}; {history}"),
            Self::Status(status) => write!(f, "the download was answered with {status}"),
            Self::NoValidator(_) => f.write_str(
                "the download broke and cannot resume: the server gave neither a strong `ETag` \
                 nor a usable `Last-Modified` (see `validator_header` and `immutable`)",
            ),
            Self::NoAttempts(_) => f.write_str(
                "the download broke, and its operation has no attempt left (`max_attempts`)",
            ),
            Self::Changed => f.write_str("the file changed on the server during the download"),
            Self::BadRange(reason) => write!(f, "the download cannot go on: {reason}"),
            Self::EndedEarly => f.write_str("the download keeps ending before the end of the file"),
            Self::TooSlow(speed) => {
                write!(f, "the download is slower than {speed} bytes a second (`min_speed`)")
            }
            Self::Mismatch { expected, found } => {
                write!(f, "the download has the checksum {found}, and not {expected}")
            }
            Self::File(path, error) => {
                write!(f, "cannot write the download to {}", excerpt(&path.to_string_lossy()))?;
                // Our own errors have a reason inside them. The system's show only as the source.
                error.get_ref().map_or(Ok(()), |reason| write!(f, ": {reason}"))
            }
        }
    }
}

impl fmt::Display for DownloadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// `main` prints a returned error with `Debug`, so this shows the text of `Display`.
impl fmt::Debug for DownloadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DownloadError").field(&format_args!("{self}")).field(&self.source()).finish()
    }
}

impl Error for DownloadError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self.0.root() {
            DownloadCause::Transport(error) => Some(error),
            DownloadCause::File(_, error) => Some(error),
            _ => None,
        }
    }
}

/// Why a request or its response ended early, and what can be done about it.
pub(crate) enum Interruption {
    /// Another request to this endpoint would end in the same way.
    Final(DownloadCause),
    /// Another request may get further. The server has asked for this wait, which may be zero.
    Transient(DownloadCause, Duration),
    /// The bytes so far cannot be continued, but a request for the whole file may work.
    CannotResume(DownloadCause),
    /// The file is whole, and has the wrong checksum.
    WrongBytes(DownloadCause),
}

impl Interruption {
    pub(crate) const ENDED_EARLY: Self = Self::Transient(DownloadCause::EndedEarly, Duration::ZERO);
}
