//! `fetch` and backon are not middlewares. Each is wrapped in one, so that every job can call it.

use std::error::Error as _;
use std::time::Duration;
use std::{io, iter};

use backon::{ExponentialBuilder, Retryable};
use fetch::custom::{CustomContext, CustomDeps, Isolation};
use fetch::pipeline::StandardRequestPipeline;
use fetch::tokio::TokioDeps;
use fetch::{HttpClient, HttpClientBuilder, HttpRequest};
use http::Extensions;
use layered::Execute;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientWithMiddleware, Error, Middleware, Next, Result};
use tick::{Clock, ClockControl};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::support::clients;

/// backon around plain reqwest.
pub(crate) struct Backon(pub(crate) ExponentialBuilder);

#[async_trait::async_trait]
impl Middleware for Backon {
    async fn handle(
        &self,
        request: Request,
        _: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let attempt = || {
            let (request, next) = (request.try_clone().unwrap(), next.clone());
            async { Ok(next.run(request, &mut Extensions::new()).await?.error_for_status()?) }
        };
        attempt.retry(self.0).when(is_transient).await
    }
}

/// backon knows nothing of HTTP, so this rule is ours.
fn is_transient(error: &Error) -> bool {
    match error.status() {
        Some(status) => matches!(status.as_u16(), 408 | 429 | 500..),
        None => error.is_connect() || error.is_timeout(),
    }
}

/// Changes to the standard pipeline of `fetch`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fetch {
    pub(crate) base_delay: Option<Duration>,
    pub(crate) retries_for: Option<Duration>,
}

impl Fetch {
    /// A client on the transport that `fetch` brings.
    pub(crate) fn on_sockets(
        self,
        on_attempt: impl Fn() + Clone + Send + Sync + 'static,
    ) -> ClientWithMiddleware {
        let builder = HttpClient::builder_tokio(TokioDeps::default());
        let builder = builder.standard_pipeline(move |pipeline, _| {
            let on_attempt = on_attempt.clone();
            pipeline.attempt_intercept(|layer| layer.on_input(move |_| on_attempt()))
        });
        self.finish(builder, None)
    }

    /// A client whose transport is `reqwest`, so that a server can answer it in the process.
    pub(crate) fn on_paused_time(self, reqwest: ClientWithMiddleware) -> ClientWithMiddleware {
        let (clock, ticker) = follow_paused_time();
        let TokioDeps { clock, global_pool } = TokioDeps::with_clock(&clock);
        let deps = CustomDeps { clock, global_pool, extras: () };
        let transport = move |context: CustomContext| {
            let reqwest = reqwest.clone();
            Execute::new(move |request| {
                let (reqwest, bodies) = (reqwest.clone(), context.body_builder.clone());
                async move {
                    let (head, body) = send(reqwest, request).await?.into_parts();
                    Ok(http::Response::from_parts(head, bodies.text(body)))
                }
            })
        };
        let builder =
            fetch::custom::create_builder("tokio", "reqwest", transport, Isolation::Shared, deps);
        self.finish(builder, Some(ticker))
    }

    fn finish(self, builder: HttpClientBuilder, ticker: Option<Ticker>) -> ClientWithMiddleware {
        let builder = builder.standard_pipeline(move |pipeline, _| self.apply(pipeline));
        let client = builder.insecure_allow_http().build();
        clients::bare().with(ThroughFetch { client, _ticker: ticker }).build()
    }

    fn apply(self, mut pipeline: StandardRequestPipeline) -> StandardRequestPipeline {
        if let Some(delay) = self.base_delay {
            pipeline = pipeline.retry(|retry| retry.base_delay(delay));
        }
        if let Some(time) = self.retries_for {
            // By default a call fails as soon as the circuit opens, and its waits have no cap.
            pipeline = pipeline
                .total_timeout(|total| total.timeout(time))
                .retry(|retry| retry.max_retry_attempts(100).handle_unavailable(true))
                .retry(|retry| retry.max_delay(Duration::from_secs(2)));
        }
        pipeline
    }
}

/// Dropping it stops the clock.
type Ticker = JoinSet<()>;

/// The clock of `fetch` reads the system's time. This one is its clock for tests, which a task moves
/// along with tokio's.
fn follow_paused_time() -> (Clock, Ticker) {
    const STEP: Duration = Duration::from_millis(1);
    let (control, mut ticker) = (ClockControl::new(), Ticker::new());
    let clock = control.to_clock();
    ticker.spawn(async move {
        loop {
            sleep(STEP).await;
            control.advance(STEP);
        }
    });
    (clock, ticker)
}

async fn send(
    reqwest: ClientWithMiddleware,
    request: HttpRequest,
) -> fetch::Result<http::Response<String>> {
    let (head, body) = request.into_parts();
    let request = reqwest.request(head.method, head.uri.to_string()).body(body.into_text().await?);
    let response = request.send().await.map_err(as_io_error)?;
    let mut reply = http::Response::new(String::new());
    (*reply.status_mut(), *reply.headers_mut()) = (response.status(), response.headers().clone());
    *reply.body_mut() = response.text().await.map_err(io::Error::other)?;
    Ok(reply)
}

/// `fetch` decides by an I/O error's kind whether to retry, so its own transport keeps the kind too.
fn as_io_error(error: Error) -> io::Error {
    let kind = iter::successors(error.source(), |&cause| cause.source())
        .find_map(|cause| cause.downcast_ref().map(io::Error::kind));
    io::Error::new(kind.unwrap_or(io::ErrorKind::Other), error)
}

/// Hands each call to `fetch`, and none to the reqwest client beneath.
struct ThroughFetch {
    client: HttpClient,
    _ticker: Option<Ticker>,
}

#[async_trait::async_trait]
impl Middleware for ThroughFetch {
    async fn handle(&self, request: Request, _: &mut Extensions, _: Next<'_>) -> Result<Response> {
        let mut call = self.client.request(request.method(), request.url().as_str());
        if let Some(body) = request.body() {
            call = call.text(String::from_utf8_lossy(body.as_bytes().unwrap()));
        }
        Ok(call.fetch_text().await.map_err(Error::middleware)?.into())
    }
}
