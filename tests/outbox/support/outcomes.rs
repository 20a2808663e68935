//! What became of all the messages in an outbox.

use std::collections::BTreeSet;

use reqwest_resilience::outbox::{Outbox, Status};

use super::{Db, sql, until};

/// Waits until every message has succeeded or failed.
pub(crate) async fn drained(outbox: &Outbox) {
    let open = [Status::New, Status::Processing, Status::Retry];
    let is_drained = async || {
        outbox.counts().await.is_ok_and(|counts| open.iter().all(|open| counts.get(*open) == 0))
    };
    until("every message is finished", is_drained).await;
}

/// The paths of the messages that meet a condition in SQL.
pub(crate) async fn paths_where(db: &Db, condition: &str) -> BTreeSet<String> {
    let urls =
        sql::texts(db, &format!("SELECT url FROM resilience_outbox WHERE {condition}")).await;
    urls.iter().map(|url| reqwest::Url::parse(url).unwrap().path().to_owned()).collect()
}

#[track_caller]
pub(crate) fn assert_none<'a>(paths: impl IntoIterator<Item = &'a String>, what: &str) {
    let paths = Vec::from_iter(paths);
    assert!(paths.is_empty(), "{} {what}: {paths:?}", paths.len());
}
