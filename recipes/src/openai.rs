//! async-openai, with its feature `middleware`, over `reqwest-resilience`.
//!
//! ```no_run
//! # use async_openai::config::{Config, OpenAIConfig};
//! # use recipes::openai::{client, settings};
//! # fn run() -> Result<(), reqwest_resilience::BoxError> {
//! let config = OpenAIConfig::new();
//! let resilience = settings(config.api_base()).build()?;
//! let http = reqwest_middleware::ClientBuilder::new(resilience.client_builder().build()?);
//! let openai = client(http.with(resilience).build(), config);
//! # Ok(()) }
//! ```
//!
//! Chat completions and embeddings are resent after a lost reply, and may be billed twice. Any other
//! POST, `/responses` included, is resent only after a 429 or a failed connect. A stream is retried
//! until its headers arrive, and a later break is an error in the stream.

use std::time::Duration;

use async_openai::middleware::HttpRequestFactory;
use async_openai::{Client, config::Config, error::OpenAIError};
use reqwest_middleware::{ClientWithMiddleware, Error};
use reqwest_resilience::{
    Api, Repeat, RequestBuilderExt, Resilience, ResilienceBuilder, Route, Verdict,
};

/// Settings for the API whose base URL is `url`.
pub fn settings(url: &str) -> ResilienceBuilder {
    // These POSTs are resent after any transient failure. Each attempt may be billed.
    let api = Api::new("openai", url)
        .route(Route::new("/chat/completions").read_only(true))
        .route(Route::new("/embeddings").read_only(true));
    Resilience::builder()
        .api(api)
        // Any other POST is resent only if the server surely did not act.
        .repeat(Repeat::IfRejected)
        .strict_rejections(true)
        // A model can be silent for minutes before it answers.
        .read_timeout(Duration::from_secs(10 * 60))
        .deadline(Duration::from_secs(15 * 60))
        // An account without credit also gets a 429, but waiting does not help it.
        .classifier_peek(1024)
        .classifier(|outcome| {
            let body = String::from_utf8_lossy(outcome.body());
            (outcome.status()? == 429 && body.contains("insufficient_quota"))
                .then_some(Verdict::Permanent)
        })
}

/// Sends through `http`. The service takes the place of the SDK's retry layer.
pub fn client<C: Config>(http: ClientWithMiddleware, config: C) -> Client<C> {
    Client::build(http.as_ref().clone(), config)
        .with_http_service(tower::service_fn(move |factory| send(http.clone(), factory)))
}

async fn send(
    http: ClientWithMiddleware,
    factory: HttpRequestFactory,
) -> Result<reqwest::Response, OpenAIError> {
    let mut first = factory.build().await?;
    let request = http.request(first.method().clone(), first.url().clone());
    let mut request = request.headers(first.headers().clone());
    if let Some(body) = first.body_mut().take() {
        // A multipart form is a stream, so the SDK builds it again for each retry.
        if body.as_bytes().is_none() {
            request = request.body_factory(move || {
                let factory = factory.clone();
                async move { Ok(factory.build().await?) }
            });
        }
        request = request.body(body);
    }
    request.send().await.map_err(|error| match error {
        Error::Reqwest(error) => OpenAIError::Reqwest(error),
        Error::Middleware(_) => OpenAIError::Boxed(error.into()),
    })
}
