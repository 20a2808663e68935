//! Giving one request its options, or a factory for its body.

use reqwest_middleware::RequestBuilder;

use crate::config::CallOptions;
use crate::report::BoxError;
use crate::transport::{BodyFactory, BuildsRequest, Upload, carry};

/// Methods that this crate adds to reqwest-middleware's `RequestBuilder`.
///
/// What they add stays with the request through `build()`, for `execute` or for an outbox.
pub trait RequestBuilderExt: BuildsRequest {
    /// Sets options for this call, on top of any that it already has.
    #[must_use]
    fn options(self, options: CallOptions) -> Self {
        carry(self, |extensions| options.over(extensions.get()))
    }

    /// Makes the body anew for each attempt, so that an upload of any size can be retried.
    ///
    /// If the request has a body of its own, the first attempt sends that. If `factory` fails, the
    /// call stops, unless its error is a [`NotSent`](crate::NotSent). Such a request is never hedged.
    ///
    /// ```
    /// use reqwest_resilience::RequestBuilderExt;
    ///
    /// async fn back_up(client: &reqwest_middleware::ClientWithMiddleware) -> reqwest_middleware::Result<()> {
    ///     client
    ///         .put("https://storage.example.com/backup.tar")
    ///         .body_factory(|| async { Ok(reqwest::Body::from(tokio::fs::File::open("backup.tar").await?)) })
    ///         .send()
    ///         .await?;
    ///     Ok(())
    /// }
    /// ```
    #[must_use]
    fn body_factory<F, Fut, B>(self, factory: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<B, BoxError>> + Send + 'static,
        B: Into<Upload>,
    {
        carry(self, |_| BodyFactory::new(factory))
    }
}

impl RequestBuilderExt for RequestBuilder {}
