//! Read-only queries about messages.

use std::time::Duration;

use reqwest::Request;

use crate::outbox::error::Error;
use crate::outbox::handle::Outbox;
use crate::outbox::model::record::{MessageId, Record};
use crate::outbox::model::request::{Damaged, StoredRequest};
use crate::outbox::model::status::{Counts, Status};
use crate::outbox::store::db::{Arg, Row, Statement};
use crate::report::require;

const MAX_PAGE: u32 = 1000;

/// The `WHERE` clause lets PostgreSQL count from the status index.
const COUNT: &str = "
    SELECT status, count(*) AS count FROM resilience_outbox
    WHERE status IN ('new', 'processing', 'success', 'retry', 'failed') GROUP BY status";

const OLDEST: &str = "
    SELECT {now} - min(not_before) AS age FROM resilience_outbox
    WHERE status IN ('new', 'retry') AND not_before <= {now}";

const GET: &str = "SELECT {columns} FROM resilience_outbox WHERE id = $1";

const PAGE: &str = "
    SELECT {columns} FROM resilience_outbox WHERE {by} = $1 AND id > $2 ORDER BY id LIMIT $3";

/// # Looking into the outbox
impl Outbox {
    /// Counts the messages of each status. Its cost grows with the table.
    pub async fn counts(&self) -> Result<Counts, Error> {
        let mut counts = Counts::default();
        for row in self.read(Statement::new(COUNT)).await? {
            counts.set(row.get("status")?, row.get::<i64>("count")?.unsigned_abs());
        }
        Ok(counts)
    }

    /// The age of the oldest message that is `new` or `retry`: the figure to alert on.
    ///
    /// A [delayed](crate::outbox::Message::delay) message counts only from the end of its delay.
    /// The cost grows with the number of waiting messages.
    pub async fn oldest_waiting(&self) -> Result<Option<Duration>, Error> {
        let rows = self.read(Statement::new(OLDEST)).await?;
        rows.first().map_or(Ok(None), |row| row.optional("age"))
    }

    /// Looks a message up. `None` if there never was one with this id, or it has been purged.
    pub async fn get(&self, id: MessageId) -> Result<Option<Record>, Error> {
        let get = Statement::new(GET).with("{columns}", Record::COLUMNS);
        Ok(Record::read_all(&self.read(get.bind(id)).await?)?.pop())
    }

    /// The request of a message, with its idempotency key: to see what failed, or to correct it and
    /// enqueue it anew. A corrected request needs a new key.
    pub async fn request(&self, id: MessageId) -> Result<Option<Request>, Error> {
        let get = Statement::new(GET).with("{columns}", StoredRequest::COLUMNS);
        let rows = self.read(get.bind(id)).await?;
        let request = rows.first().map(StoredRequest::restore).transpose();
        request.map_err(|Damaged(column)| Error::damaged(column))
    }

    /// Lists up to `limit` messages (1 to 1,000) with this status, oldest first. For the next page,
    /// pass the last id as `after`.
    ///
    /// ```
    /// use reqwest_resilience::outbox::{Error, Outbox, Status};
    ///
    /// async fn print_failures(outbox: &Outbox) -> Result<(), Error> {
    ///     let mut after = None;
    ///     loop {
    ///         let page = outbox.by_status(Status::Failed, after, 100).await?;
    ///         let Some(last) = page.last() else { return Ok(()) };
    ///         after = Some(last.id());
    ///         page.iter().for_each(|record| println!("{record:?}"));
    ///     }
    /// }
    /// ```
    pub async fn by_status(
        &self,
        status: Status,
        after: Option<MessageId>,
        limit: u32,
    ) -> Result<Vec<Record>, Error> {
        self.page("status", status.as_str().into(), after, limit).await
    }

    /// Lists the messages of an entity, in pages as [`by_status`](Self::by_status) does.
    pub async fn by_entity(
        &self,
        entity: &str,
        after: Option<MessageId>,
        limit: u32,
    ) -> Result<Vec<Record>, Error> {
        // No stored entity id contains a NUL, and PostgreSQL rejects one even in a query.
        let entity = Some(entity).filter(|entity| !entity.contains('\0'));
        self.page("entity", entity.into(), after, limit).await
    }

    async fn page(
        &self,
        column: &'static str,
        value: Arg,
        after: Option<MessageId>,
        limit: u32,
    ) -> Result<Vec<Record>, Error> {
        let in_range = (1..=MAX_PAGE).contains(&limit);
        require(in_range, "limit", limit, "must be from 1 to 1000").map_err(Error::config)?;
        let page = Statement::new(PAGE)
            .with("{columns}", Record::COLUMNS)
            .with("{by}", column)
            .bind(value)
            .bind(after.map_or(0, i64::from))
            .bind(limit);
        Record::read_all(&self.read(page).await?)
    }

    async fn read(&self, statement: Statement) -> Result<Vec<Row>, Error> {
        self.pools.reader.acquire().await?.fetch(statement).await
    }
}
