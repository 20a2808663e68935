//! Requests that must not be lost: stored first, then delivered by workers.
//!
//! Retries in memory cover seconds. An [`Outbox`] covers an API that is down for an hour and a
//! process that restarts, and can say afterwards what became of each [`Message`]. It lives in
//! SQLite (feature `outbox-sqlite`) or, for workers on many machines, PostgreSQL
//! (`outbox-postgres`).
//!
//! A message is delivered again only when that is known to be safe: the API rejected it, it is
//! idempotent, or it has an idempotency key. Otherwise it fails as [`Failure::OutcomeUnknown`], for
//! a person to settle. `docs/outbox.md` has the rules and the stored format, and
//! `docs/operating.md` covers repairs and upgrades.
//!
//! ```
//! use reqwest_middleware::ClientWithMiddleware;
//! use reqwest_resilience::BoxError;
//! use reqwest_resilience::outbox::{Message, Outbox};
//!
//! async fn serve(client: ClientWithMiddleware) -> Result<(), BoxError> {
//!     let outbox = Outbox::connect("sqlite://outbox.db").await?;
//!
//!     let request = client.post("https://crm.example.com/leads").body("{}").build()?;
//!     outbox.enqueue(Message::new(request).entity("lead-123").keyed()).await?;
//!
//!     Ok(outbox.worker(client).run(tokio::signal::ctrl_c()).await?)
//! }
//! ```

mod error;
mod handle;
mod model;
mod store;
mod worker;

pub use error::{Error, ErrorKind};
pub use handle::{Outbox, OutboxBuilder, Repair, RepairPlan};
pub use model::{
    Counts, Enqueued, Failure, Filter, Message, MessageId, Overview, Pause, Record,
    RestingDestination, Settlement, Status, Tally, Try,
};
pub use store::db::Database;
pub use worker::{Sent, Worker};
