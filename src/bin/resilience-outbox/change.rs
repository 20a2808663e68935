//! `retry`, `requeue`, `settle` and `purge`: count, confirm, and then change.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use indicatif::ProgressBar;
use reqwest_resilience::outbox::Settlement::{Abandoned, Delivered};
use reqwest_resilience::outbox::{Filter, MessageId, Outbox, Repair, RepairPlan};
use serde_json::json;

use super::Result;
use super::args::ChangeOptions;
use super::output::{Output, count_of_messages};

const NEEDS_FLAG: &str = "check that first, and then add `--even-if-acted`";

/// The verb that the command uses for a repair, and its past tense.
fn verb_of(repair: Repair) -> (&'static str, &'static str) {
    match repair {
        Repair::RetryNow => ("retry", "Rescheduled"),
        Repair::Requeue | Repair::RequeueEvenIfActed => ("requeue", "Requeued"),
        Repair::Settle(Delivered) => ("confirm the delivery of", "Confirmed the delivery of"),
        Repair::Settle(Abandoned) => ("abandon", "Abandoned"),
        Repair::Purge => ("delete", "Deleted"),
        _ => ("change", "Changed"),
    }
}

pub(crate) async fn run(
    outbox: &Outbox,
    repair: Repair,
    ChangeOptions { ids, yes, dry_run, conditions }: ChangeOptions,
    out: Output,
) -> Result<ExitCode> {
    let (verb, past) = verb_of(repair);
    let (filter, ids) = (conditions.filter(), BTreeSet::from_iter(ids));
    let mut plans = Vec::new();
    for &id in &ids {
        plans.push(plan_named(outbox, repair, &filter, id).await?);
    }
    let mut left_out = 0;
    if ids.is_empty() {
        plans.push(outbox.plan(repair, &filter).await?);
        if repair == Repair::Requeue {
            left_out = outbox.plan(repair, &filter.may_have_acted(true)).await?.count();
        }
    }
    if left_out > 0 {
        let messages = count_of_messages(left_out);
        eprintln!("Leaving out {messages} that the API may have acted on; {NEEDS_FLAG}.");
    }

    let count = plans.iter().map(RepairPlan::count).sum();
    let mut changed = 0;
    if !dry_run && count > 0 {
        if !yes && ids.len() != 1 {
            confirm(&format!("This will {verb} {}.", count_of_messages(count)))?;
        }
        let bar = ProgressBar::new(count);
        for plan in plans {
            changed += plan.run(|batch| bar.inc(batch)).await.map_err(|error| {
                format!("{error}; {} had been changed", count_of_messages(bar.position()))
            })?;
        }
        bar.finish_and_clear();
    }
    let value =
        json!({ "matched": count, "changed": changed, "left_out": left_out, "dry_run": dry_run });
    out.print(value, || match dry_run {
        true => format!("This would {verb} {}.", count_of_messages(count)),
        false => format!("{past} {}.", count_of_messages(changed)),
    })
}

/// Plans the repair of a message that the operator has named. Leaving it out is an error.
async fn plan_named<'a>(
    outbox: &'a Outbox,
    repair: Repair,
    filter: &Filter,
    id: MessageId,
) -> Result<RepairPlan<'a>> {
    let plan = outbox.plan_one(repair, filter, id).await?;
    if plan.count() > 0 {
        return Ok(plan);
    }
    if repair == Repair::Requeue
        && outbox.plan_one(Repair::RequeueEvenIfActed, filter, id).await?.count() > 0
    {
        return Err(format!("the API may have acted on message {id}; {NEEDS_FLAG}").into());
    }
    Err(format!("message {id} does not match the filter").into())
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
