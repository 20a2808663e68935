//! `retry`, `requeue`, `settle` and `purge`: count, confirm, and then change.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use indicatif::ProgressBar;
use serde_json::json;

use super::args::ChangeOptions;
use super::output::Output;
use super::{DatabaseUrl, Result};
use crate::outbox::store::change::{Change, Ids};
use crate::outbox::{Filter, MessageId, Outbox, Settlement};

const NEEDS_FLAG: &str = "check that first, and then add `--even-if-acted`";

/// With `spares_doubt`, messages that the API may have acted on are left out.
pub(super) async fn run(
    database: &DatabaseUrl,
    change: Change,
    ChangeOptions { ids, yes, dry_run, conditions }: ChangeOptions,
    spares_doubt: bool,
    out: Output,
) -> Result<ExitCode> {
    let outbox = database.read().await?;
    let chosen = conditions.filter();
    let ids = BTreeSet::from_iter(ids);
    change.check(&chosen)?;
    let filter = if spares_doubt { chosen.clone().may_have_acted(false) } else { chosen.clone() };
    for &id in &ids {
        check_named(&outbox, change, id, [&chosen, &filter]).await?;
    }
    let mut ranges = Vec::from_iter(ids.iter().copied().map(only));
    let mut count = ids.len() as u64;
    let mut spared = 0;
    if ids.is_empty() {
        // Messages that come later have not been counted, so they are not changed.
        let last;
        (count, last) = outbox.preview(change, &filter, 1..=i64::MAX).await?;
        ranges.push(1..=last);
        if spares_doubt {
            spared = outbox.preview(change, &chosen.may_have_acted(true), 1..=i64::MAX).await?.0;
        }
    }
    if spared > 0 {
        eprintln!("Leaving out {} that the API may have acted on; {NEEDS_FLAG}.", messages(spared));
    }

    let ((verb, past), mut changed) = (words(change), 0);
    if !dry_run && count > 0 {
        if !yes && ids.len() != 1 {
            confirm(&format!("This will {verb} {}.", messages(count)))?;
        }
        let outbox = database.write().await?;
        let bar = ProgressBar::new(count);
        for range in ranges {
            let done = outbox.change_within(change, &filter, range, |batch| bar.inc(batch)).await;
            changed += done.map_err(|error| {
                format!("{error}; {} had been changed", messages(bar.position()))
            })?;
        }
        bar.finish_and_clear();
    }
    let value =
        json!({ "matched": count, "changed": changed, "left_out": spared, "dry_run": dry_run });
    out.print(value, || match dry_run {
        true => format!("This would {verb} {}.", messages(count)),
        false => format!("{past} {}.", messages(changed)),
    })
}

fn only(id: MessageId) -> Ids {
    id.into()..=id.into()
}

/// A message that was named is never left out in silence.
async fn check_named(
    outbox: &Outbox,
    change: Change,
    id: MessageId,
    [chosen, allowed]: [&Filter; 2],
) -> Result<()> {
    let matches = async |filter| outbox.preview(change, filter, only(id)).await.map(|it| it.0 > 0);
    if matches(allowed).await? {
        return Ok(());
    }
    let record = outbox.get(id).await?.ok_or(format!("there is no message {id}"))?;
    Err(if matches(chosen).await? {
        format!("the API may have acted on message {id}; {NEEDS_FLAG}").into()
    } else if outbox.preview(change, &Filter::new(), only(id)).await?.0 > 0 {
        format!("message {id} does not match the filter").into()
    } else {
        change.refusal(&record).into()
    })
}

fn confirm(plan: &str) -> Result<()> {
    if !io::stdin().is_terminal() {
        return Err(format!("{plan} Add `--yes` to go ahead. Nothing was changed.").into());
    }
    eprint!("{plan} Go ahead? [y/N] ");
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err("not confirmed, so nothing was changed".into()),
    }
}

fn words(change: Change) -> (&'static str, &'static str) {
    match change {
        Change::Retry => ("retry", "Rescheduled"),
        Change::Requeue => ("requeue", "Requeued"),
        Change::Settle(Settlement::Delivered) => {
            ("confirm the delivery of", "Confirmed the delivery of")
        }
        Change::Settle(Settlement::Abandoned) => ("abandon", "Abandoned"),
        Change::Purge | Change::Retention => ("delete", "Deleted"),
    }
}

pub(super) fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}
