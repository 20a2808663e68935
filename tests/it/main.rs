//! The crate's behaviour, as a user sees it. Each folder tests the folder of that name in `src/`.

mod auth;
mod balance;
mod breaker;
mod call;
mod client;
mod config;
mod inputs;
mod limit;
mod nginx;
mod retry;
mod scope;
#[expect(unreachable_pub, reason = "nothing in a test binary is reachable")]
mod support;
mod telemetry;
mod testing;
mod transfer;
mod transport;
#[cfg(feature = "webhooks")]
mod webhooks;
