//! The crate's behaviour, as a user sees it. Each file is one area.

mod adaptive_concurrency;
mod apis;
mod auto_traits;
mod bodies;
mod breaker;
mod budget;
mod built_requests;
mod caches;
mod client_builder;
mod compatibility;
mod concurrency;
mod conflicts;
mod connects;
mod cost;
mod download_cases;
mod downloads;
mod duplicates;
mod endpoint_credentials;
mod endpoint_writes;
mod endpoints;
mod errors;
mod fake_server;
#[cfg(feature = "serde")]
mod files;
mod hedging;
mod http2;
mod impatience;
mod limiter;
mod loosening;
#[cfg(feature = "metrics")]
mod metrics;
mod nginx;
#[cfg(feature = "oauth2")]
mod oauth2;
mod overload;
mod own_client;
mod priority;
mod quotas;
mod redirects;
mod rejections;
mod reloads;
mod reports;
mod retries;
mod rotation;
mod route_limits;
mod scopes;
mod secrets;
mod service;
mod settings;
mod sharing;
mod signer;
#[expect(unreachable_pub, reason = "nothing in a test binary is reachable")]
mod support;
#[cfg(feature = "server")]
mod tiers;
mod timeouts;
mod token_life;
mod tokens;
mod unsent;
mod uploads;
mod waits;
#[cfg(feature = "webhooks")]
mod webhook_guard;
#[cfg(feature = "webhooks")]
mod webhooks;
