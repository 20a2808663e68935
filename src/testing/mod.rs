//! Testing your own code, with its real retry rules and no real time. Needs the feature `testing`.
//!
//! A [`FakeServer`] takes the place of the network, so tokio's clock can be paused. It has the
//! faults that a mock server lacks, and it knows which writes it has applied.
//!
//! ```
//! use reqwest_resilience::Resilience;
//! use reqwest_resilience::testing::{Answer, FakeServer};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), reqwest_resilience::BoxError> {
//! let bank = FakeServer::script([Answer::lost(), Answer::status(201)]);
//! let client = bank.client(Resilience::builder().idempotency_keys(true).build()?);
//!
//! let response = client.post("https://bank.example.com/charges").body("999").send().await?;
//! assert_eq!(response.status(), 201);
//! assert_eq!(bank.received().len(), 2);
//! assert_eq!(bank.applied().len(), 1);
//! # Ok(())
//! # }
//! ```
//!
//! Waits have random jitter. [`Repeatable`] makes them the same in every run. Do not pause the clock
//! around a real socket or the outbox's database: it jumps ahead, and every timeout fires.
//!
//! To test a hook alone, make its argument with one of the constructors that this feature adds:
//!
//! | Hook | Constructor |
//! | --- | --- |
//! | A classifier, or `throttled_when` | [`Outcome::fake_response`](crate::Outcome::fake_response), [`Outcome::fake_error`](crate::Outcome::fake_error) |
//! | A token refresher | [`RefreshContext::fake`](crate::RefreshContext::fake) |
//! | A signer | [`SignContext::fake`](crate::SignContext::fake) |
//! | A breaker's `on_change` | [`CircuitChange::fake`](crate::CircuitChange::fake) |
//! | A download's `on_progress` | [`Progress::fake`](crate::Progress::fake) |
//! | A worker's `on_finish` | `outbox::Record::fake` |
//! | The lookup of webhook secrets | `webhooks::SecretContext::fake` |

mod answer;
mod received;
mod repeatable;
mod server;

pub use answer::Answer;
pub use received::Received;
pub use repeatable::Repeatable;
pub use server::FakeServer;
