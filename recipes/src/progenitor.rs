//! A client that progenitor generates, over `reqwest-resilience`.
//!
//! ```no_run
//! # use recipes::progenitor::client;
//! # async fn run() -> Result<(), reqwest_resilience::BoxError> {
//! let resilience = reqwest_resilience::Resilience::default();
//! let http = reqwest_middleware::ClientBuilder::new(resilience.client_builder().build()?);
//! let shop = client(http.with(resilience).build(), "https://shop.example.com");
//! let order = shop.get_order("7").await?;
//! # Ok(()) }
//! ```
//!
//! A POST is resent after a lost reply only if it has an `Idempotency-Key`. Each call has its
//! operation id as its label in logs and metrics.
//!
//! A timeout or a local refusal is an `Error::CommunicationError`. `ErrorKind::of` and
//! `History::of_error` can read it. Do not retry by the error's `is_retryable`, since that is also
//! true for a write that the server may have applied.

use futures_util::stream;
use http_body_util::BodyExt;
use reqwest::{Body, Request, Response};
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{CallOptions, RequestBuilderExt as _};

progenitor::generate_api!(spec = "shop.yaml", inner_type = ClientWithMiddleware, hooks = Expected);

/// Sends through `http` to the API at `url`. The generated client's own 15 s timeout does not apply.
pub fn client(http: ClientWithMiddleware, url: &str) -> Client {
    Client::new_with_client(url, http.as_ref().clone(), http)
}

impl ClientHooks<ClientWithMiddleware> for Client {
    async fn exec(&self, mut request: Request, info: &OperationInfo) -> reqwest::Result<Response> {
        // The request is built again, so that it gets what the client's `with_init` adds.
        let mut call = self
            .inner()
            .request(request.method().clone(), request.url().clone())
            .headers(request.headers().clone())
            .options(CallOptions::new().operation(info.operation_id));
        if let Some(body) = request.body_mut().take() {
            call = call.body(body);
        }
        match call.send().await {
            Ok(response) => Ok(response),
            Err(reqwest_middleware::Error::Reqwest(error)) => Err(error),
            Err(other) => Err(into_reqwest_error(other).await),
        }
    }
}

/// `exec` can fail only with a `reqwest::Error`, which has no public constructor. A body that fails
/// gives one, with `source` inside it. `ErrorKind::of` finds our refusals there, but it takes
/// another middleware's error for a broken response.
async fn into_reqwest_error(source: reqwest_middleware::Error) -> reqwest::Error {
    let body = Body::wrap_stream(stream::iter([Err::<Vec<u8>, _>(source)]));
    body.collect().await.expect_err("the body's only item is an error")
}
