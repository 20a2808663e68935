//! One [reqwest] middleware that makes calls to a flaky HTTP API safe.
//!
//! ```no_run
//! use reqwest_middleware::ClientBuilder;
//! use reqwest_resilience::Resilience;
//!
//! # async fn run() -> Result<(), reqwest_resilience::BoxError> {
//! let resilience = Resilience::default();
//! let http = resilience.client_builder().build()?;
//! let client = ClientBuilder::new(http).with(resilience).build();
//!
//! let orders = client.get("https://api.example.com/orders").send().await?.text().await?;
//! # Ok(())
//! # }
//! ```
//!
//! That client has a 3 s connect timeout, a 10 s read timeout and a 30 s deadline. It makes up to
//! three attempts after a 408, 429, 502, 503, 504 or a transport failure, and two after a 500. It
//! obeys `Retry-After`, stops retrying during an outage, and never sends a POST twice unless that
//! is safe. As in reqwest, any final status is `Ok`.
//!
//! # What most users need
//!
//! | Type | Use it to |
//! | --- | --- |
//! | [`Resilience`] | Add the middleware. [`ResilienceBuilder`] changes its defaults |
//! | [`CallOptions`] | Give one call an idempotency key or a timeout, or say that a POST only reads |
//! | [`Api`] | Give one API its own settings |
//! | [`Auth`] | Send a token, and refresh it |
//! | [`History`] | Learn what was tried, and whether the server may have acted |
//! | [`Download`] | Resume a file after a break |
//!
//! # The rest
//!
//! | Topic | Types |
//! | --- | --- |
//! | Retries | [`Repeat`], [`Backoff`], [`Verdict`], [`NotSent`], [`Hedge`] |
//! | Errors | [`ErrorKind`], [`HistoryHandle`], [`StopReason`] |
//! | Settings | [`Route`], [`Config`], [`Scope`] |
//! | Tokens | [`Token`], [`TokenRefresher`], [`RefreshTokenStorage`], [`RefreshError`] |
//! | Load | [`RetryBudget`], [`CircuitBreaker`], [`RateLimit`], [`Concurrency`], [`CostLimit`] |
//! | Failover | [`Api::endpoints`], [`Balance`] |
//! | Several calls as one | [`Operation`], [`ConflictRetry`] |
//! | SDKs that take a tower service | [`ClientService`] |
//!
//! # Words
//!
//! | Word | Meaning |
//! | --- | --- |
//! | Call | One `send()`, with all its retries |
//! | Attempt | One request of a call |
//! | Origin | A scheme, host and port, such as `https://api.example.com` |
//! | Partition | The calls that share one retry budget, circuit and set of limits: an API, an origin, or a [tenant](CallOptions::partition) |
//! | Replica | One process of your service |
//!
//! # Features
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `http2` | HTTP/2, with pings that find a dead connection, in [`Resilience::client_builder`] |
//! | `serde` | Reading and writing a [`Config`] as TOML, YAML, JSON or any other serde format |
//! | `server` | `ScopeLayer`, so that only the service next to a fault retries |
//! | `astral` | The same middleware for astral-reqwest-middleware, the fork that uv and pixi use |
//! | `metrics` | Counters and histograms through the `metrics` crate |
//! | `valkey` | `Valkey`, so that all replicas of a service share a quota or a token |
//! | `oauth2` | `OAuth2`, a refresher for client credentials and rotating refresh tokens |
//! | `checksum` | `Download::sha256` and `Download::sha512` |
//! | `sse` | `Events`, for server-sent events that go on after a break |
//! | `webhooks` | The module `webhooks`, for signed webhooks to URLs that customers supply |
//! | `testing` | The module `testing`, with a fake server for your own tests |
//! | `outbox-sqlite`, `outbox-postgres` | The module `outbox`, for requests that must not be lost |
//! | `cli` | The command `resilience-outbox`, to inspect and repair an outbox |
//!
//! The manual is in the crate's source, and `README.md` lists its pages.

#![cfg_attr(docsrs, feature(doc_cfg))]
// Many doc tests call the fake server, so `cargo test` runs them only with its feature.
#![cfg(any(not(doctest), feature = "testing"))]
// Some helpers of the lower modules serve only the outbox. A build with it finds real dead code.
#![cfg_attr(
    not(any(feature = "outbox-sqlite", feature = "outbox-postgres")),
    allow(dead_code, unused_imports)
)]

mod auth;
mod balance;
mod breaker;
mod budget;
mod call;
mod client;
mod config;
mod idempotency;
mod limit;
#[cfg(feature = "oauth2")]
mod oauth2;
#[cfg(any(feature = "outbox-sqlite", feature = "outbox-postgres"))]
pub mod outbox;
#[cfg(feature = "valkey")]
mod replicas;
mod report;
mod retry;
mod scope;
mod state;
mod target;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod transfer;
mod transport;
mod util;
#[cfg(feature = "webhooks")]
pub mod webhooks;

pub use auth::{
    Auth, RefreshContext, RefreshError, RefreshReason, RefreshTokenStorage, SignContext, Token,
    TokenRefresher,
};
pub use balance::Balance;
pub use breaker::{CircuitBreaker, CircuitChange};
pub use budget::RetryBudget;
#[cfg(feature = "astral")]
pub use client::astral;
pub use client::{
    ApiStatus, ClientService, EndpointStatus, RequestBuilderExt, Resilience, ResilienceBuilder,
};
pub use config::{Api, CallOptions, Config, Route};
pub use idempotency::Repeat;
pub use limit::{Concurrency, Cost, CostLimit, RateLimit};
#[cfg(feature = "oauth2")]
pub use oauth2::OAuth2;
#[cfg(feature = "valkey")]
pub use replicas::Valkey;
pub use report::{
    Attempt, BoxError, CallError, CircuitState, ConfigError, ErrorKind, FailedAttempt, History,
    HistoryHandle, NotSent, StopReason,
};
pub use retry::{Backoff, Hedge, Outcome, Verdict};
pub use scope::Scope;
#[cfg(feature = "server")]
pub use scope::{ScopeLayer, ScopeService};
pub use transfer::conflict::ConflictRetry;
pub use transfer::download::{Download, DownloadError, Progress};
#[cfg(feature = "sse")]
pub use transfer::events::{Event, Events, EventsError};
pub use transfer::operation::Operation;
pub use transport::Upload;

/// Runs the README's code as doc tests. `tests/manual.rs` does that for the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
