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
//! Five words have a fixed meaning here:
//!
//! | Word | Meaning |
//! | --- | --- |
//! | Call | One `send()`, with all its retries |
//! | Attempt | One request of a call |
//! | Origin | A scheme, host and port, such as `https://api.example.com` |
//! | Partition | The calls that share one retry budget, circuit and set of limits. Each API or origin is one. [`CallOptions::partition`] makes one for each tenant, with a token of its own |
//! | Replica | One process of your service |
//!
//! # Where to look
//!
//! | To | See |
//! | --- | --- |
//! | Change the defaults | [`ResilienceBuilder`] |
//! | Give each API, or some of its paths, settings of their own | [`Api`], [`Route`] |
//! | Read settings from a file, and change them while running | [`Config`], [`Resilience::reload`] |
//! | Change them for one call, or for all inside a future | [`CallOptions`], [`Scope`] |
//! | Retry writes | [`ResilienceBuilder::idempotency_keys`], [`Repeat`] |
//! | Refresh tokens | [`Auth`], [`TokenRefresher`], [`RefreshTokenStorage`] |
//! | Give each tenant its own token and limits | [`CallOptions::partition`], [`Auth`] |
//! | Sign each attempt | [`ResilienceBuilder::signer`] |
//! | Say what an answer or an error of yours means | [`Verdict`], [`NotSent`], [`RefreshError`] |
//! | Learn what happened, and whether the server may have acted | [`History`], [`ErrorKind`] |
//! | Spare a struggling server, or keep to a quota | [`RetryBudget`], [`CircuitBreaker`], [`RateLimit`] |
//! | Limit the calls in flight, or what they cost | [`Concurrency`], [`CostLimit`] |
//! | Let urgent calls pass bulk work, and keep queues short | [`CallOptions::background`], [`ResilienceBuilder::max_queue_wait`] |
//! | Fail over between regions, or balance over them | [`Api::endpoints`], [`Balance`] |
//! | Share a quota or a token between replicas | [`RateLimit::shared`], the feature `valkey` |
//! | Cut the slow tail | [`Hedge`] |
//! | Upload or download something large | [`RequestBuilderExt::body_factory`], [`Download`] |
//! | Use an SDK that takes a tower service | [`ClientService`] |
//! | Get past a 409 or a 412 | [`ConflictRetry`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `http2` | HTTP/2, with pings that find a dead connection, in [`Resilience::client_builder`] |
//! | `serde` | Reading and writing a [`Config`] as TOML, YAML, JSON or any other serde format |
//! | `server` | `ScopeLayer`, so that only the service next to a fault retries |
//! | `metrics` | Counters and histograms through the `metrics` crate |
//! | `valkey` | `Valkey`, so that all replicas of a service share a quota or a token |
//! | `oauth2` | `OAuth2`, a refresher for client credentials and rotating refresh tokens |
//! | `webhooks` | The module `webhooks`, for signed webhooks to URLs that customers supply |
//! | `testing` | The module `testing`, with a fake server for your own tests |
//! | `outbox-sqlite`, `outbox-postgres` | The module `outbox`, for requests that must not be lost |
//! | `cli` | The command `resilience-outbox`, to inspect and repair an outbox |
//!
//! An item that needs a feature says so. The manual starts at `docs/README.md` in the crate's
//! source.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod auth;
mod balance;
mod breaker;
mod call;
mod client;
mod config;
mod limit;
#[cfg(any(feature = "outbox-sqlite", feature = "outbox-postgres"))]
pub mod outbox;
mod report;
mod retry;
mod scope;
#[cfg(test)]
mod simulation;
mod state;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod transfer;
mod transport;
mod util;
#[cfg(feature = "webhooks")]
pub mod webhooks;

#[cfg(feature = "oauth2")]
pub use auth::OAuth2;
pub use auth::{
    Auth, RefreshContext, RefreshError, RefreshReason, RefreshTokenStorage, SignContext, Token,
    TokenRefresher,
};
pub use balance::Balance;
pub use breaker::{CircuitBreaker, CircuitChange, CircuitState};
pub use client::{
    ApiStatus, ClientService, EndpointStatus, RequestBuilderExt, Resilience, ResilienceBuilder,
};
pub use config::{Api, CallOptions, Config, Route};
pub use limit::{Concurrency, Cost, CostLimit, RateLimit};
pub use report::{
    Attempt, BoxError, CallError, ConfigError, ErrorKind, History, HistoryHandle, NotSent,
    StopReason,
};
pub use retry::{Backoff, Hedge, Outcome, Repeat, RetryBudget, Verdict};
pub use scope::Scope;
#[cfg(feature = "server")]
pub use scope::{ScopeLayer, ScopeService};
#[cfg(feature = "valkey")]
pub use state::valkey::Valkey;
pub use transfer::conflict::ConflictRetry;
pub use transfer::download::{Download, DownloadError, Progress};
pub use transport::Upload;

/// Runs the code in the README and the manual as doc tests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident)*) => {$(
            #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
            mod $page {}
        )*};
    }

    #[doc = include_str!("../README.md")]
    mod readme {}
    pages!(client endpoints limits load migrating observability retries sdks timeouts tokens transfers);
    #[cfg(feature = "serde")]
    pages!(settings);
    #[cfg(feature = "valkey")]
    pages!(replicas);
    #[cfg(feature = "outbox-sqlite")]
    pages!(operating outbox);
    #[cfg(feature = "oauth2")]
    pages!(oauth2);
    #[cfg(feature = "testing")]
    pages!(testing);
    #[cfg(all(feature = "outbox-sqlite", feature = "webhooks"))]
    pages!(webhooks);
}
