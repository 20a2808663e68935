//! Sending webhooks to URLs that customers supply, as [Standard Webhooks] specifies.
//!
//! A [webhook client](crate::ResilienceBuilder::webhook_client) signs each attempt with the
//! customer's [`Secret`]s, and its [`AddressGuard`] keeps it away from your internal network. Needs
//! the feature `webhooks`.
//!
//! For delivery through the outbox, mark each message with `Message::webhook`. Give these messages
//! a queue, and a worker with this client, of their own: `outbox.worker(client).queues(["hooks"])`.
//! `docs/webhooks.md` has the delivery rules.
//!
//! ```
//! use reqwest_resilience::webhooks::{Secret, SecretContext};
//! use reqwest_resilience::{BoxError, CallOptions, RequestBuilderExt, Resilience};
//!
//! async fn secrets(context: SecretContext) -> Result<Vec<Secret>, BoxError> {
//!     Ok(vec![std::env::var(format!("SECRET_{}", context.partition()))?.parse()?])
//! }
//!
//! async fn notify(url: &str) -> Result<(), BoxError> {
//!     let client = Resilience::builder().webhook_client(secrets)?.build()?;
//!     let request = client.post(url).body(r#"{"type":"invoice.paid"}"#);
//!     request.options(CallOptions::new().partition("ACME")).send().await?;
//!     Ok(())
//! }
//! ```
//!
//! [Standard Webhooks]: https://www.standardwebhooks.com

mod client;
mod enforce;
mod guard;
mod keep_alive;
mod secret;
mod sign;

pub use client::WebhookClientBuilder;
pub use guard::AddressGuard;
pub use secret::{Secret, SecretContext};
pub(crate) use sign::{NoSecret, prepare};
