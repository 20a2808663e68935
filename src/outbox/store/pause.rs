//! Pausing deliveries. A pause is one row, however many messages it holds back.

use std::collections::BTreeSet;

use super::db::{Session, Statement};
use super::schema;
use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::handle::Outbox;
use crate::outbox::hints::Hint;
use crate::outbox::model::destination::{Destination, QUEUE_RULE, is_queue_name};
use crate::outbox::model::filter::Filter;
use crate::outbox::model::message::MAX_LABEL;

const PAUSE: &str = "
    INSERT INTO resilience_outbox_pauses (queue, lane, partition_name, paused_at)
    VALUES ($1, $2, $3, {now}) ON CONFLICT DO NOTHING
    RETURNING paused_at";

const RESUME: &str = "
    DELETE FROM resilience_outbox_pauses WHERE queue = $1 AND lane = $2 AND partition_name = $3
    RETURNING paused_at";

/// # Pausing
impl Outbox {
    /// Stops every worker from sending the messages of a queue, an origin or a partition, until
    /// [`resume`](Self::resume). Returns `false` if this pause was already in force.
    ///
    /// `place` must name at least one of the three, and nothing else. If it names several, a
    /// message must match them all. Enqueues go on, and so do deliveries that are already in
    /// flight.
    ///
    /// ```
    /// use reqwest_resilience::outbox::{Error, Filter, Outbox};
    ///
    /// async fn during(maintenance: impl Future, outbox: &Outbox) -> Result<bool, Error> {
    ///     let tenant = Filter::new().origin("https://crm.example.com").partition("acme");
    ///     outbox.pause(&tenant).await?;
    ///     maintenance.await;
    ///     outbox.resume(&tenant).await
    /// }
    /// ```
    pub async fn pause(&self, place: &Filter) -> Result<bool, Error> {
        self.write_pause(PAUSE, place, Some("a pause")).await
    }

    /// Ends the pause that was made with the same `place`. Returns `false` if there is none.
    pub async fn resume(&self, place: &Filter) -> Result<bool, Error> {
        let was_paused = self.write_pause(RESUME, place, None).await?;
        self.notify_workers([Hint::Poll]).await;
        Ok(was_paused)
    }

    async fn write_pause(
        &self,
        sql: &'static str,
        place: &Filter,
        feature: Option<&str>,
    ) -> Result<bool, Error> {
        check(place)?;
        // An empty value stands for any.
        let origin = place.stored_origin()?;
        let partition = place.partition.as_deref();
        let destination =
            Destination::new(&origin.unwrap_or_default(), partition.unwrap_or_default());
        let [origin, partition] = destination.args();
        let queue = place.queue.as_deref();
        let write =
            Statement::new(sql).bind(queue.unwrap_or_default()).bind(origin).bind(partition);

        let mut tx = self.pools.writer.begin().await?;
        schema::check_for(&mut *tx, feature).await?;
        let rows = tx.fetch(write).await?;
        tx.commit().await.map(|()| !rows.is_empty())
    }
}

/// Pauses each destination in every queue. Gives those that were not paused before.
///
/// Every worker writes them in the same order, so that no two wait for each other.
pub(super) async fn destinations(
    tx: &mut dyn Session,
    destinations: BTreeSet<&Destination>,
) -> Result<Vec<Destination>, Error> {
    let mut paused = Vec::new();
    // Only a damaged row has an empty value, and in a pause that would stand for any.
    let is_whole = |it: &&Destination| !it.origin.is_empty() && !it.partition.is_empty();
    for destination in destinations.into_iter().filter(is_whole) {
        let [origin, partition] = destination.args();
        let insert = Statement::new(PAUSE).bind("").bind(origin).bind(partition);
        if !tx.fetch(insert).await?.is_empty() {
            paused.push(destination.clone());
        }
    }
    Ok(paused)
}

fn check(place: &Filter) -> Result<(), Error> {
    let is_partition = |name: &str| (1..=MAX_LABEL).contains(&name.len()) && !name.contains('\0');
    let reason = if *place == Filter::new() || !place.names_only_a_place() {
        "a pause must name a queue, an origin or a partition, and nothing else".to_owned()
    } else if !place.queue.as_deref().is_none_or(is_queue_name) {
        format!("the name of a queue {QUEUE_RULE}")
    } else if !place.partition.as_deref().is_none_or(is_partition) {
        format!("the name of a partition must have 1 to {MAX_LABEL} bytes, and no NUL character")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Config, reason))
}
