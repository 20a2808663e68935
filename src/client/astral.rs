//! For projects on `astral-reqwest-middleware`, the fork of reqwest-middleware that uv and pixi use.
//!
//! With the feature `astral`, [`Resilience`] is a middleware of that fork too. Your project needs
//! no dependency on reqwest-middleware itself.
//!
//! ```
//! use astral_reqwest_middleware::ClientBuilder;
//! use reqwest_resilience::Resilience;
//!
//! let resilience = Resilience::default();
//! let http = resilience.client_builder().build()?;
//! let client = ClientBuilder::new(http).with(resilience).build();
//! # Ok::<(), reqwest::Error>(())
//! ```
//!
//! The fork's library is named `reqwest_middleware`, unless your `Cargo.toml` renames it as here.
//! So `cargo doc` without `--no-deps` warns of two libraries with one name.
//!
//! | What | On the fork |
//! | --- | --- |
//! | All settings, [`RequestBuilderExt`], [`Scope`](crate::Scope) and [`Operation`](crate::Operation) | Work in the same way |
//! | [`ErrorKind::of`](crate::ErrorKind::of) and [`History::of_error`](crate::History::of_error) | Take the fork's `Error` |
//! | The error of a later middleware | Keeps its type, so you can downcast it. A hook sees it inside reqwest-middleware's `Error` |
//! | [`Download`](crate::Download), `Events` and [`ConflictRetry`](crate::ConflictRetry) | Take a request from [`bridge`] |
//! | `Operation::poll` and `ConflictRetry::run` | Need a step with a general error, such as [`BoxError`](crate::BoxError) or anyhow's |
//! | [`ClientService`](crate::ClientService), the outbox and the fake server | Need a client of reqwest-middleware. It can share a clone of your `Resilience` |

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use astral_reqwest_middleware as fork;
use futures_util::TryFutureExt;
use futures_util::future::{self, BoxFuture};
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, Error, Middleware, Next, RequestBuilder};

use super::{RequestBuilderExt, Resilience};
use crate::call;
use crate::config::Checkpoint;
use crate::report::NotSent;
use crate::transport::{BuildsRequest, Downstream};

/// Turns a request of the fork into one that [`Download`](crate::Download), `Events` and
/// [`ConflictRetry`](crate::ConflictRetry) take.
///
/// The request keeps its extensions, and is still sent by its own client, through all the
/// middleware of that client. Nothing is sent through `http`. It is needed only because
/// reqwest-middleware makes no request without a reqwest client, and a new one is slow to build.
///
/// ```
/// use astral_reqwest_middleware::ClientWithMiddleware;
/// use reqwest_resilience::{BoxError, Download, astral};
///
/// async fn fetch(client: &ClientWithMiddleware, http: &reqwest::Client) -> Result<u64, BoxError> {
///     let request = astral::bridge(client.get("https://files.example.com/numpy.whl"), http)?;
///     Ok(Download::new(request).to_file("numpy.whl").await?)
/// }
/// ```
///
/// # Errors
///
/// If `request` cannot be built, as when its URL is not valid.
pub fn bridge(
    mut request: fork::RequestBuilder,
    http: &reqwest::Client,
) -> reqwest::Result<RequestBuilder> {
    let extensions = mem::take(request.extensions());
    let (client, request) = request.build_split();
    let client = ClientBuilder::new(http.clone()).with(Bridge(client)).build();
    let mut bridged = RequestBuilder::from_parts(client, request?);
    *bridged.extensions() = extensions;
    Ok(bridged)
}

/// Sends each request through a client of the fork, and not through the rest of its own stack.
struct Bridge(fork::ClientWithMiddleware);

impl Middleware for Bridge {
    fn handle<'this: 'call, 'extensions: 'call, 'next: 'call, 'call>(
        &'this self,
        request: Request,
        extensions: &'extensions mut Extensions,
        _: Next<'next>,
    ) -> BoxFuture<'call, Result<Response, Error>> {
        // The outbox's safety rests on a middleware that it adds last, and that would be skipped.
        if extensions.get::<Arc<dyn Checkpoint>>().is_some() {
            let refusal = NotSent::retry_after(Duration::from_secs(60))
                .because("an outbox cannot send through `astral::bridge`");
            return Box::pin(future::err(Error::middleware(refusal)));
        }
        Box::pin(self.0.execute_with_extensions(request, extensions).map_err(from_fork))
    }
}

/// The middleware for [`astral-reqwest-middleware`](self).
impl fork::Middleware for Resilience {
    fn handle<'this: 'call, 'extensions: 'call, 'next: 'call, 'call>(
        &'this self,
        request: Request,
        extensions: &'extensions mut Extensions,
        next: fork::Next<'next>,
    ) -> BoxFuture<'call, fork::Result<Response>> {
        Box::pin(call::run(&self.0, request, extensions, next).map_err(into_fork))
    }
}

impl Downstream for fork::Next<'_> {
    fn send<'a>(
        &'a self,
        request: Request,
        extensions: &'a mut Extensions,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        Box::pin(self.clone().run(request, extensions).map_err(from_fork))
    }
}

impl RequestBuilderExt for fork::RequestBuilder {}

impl BuildsRequest for fork::RequestBuilder {
    fn builder_extensions(&mut self) -> &mut Extensions {
        self.extensions()
    }

    fn map_request(self, change: impl FnOnce(Request) -> Request) -> reqwest::Result<Self> {
        let (client, request) = self.build_split();
        Ok(Self::from_parts(client, change(request?)))
    }
}

fn from_fork(error: fork::Error) -> Error {
    match error {
        fork::Error::Middleware(error) => Error::Middleware(error),
        fork::Error::Reqwest(error) => Error::Reqwest(error),
    }
}

fn into_fork(error: Error) -> fork::Error {
    match error {
        Error::Middleware(error) => fork::Error::Middleware(error),
        Error::Reqwest(error) => fork::Error::Reqwest(error),
    }
}
