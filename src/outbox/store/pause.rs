//! Pausing deliveries. A pause is one row, however many messages it holds back.

use std::collections::BTreeSet;

use super::db::{Pool, Session, Statement};
use super::schema;
use crate::outbox::error::Error;
use crate::outbox::model::{Destination, Filter, MAX_LABEL, QUEUE_RULE, is_queue_name};

const PAUSE: &str = "
    INSERT INTO resilience_outbox_pauses (queue, lane, partition_name, paused_at)
    VALUES ($1, $2, $3, {now}) ON CONFLICT DO NOTHING
    RETURNING paused_at";

const RESUME: &str = "
    DELETE FROM resilience_outbox_pauses WHERE queue = $1 AND lane = $2 AND partition_name = $3
    RETURNING paused_at";

/// Returns `false` if this pause was already in force.
pub(crate) async fn add(pool: &dyn Pool, place: &Filter) -> Result<bool, Error> {
    write(pool, PAUSE, place).await
}

/// Returns `false` if there is no such pause.
pub(crate) async fn remove(pool: &dyn Pool, place: &Filter) -> Result<bool, Error> {
    write(pool, RESUME, place).await
}

async fn write(pool: &dyn Pool, sql: &'static str, place: &Filter) -> Result<bool, Error> {
    check(place)?;
    // An empty value stands for any.
    let queue = place.queue.as_deref().unwrap_or_default();
    let origin = place.stored_origin()?.unwrap_or_default();
    let partition = place.partition.as_deref().unwrap_or_default();
    let [origin, partition] = Destination::new(&origin, partition).args();

    let mut tx = pool.begin().await?;
    schema::check(&mut *tx).await?;
    let rows = tx.fetch(Statement::new(sql).bind(queue).bind(origin).bind(partition)).await?;
    tx.commit().await.map(|()| !rows.is_empty())
}

/// Pauses each destination in every queue. Returns those that were not paused before.
///
/// Every worker writes them in the same order, so that no two wait for each other.
pub(crate) async fn destinations(
    tx: &mut dyn Session,
    destinations: BTreeSet<&Destination>,
) -> Result<Vec<Destination>, Error> {
    let mut paused = Vec::new();
    // Only a damaged row has an empty origin or partition, and its pause would match all others.
    let is_whole = |destination: &&Destination| {
        !destination.origin.is_empty() && !destination.partition.is_empty()
    };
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
    Err(Error::config(reason))
}
