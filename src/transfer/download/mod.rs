//! Downloads that resume after an interruption.
//!
//! A response's body cannot send a request through the middleware that returned it. So a download
//! wraps the client and makes an ordinary call for each resume.

mod error;
mod file;
mod transfer;
mod version;

use std::fmt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use reqwest_middleware::RequestBuilder;

use self::error::Cause;
pub use self::error::DownloadError;
use self::file::PartialFile;
use self::transfer::Transfer;
use crate::retry::Backoff;

type OnProgress = Box<dyn FnMut(&Progress) + Send>;

/// A GET that resumes where it was interrupted, with `Range` and `If-Range`.
///
/// Each resume must prove, by its status, `Content-Range`, validator and encoding, that it
/// continues the same bytes. Otherwise the download fails: two versions are never spliced. It asks
/// for the file uncompressed, and needs a strong `ETag` or a `Last-Modified` from the server to
/// resume.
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
/// ```
#[must_use]
pub struct Download {
    request: RequestBuilder,
    backoff: Backoff,
    max_fruitless: u32,
    on_progress: Option<OnProgress>,
}

impl Download {
    /// Downloads what `request` gets. Its headers and options apply to every resume.
    ///
    /// It does not resume with [`Repeat::Never`](crate::Repeat::Never), or after a total timeout
    /// runs out.
    pub fn new(request: RequestBuilder) -> Self {
        let backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(10));
        Self { request, backoff, max_fruitless: 5, on_progress: None }
    }

    /// How many resumes in a row may bring no new byte. The default is 5; 0 never resumes.
    pub fn max_fruitless_resumes(self, resumes: u32) -> Self {
        Self { max_fruitless: resumes, ..self }
    }

    /// The waits before resumes, which start over with each new byte. The default is exponential,
    /// from 100 ms up to 10 s. A longer `Retry-After` is obeyed, up to 60 s.
    pub fn backoff(self, backoff: Backoff) -> Self {
        Self { backoff, ..self }
    }

    /// Calls `hook` when the download starts, and after each chunk.
    pub fn on_progress(self, hook: impl FnMut(&Progress) + Send + 'static) -> Self {
        Self { on_progress: Some(Box::new(hook)), ..self }
    }

    /// The file's bytes, in order. The stream ends after its first error.
    pub fn into_stream(
        self,
    ) -> impl Stream<Item = Result<Bytes, DownloadError>> + Send + Unpin + 'static {
        let chunks = stream::try_unfold(Transfer::new(self).map(Box::new), |transfer| async {
            let mut transfer = transfer?;
            Ok(transfer.next().await?.map(|chunk| (chunk, Ok(transfer))))
        });
        chunks.map(|chunk| chunk.map_err(DownloadError)).boxed()
    }

    /// Writes the file to `path`, and returns its length. An existing file is replaced, and its
    /// permissions are kept.
    ///
    /// It is written under a hidden name in the same directory, and renamed only when it is
    /// complete and synced to disk. If the download fails or is dropped, nothing is left behind.
    ///
    /// # Errors
    ///
    /// If the download fails, or the file cannot be written.
    pub async fn to_file(self, path: impl AsRef<Path>) -> Result<u64, DownloadError> {
        let path = path.as_ref();
        let unwritable = |error| DownloadError(Cause::File(path.to_owned(), error));
        let mut file = PartialFile::beside(path).await.map_err(unwritable)?;
        let (mut chunks, mut length) = (self.into_stream(), 0);
        while let Some(chunk) = chunks.next().await.transpose()? {
            file.write(&chunk).await.map_err(unwritable)?;
            length += chunk.len() as u64;
        }
        file.persist(path).await.map_err(unwritable)?;
        Ok(length)
    }
}

impl fmt::Debug for Download {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Download").finish_non_exhaustive()
    }
}

/// The progress of a [`Download`].
#[derive(Clone, Debug)]
pub struct Progress {
    received: u64,
    total: Option<u64>,
    resumes: u32,
}

impl Progress {
    /// The bytes so far. It never goes down.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The file's length, if the server has stated it.
    pub fn total(&self) -> Option<u64> {
        self.total
    }

    /// How many times the download has tried to resume.
    pub fn resumes(&self) -> u32 {
        self.resumes
    }
}
