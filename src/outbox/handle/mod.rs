//! [`Outbox`], the handle that a program holds. Each file adds the methods for one job.

mod builder;
mod enqueue;
pub(crate) mod hints;
mod inspect;
mod repair;

use std::fmt;
use std::sync::Arc;

pub use self::builder::OutboxBuilder;
use self::hints::Hints;
pub use self::repair::{Repair, RepairPlan};
use super::store::db::Pools;
use super::store::schema::Identity;

/// A durable queue of HTTP requests. Clones are cheap and share their connections.
///
/// ```
/// use reqwest_resilience::outbox::{Message, Outbox, Status};
///
/// async fn save(request: reqwest::Request) -> Result<(), reqwest_resilience::outbox::Error> {
///     let outbox = Outbox::connect("sqlite://outbox.db").await?;
///     let id = outbox.enqueue(Message::new(request).entity("lead-123").keyed()).await?;
///     let waiting = outbox.counts().await?.get(Status::New);
///     println!("saved as {id}, one of {waiting}");
///     Ok(())
/// }
/// # #[cfg(feature = "outbox-sqlite")]
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let folder = tempfile::tempdir().unwrap();
/// # std::env::set_current_dir(&folder).unwrap();
/// # save(reqwest::Client::new().post("https://crm.example.com/leads").build().unwrap()).await.unwrap();
/// # });
/// ```
///
/// # Errors
///
/// Every method that uses the database fails with an [`Error`](super::Error) of one of these kinds:
///
/// | [`ErrorKind`](crate::outbox::ErrorKind) | When |
/// | --- | --- |
/// | `Config` | The URL, a filter or another argument cannot be used |
/// | `InvalidMessage` | An enqueue refuses a [`Message`](super::Message) |
/// | `DuplicateOfFailed` | An enqueue meets the dedupe key of a message that has failed |
/// | `Database` | The database fails, gives no answer in 30 s, or on SQLite stays locked for 5 s. A write may still have been applied |
/// | `NotFound`, `WrongStatus` | `requeue`, `settle` or `plan_one` is given a message that it does not apply to |
/// | `NewerFormat` | A newer release has migrated the database. An enqueue does not check this |
/// | `Damaged` | A stored value cannot be read |
#[derive(Clone)]
pub struct Outbox {
    pub(crate) pools: Pools,
    identity: Arc<Identity>,
    pub(crate) hints: Arc<Hints>,
    pub(crate) body_limit: usize,
    notify_in_transactions: bool,
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("body_limit", &self.body_limit).finish_non_exhaustive()
    }
}
