//! Read-only queries about messages.

use std::time::Duration;

use reqwest::Request;

use crate::outbox::error::Error;
use crate::outbox::handle::Outbox;
use crate::outbox::model::filter::Filter;
use crate::outbox::model::record::{MessageId, Record};
use crate::outbox::model::request::{Damaged, StoredRequest};
use crate::outbox::model::status::{Counts, Status};
use crate::outbox::store::db::{Row, Statement};
use crate::report::require;

const MAX_PAGE: u32 = 1000;

/// The `WHERE` clause lets PostgreSQL count from the status index.
const COUNT: &str = "
    SELECT status, count(*) AS count FROM resilience_outbox
    WHERE status IN ('new', 'processing', 'success', 'retry', 'failed') GROUP BY status";

const OLDEST: &str = "
    SELECT {now} - min(not_before) AS age FROM resilience_outbox
    WHERE status IN ('new', 'retry') AND not_before <= {now}";

#[cfg(feature = "metrics")]
const BACKLOG: &str = "
    SELECT count(*) AS count, {now} - min(CASE WHEN not_before <= {now} THEN not_before END) AS age
    FROM resilience_outbox WHERE status IN ('new', 'retry') AND {queue} = $1";

const GET: &str = "SELECT {columns} FROM {messages} WHERE id = $1";

const LIST: &str = "
    SELECT {columns} FROM {messages} WHERE id > $1 AND {conditions} ORDER BY id LIMIT $2";

const COUNT_MATCHES: &str = "SELECT count(*) AS count FROM {messages} WHERE {conditions}";

/// The table as the first release left it, with the columns that it lacks.
const NOT_EXTENDED: &str = "(
    SELECT *, CAST(NULL AS TEXT) AS queue, CAST(NULL AS BIGINT) AS expires_at,
        CAST(NULL AS TEXT) AS try_log
    FROM resilience_outbox) AS messages";

/// # Looking into the outbox
impl Outbox {
    /// Counts the messages of each status. Its cost grows with the table.
    pub async fn counts(&self) -> Result<Counts, Error> {
        let mut counts = Counts::default();
        for row in self.read(Statement::new(COUNT)).await? {
            counts.set(row.get("status")?, row.get("count")?);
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
        let get = Statement::new(GET).with("columns", Record::COLUMNS);
        Ok(Record::read_all(&self.read(get.bind(id)).await?)?.pop())
    }

    /// The request of a message, with its idempotency key: to see what failed, or to correct it and
    /// enqueue it anew. A corrected request needs a new key.
    pub async fn request(&self, id: MessageId) -> Result<Option<Request>, Error> {
        let get = Statement::new(GET).with("columns", StoredRequest::COLUMNS);
        let rows = self.read(get.bind(id)).await?;
        let request = rows.first().map(StoredRequest::restore).transpose();
        request.map_err(|Damaged(column)| Error::damaged(column))
    }

    /// Counts the messages that `filter` chooses. Its cost grows with the table.
    pub async fn count(&self, filter: &Filter) -> Result<u64, Error> {
        let rows = self.read(filter.apply(Statement::new(COUNT_MATCHES))?).await?;
        rows.first().map_or(Ok(0), |row| row.get("count"))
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
        let list = Statement::new(LIST).with("columns", Record::COLUMNS);
        let list = filter.apply(list.bind(after.map_or(0, i64::from)).bind(limit))?;
        Record::read_all(&self.read(list).await?)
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

    /// The number of waiting messages in `queue`, and the age of the oldest.
    #[cfg(feature = "metrics")]
    pub(in crate::outbox) async fn backlog(&self, queue: &str) -> Result<(u64, Duration), Error> {
        let select = Statement::new(BACKLOG).bind(queue);
        let row = super::db::one_row(&mut &*self.pools.reader, select).await?;
        Ok((row.get("count")?, row.optional("age")?.unwrap_or_default()))
    }

    /// Runs a query, in which `{messages}` is the table of messages.
    pub(super) async fn read(&self, statement: Statement) -> Result<Vec<Row>, Error> {
        let messages = if self.identity.is_some() { "resilience_outbox" } else { NOT_EXTENDED };
        self.pools.reader.run(statement.with("messages", messages)).await
    }
}
