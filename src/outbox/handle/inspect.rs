//! The methods that only read.

use std::time::Duration;

use reqwest::Request;

use super::Outbox;
use crate::outbox::error::Error;
use crate::outbox::model::{Counts, Filter, MessageId, Overview, Record, Status};
use crate::outbox::store::{inspect, overview};
use crate::report::require;

const MAX_PAGE: u32 = 1000;

/// # Looking into the outbox
impl Outbox {
    /// Counts the messages of each status. Its cost grows with the table.
    pub async fn counts(&self) -> Result<Counts, Error> {
        inspect::counts(&*self.pools.reader).await
    }

    /// The age of the oldest message that is `new` or `retry`: the figure to alert on.
    ///
    /// A [delayed](crate::outbox::Message::delay) message counts only from the end of its delay.
    /// The cost grows with the number of waiting messages.
    pub async fn oldest_waiting(&self) -> Result<Option<Duration>, Error> {
        inspect::oldest_waiting(&*self.pools.reader).await
    }

    /// Shows what is stuck, and why: the size of each queue, the destinations that rest, and the
    /// pauses. It counts only the messages that `filter` chooses. Its cost grows with the table.
    pub async fn overview(&self, filter: &Filter) -> Result<Overview, Error> {
        overview::read(&*self.pools.reader, filter).await
    }

    /// Looks a message up. `None` if there never was one with this id, or it has been purged.
    pub async fn get(&self, id: MessageId) -> Result<Option<Record>, Error> {
        inspect::record(&*self.pools.reader, id).await
    }

    /// The request of a message, with its idempotency key: to see what failed, or to correct it and
    /// enqueue it anew. A corrected request needs a new key.
    pub async fn request(&self, id: MessageId) -> Result<Option<Request>, Error> {
        inspect::request(&*self.pools.reader, id).await
    }

    /// Counts the messages that `filter` chooses. Its cost grows with the table.
    pub async fn count(&self, filter: &Filter) -> Result<u64, Error> {
        inspect::count(&*self.pools.reader, filter).await
    }

    /// Lists up to `limit` (1 to 1,000) of the messages that `filter` chooses, oldest first. For
    /// the next page, pass the last id as `after`.
    ///
    /// ```
    /// use reqwest_resilience::outbox::{Error, Filter, Outbox, Status};
    ///
    /// async fn print_failures(outbox: &Outbox) -> Result<(), Error> {
    ///     let (filter, mut after) = (Filter::new().queue("hooks").status(Status::Failed), None);
    ///     loop {
    ///         let page = outbox.list(&filter, after, 100).await?;
    ///         let Some(last) = page.last() else { return Ok(()) };
    ///         after = Some(last.id());
    ///         page.iter().for_each(|record| println!("{record:?}"));
    ///     }
    /// }
    /// ```
    pub async fn list(
        &self,
        filter: &Filter,
        after: Option<MessageId>,
        limit: u32,
    ) -> Result<Vec<Record>, Error> {
        let in_range = (1..=MAX_PAGE).contains(&limit);
        require(in_range, "limit", limit, "must be from 1 to 1000").map_err(Error::config)?;
        inspect::list(&*self.pools.reader, filter, after, limit).await
    }

    /// Lists the messages with this status, as [`list`](Self::list) does.
    pub async fn by_status(
        &self,
        status: Status,
        after: Option<MessageId>,
        limit: u32,
    ) -> Result<Vec<Record>, Error> {
        self.list(&Filter::new().status(status), after, limit).await
    }

    /// Lists the messages of an entity, as [`list`](Self::list) does.
    pub async fn by_entity(
        &self,
        entity: &str,
        after: Option<MessageId>,
        limit: u32,
    ) -> Result<Vec<Record>, Error> {
        self.list(&Filter::new().entity(entity), after, limit).await
    }
}
