//! Request bodies that the user creates again for each attempt.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use reqwest::{Body, Request};

use crate::report::BoxError;
use crate::util::hook::{self, Hook};

/// What a [body factory](crate::RequestBuilderExt::body_factory) makes.
///
/// It comes from a `reqwest::Body`, or from a `reqwest::Request`, of which only the body and the
/// `Content-*` headers are used. A multipart form needs a `Request`, since each form has a new
/// boundary:
///
/// ```
/// use reqwest::multipart::Form;
/// use reqwest_resilience::RequestBuilderExt;
///
/// fn upload(client: &reqwest_middleware::ClientWithMiddleware) -> reqwest_middleware::RequestBuilder {
///     let (url, builder) = ("https://api.example.com/videos/7", client.clone());
///     client.put(url).body_factory(move || {
///         let request = builder.put(url);
///         async { Ok(request.multipart(Form::new().file("video", "talk.mp4").await?).build()?) }
///     })
/// }
/// ```
pub struct Upload {
    body: Body,
    headers: Option<HeaderMap>,
}

impl Upload {
    pub(crate) fn put_in(self, request: &mut Request) {
        *request.body_mut() = Some(self.body);
        if let Some(headers) = self.headers {
            request.headers_mut().remove(CONTENT_LENGTH);
            let of_body = headers.iter().filter(|(name, _)| name.as_str().starts_with("content-"));
            for (name, value) in of_body {
                request.headers_mut().insert(name, value.clone());
            }
        }
    }
}

impl From<Body> for Upload {
    fn from(body: Body) -> Self {
        Self { body, headers: None }
    }
}

impl From<Request> for Upload {
    fn from(mut request: Request) -> Self {
        let headers = Some(std::mem::take(request.headers_mut()));
        Self { body: request.body_mut().take().unwrap_or_default(), headers }
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").finish_non_exhaustive()
    }
}

type Make = dyn Fn() -> BoxFuture<'static, Result<Upload, BoxError>> + Send + Sync;

/// A body factory, as stored in a request's extensions.
#[derive(Clone, Debug)]
pub(crate) struct BodyFactory(Hook<Make>);

impl BodyFactory {
    pub(crate) fn new<F, Fut, B>(factory: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<B, BoxError>> + Send + 'static,
        B: Into<Upload>,
    {
        Self(Hook(Arc::new(move || {
            let making = factory();
            Box::pin(async move { making.await.map(Into::into) })
        })))
    }

    pub(crate) async fn make(&self) -> Result<Upload, BoxError> {
        hook::run(&*self.0.0).await
    }
}
