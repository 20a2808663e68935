//! object_store's S3 client over `reqwest-resilience`.
//!
//! ```no_run
//! # use recipes::s3::{client, settings};
//! # fn run() -> Result<(), reqwest_resilience::BoxError> {
//! let bucket = object_store::aws::AmazonS3Builder::from_env().with_bucket_name("reports");
//! let resilience = settings().build()?;
//! let http = reqwest_middleware::ClientBuilder::new(resilience.client_builder().build()?);
//! let store = client(http.with(resilience).build(), bucket)?;
//! # Ok(()) }
//! ```
//!
//! - Every attempt has the same signature, which S3 accepts for 15 minutes. So the deadline is 10
//!   minutes. Use a multipart upload for what takes longer.
//! - A conditional put whose reply was lost is resent, and can collide with itself. You then get a
//!   `Generic` error, "the write may have been applied". Read the object to find out.
//! - You lose two of object_store's retries, and get an error instead. It no longer resumes a broken
//!   body above 256 KiB, or retries a copy, a delete or a multipart completion whose 200 holds an error.

use std::time::Duration;

use http_body_util::BodyExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientOptions, RetryConfig};
use reqwest_middleware::{ClientWithMiddleware, Error};
use reqwest_resilience::{ClientService, History, Repeat, Resilience, ResilienceBuilder, Verdict};
use tower::ServiceExt;

/// Settings for a client that calls only S3: they allow a resend of any request.
pub fn settings() -> ResilienceBuilder {
    Resilience::builder()
        .repeat(Repeat::Always) // a delete and both ends of a multipart upload are POSTs
        .strict_rejections(true) // a write that got a 503 may have been applied
        .read_timeout(Duration::from_secs(30))
        .deadline(Duration::from_secs(10 * 60)) // S3 accepts a signature for 15 minutes
        .replay_limit(usize::MAX) // every payload is in memory already
        // S3 answers 409 if conditional puts overlap. Without a retry that is `AlreadyExists`.
        .classifier(|outcome| (outcome.status()? == 409).then_some(Verdict::Transient))
}

/// Sends through `http`, with object_store's retries off.
pub fn client(http: ClientWithMiddleware, s3: AmazonS3Builder) -> object_store::Result<AmazonS3> {
    s3.with_http_connector(Transport(ClientService::new(http)))
        .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
        .build()
}

#[derive(Clone, Debug)]
struct Transport(ClientService);

impl HttpConnector for Transport {
    /// Ignores the options for timeouts, proxies, certificates and `allow_http`.
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_write = !request.method().is_safe();
        let response = self.0.clone().oneshot(request).await.map_err(http_error)?;
        // A resent write can collide with its own first attempt. That must not look like a conflict.
        let is_conflict = is_write && matches!(response.status().as_u16(), 304 | 404 | 409 | 412);
        let history =
            response.extensions().get::<History>().filter(|history| history.attempts().len() > 1);
        if let Some(history) = history.filter(|history| is_conflict && history.may_have_acted()) {
            let text = format!("the write may have been applied: {history}");
            return Err(HttpError::new_boxed(HttpErrorKind::Unknown, text.into()));
        }
        Ok(response
            .map(|body| HttpResponseBody::new(body.map_err(|error| http_error(error.into())))))
    }
}

fn http_error(error: Error) -> HttpError {
    let kind = if error.is_timeout() { HttpErrorKind::Timeout } else { HttpErrorKind::Unknown };
    HttpError::new(kind, error)
}
