//! What a download tells its user while it runs.

use std::fmt;
use std::sync::Arc;

use http::HeaderMap;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE};

pub(crate) type OnProgress = Box<dyn FnMut(&Progress) + Send>;

/// The progress of a [`Download`](crate::Download).
#[derive(Clone)]
pub struct Progress {
    pub(crate) received: u64,
    pub(crate) length: Option<u64>,
    pub(crate) resumes: u32,
    pub(crate) restarts: u32,
    pub(crate) headers: Arc<HeaderMap>,
}

impl Progress {
    /// The bytes so far, with any that a killed process saved. It never goes down: after a
    /// [restart](Self::restarts), it stands still until the new start gets further.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The length of the file or of the request's own range, if it is known.
    ///
    /// It is never less than [`received`](Self::received), even if a restart found a shorter file.
    pub fn total(&self) -> Option<u64> {
        self.length.map(|length| length.max(self.received))
    }

    /// How many times the download has tried to resume or to start over after a break.
    pub fn resumes(&self) -> u32 {
        self.resumes
    }

    /// How many times the download has discarded its bytes and started over. Only
    /// [`to_file`](crate::Download::to_file) does that.
    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    /// The headers of the response that the file comes from. A restart replaces them, so those of
    /// the last report describe the finished file.
    ///
    /// A download that continues after a killed process has only a `206`. These are then its
    /// headers, without those that describe only the range. A server may send fewer headers there.
    ///
    /// ```
    /// use reqwest::header::CONTENT_TYPE;
    /// use reqwest_resilience::{BoxError, Download};
    ///
    /// async fn fetch(request: reqwest_middleware::RequestBuilder) -> Result<(), BoxError> {
    ///     let (sender, latest) = tokio::sync::watch::channel(None);
    ///     Download::new(request)
    ///         .on_progress(move |progress| drop(sender.send(Some(progress.clone()))))
    ///         .to_file("report")
    ///         .await?;
    ///     if let Some(progress) = &*latest.borrow() {
    ///         println!("its type is {:?}", progress.headers().get(CONTENT_TYPE));
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }
}

/// # For tests
///
/// These need the feature `testing`.
#[cfg(feature = "testing")]
impl Progress {
    /// The progress of a download that has had no break.
    pub fn fake(received: u64, total: Option<u64>) -> Self {
        Self { received, length: total, resumes: 0, restarts: 0, headers: Arc::default() }
    }

    /// Sets what [`resumes`](Self::resumes) and [`restarts`](Self::restarts) give.
    #[must_use]
    pub fn with_breaks(self, resumes: u32, restarts: u32) -> Self {
        Self { resumes, restarts, ..self }
    }

    /// Sets what [`headers`](Self::headers) gives.
    #[must_use]
    pub fn with_headers(self, headers: HeaderMap) -> Self {
        Self { headers: Arc::new(headers), ..self }
    }
}

/// Leaves out the headers, which may hold secrets.
impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress")
            .field("received", &self.received)
            .field("total", &self.total())
            .field("resumes", &self.resumes)
            .field("restarts", &self.restarts)
            .finish_non_exhaustive()
    }
}

/// The headers of a `206`, changed to describe the whole file of this `length`.
pub(crate) fn of_whole_file(partial: &HeaderMap, length: Option<u64>) -> HeaderMap {
    let mut headers = partial.clone();
    for name in [CONTENT_RANGE.as_str(), CONTENT_LENGTH.as_str(), "content-md5", "content-digest"] {
        headers.remove(name);
    }
    headers.extend(length.map(|length| (CONTENT_LENGTH, length.into())));
    headers
}
