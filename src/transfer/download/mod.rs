//! Downloads that resume after an interruption.
//!
//! A response's body cannot send a request through the middleware that returned it. So a download
//! wraps the client and makes an ordinary call for each resume.
//!
//! `transfer` is the loop. It sends through `source`, asks `version` whether a response continues
//! the same bytes, and asks `resumes` whether to try again and `mirrors` where. `pace` and
//! `checksum` judge the bytes, and `file` puts them on disk.

mod checksum;
mod error;
mod file;
mod mirrors;
mod pace;
mod progress;
pub(crate) mod range;
mod resumes;
mod source;
mod transfer;
mod validator;
mod version;

use std::fmt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::HeaderName;
use reqwest_middleware::RequestBuilder;

use self::checksum::Checksum;
pub use self::error::DownloadError;
use self::pace::Pace;
use self::progress::OnProgress;
pub use self::progress::Progress;
use self::transfer::{Sink, Transfer, TransferEvent};
use self::validator::ValidatorChoice;
use crate::report::ConfigError;
use crate::retry::Backoff;

/// A GET that resumes where it was interrupted, with `Range` and `If-Range`.
///
/// Each resume must prove, by its status, `Content-Range`, validator and encoding, that it
/// continues the same bytes: two versions are never spliced. Where it cannot,
/// [`to_file`](Self::to_file) starts over, and a stream that has yielded bytes fails.
///
/// To resume, it needs a strong `ETag`. Without an `ETag`, a `Last-Modified` will do if it is at
/// least a second older than the response. For other servers, see
/// [`validator_header`](Self::validator_header) and [`immutable`](Self::immutable). It asks for the
/// file uncompressed, and cannot resume one that reqwest has decompressed all the same.
///
/// After a break it tries another of the API's [endpoints](crate::Api::endpoints). It never goes
/// back to one that answered 403, 404 or 410.
///
/// ```
/// use reqwest_resilience::{Download, DownloadError};
///
/// async fn fetch(client: &reqwest_middleware::ClientWithMiddleware) -> Result<u64, DownloadError> {
///     Download::new(client.get("https://files.example.com/disk.img"))
///         .on_progress(|progress| println!("{} of {:?}", progress.received(), progress.total()))
///         .to_file("disk.img")
///         .await
/// }
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # use reqwest_resilience::testing::{Answer, FakeServer};
/// # let client = FakeServer::script([Answer::status(200).body("data")]).client(reqwest_resilience::Resilience::default());
/// # let folder = tempfile::tempdir()?;
/// # std::env::set_current_dir(&folder)?;
/// # assert_eq!(fetch(&client).await?, 4);
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct Download {
    request: RequestBuilder,
    backoff: Backoff,
    max_fruitless: u32,
    validator: ValidatorChoice,
    checksum: Option<Result<Checksum, ConfigError>>,
    pace: Option<Pace>,
    on_progress: Option<OnProgress>,
}

impl Download {
    /// Downloads what `request` gets. Its headers and options apply to every resume. With one
    /// `Range` of its own, it gives exactly those bytes, as far as the file has them.
    ///
    /// An HTTP/1 body with neither a length nor chunks may have been cut, so the download asks for
    /// the rest once more. For a link that works only once, use [`Repeat::Never`](crate::Repeat::Never).
    /// With that setting, or after a total timeout, there is no second request.
    pub fn new(request: RequestBuilder) -> Self {
        let backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(10));
        let (validator, checksum, pace) = (ValidatorChoice::Standard, None, None);
        Self { request, backoff, max_fruitless: 5, validator, checksum, pace, on_progress: None }
    }

    /// How many resumes in a row may bring no new byte. The default is 5. With 0, the first
    /// break ends the download.
    ///
    /// Starting over counts as one of them, unless it gets further than any start before it. A move
    /// to an endpoint that has not failed does not count. In an [`Operation`](crate::Operation),
    /// each resume also takes one of its attempts.
    pub fn max_fruitless_resumes(self, resumes: u32) -> Self {
        Self { max_fruitless: resumes, ..self }
    }

    /// The waits before resumes, which grow until a new byte comes. The default is exponential,
    /// from 100 ms up to 10 s. A longer `Retry-After` is obeyed, up to 60 s.
    pub fn backoff(self, backoff: Backoff) -> Self {
        Self { backoff, ..self }
    }

    /// Tells versions of the file apart by this response header, in place of `ETag` and
    /// `Last-Modified`. It must describe the whole file, as `x-goog-generation` or a checksum does.
    ///
    /// Each resumed response must repeat its value. If the first response does not have the header,
    /// the usual validators apply. This replaces [`immutable`](Self::immutable).
    pub fn validator_header(self, name: HeaderName) -> Self {
        Self { validator: ValidatorChoice::Header(name), ..self }
    }

    /// Promises that the content at this URL never changes, so that a resume needs no validator.
    ///
    /// `ETag` and `Last-Modified` are then ignored, since mirrors of one file often disagree on
    /// them. The length and the encoding are still checked. If the promise is false, two versions
    /// can be spliced. This replaces [`validator_header`](Self::validator_header).
    pub fn immutable(self) -> Self {
        Self { validator: ValidatorChoice::Immutable, ..self }
    }

    /// The SHA-256 that the bytes must have, in hexadecimal. With a `Range`, it is that of the range.
    /// It needs the feature `checksum`.
    ///
    /// [`to_file`](Self::to_file) then needs no validator, and names the file only if it is right.
    /// If it is wrong, it starts over, at another endpoint if there is one. A stream ends with an
    /// error after its last byte, so trust none of them before its end.
    #[cfg(feature = "checksum")]
    pub fn sha256(self, hex: impl AsRef<str>) -> Self {
        Self { checksum: Some(Checksum::new::<sha2::Sha256>("sha256", hex.as_ref())), ..self }
    }

    /// As [`sha256`](Self::sha256), for SHA-512. The later of the two replaces the earlier.
    #[cfg(feature = "checksum")]
    pub fn sha512(self, hex: impl AsRef<str>) -> Self {
        Self { checksum: Some(Checksum::new::<sha2::Sha512>("sha512", hex.as_ref())), ..self }
    }

    /// Treats a response as broken if it is slower than this over one `window`, such as 30 s. By
    /// default any speed will do. The client may first spend one window on reading a small body ahead.
    ///
    /// Only time spent waiting for the server counts. The bytes are kept, but a response that was
    /// never fast enough is [fruitless](Self::max_fruitless_resumes).
    pub fn min_speed(self, bytes_per_second: u64, window: Duration) -> Self {
        Self { pace: Some(Pace::new(bytes_per_second, window)), ..self }
    }

    /// Calls `hook` when the download starts or starts over, and after each chunk. The first call
    /// comes before any byte, and has the response's [headers](Progress::headers).
    pub fn on_progress(self, hook: impl FnMut(&Progress) + Send + 'static) -> Self {
        Self { on_progress: Some(Box::new(hook)), ..self }
    }

    /// The file's bytes, in order. The stream ends after its first [error](DownloadError).
    pub fn into_stream(
        self,
    ) -> impl Stream<Item = Result<Bytes, DownloadError>> + Send + Unpin + 'static {
        let transfer = Transfer::new(self, Sink::Stream).map(Box::new);
        let chunks = stream::try_unfold(transfer, |transfer| async {
            let mut transfer = transfer?;
            while let Some(event) = transfer.next().await? {
                if let TransferEvent::Bytes(chunk) = event {
                    return Ok(Some((chunk, Ok(transfer))));
                }
            }
            Ok(None)
        });
        chunks.map(|chunk| chunk.map_err(DownloadError)).boxed()
    }

    /// Writes the file to `path`, and returns its length. An existing file is replaced, and its
    /// permissions are kept. A symbolic link is followed, and stays a link.
    ///
    /// It is written under a hidden name in the same directory, and renamed only when it is
    /// complete and synced to disk. If the download fails or is dropped, nothing is left behind. If
    /// the process is killed, the next download of the same request to `path` asks only for the
    /// rest. Several downloads to one path can run at once, and the last to finish wins.
    ///
    /// The same request has the same URL, partition, validator setting, checksum, body and headers,
    /// apart from tracing headers. So a newly signed URL starts over. Headers that the client or a
    /// middleware adds are not compared: if they select the content, give the request a partition.
    /// A killed process's bytes are neither resumed nor removed if the file system has no locks, or
    /// if 16 other downloads to `path` were running.
    ///
    /// # Errors
    ///
    /// If the [download fails](DownloadError), or the file cannot be written. If `path` is not a
    /// regular file, such as a directory or a device, it fails before any request.
    pub async fn to_file(self, path: impl AsRef<Path>) -> Result<u64, DownloadError> {
        let transfer = Transfer::new(self, Sink::File).map_err(DownloadError)?;
        file::save(transfer, path.as_ref()).await.map_err(DownloadError)
    }
}

impl fmt::Debug for Download {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Download").finish_non_exhaustive()
    }
}
