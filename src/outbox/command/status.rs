//! `status`: what is stuck, and why.

use std::process::ExitCode;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::Result;
use super::args::StatusOptions;
use super::output::{Output, age, cell, table, time};
use crate::outbox::store::overview::{MAX_LISTED, Overview, Paused, Resting, Tally};
use crate::outbox::store::schema::FORMAT;
use crate::outbox::{Outbox, Status};

const TOO_OLD: u8 = 3;

pub(super) async fn run(outbox: &Outbox, options: StatusOptions, out: Output) -> Result<ExitCode> {
    let overview = outbox.overview(&options.conditions.filter()).await?;
    let printed = out.print(to_json(&overview), || to_text(&overview));
    match Tallies(&overview.tallies).oldest().zip(options.max_age) {
        Some((oldest, most)) if oldest > most => {
            eprintln!("a message has waited {}, and `--max-age` is {}", age(oldest), age(most));
            Ok(ExitCode::from(TOO_OLD))
        }
        _ => printed,
    }
}

/// The tallies of one queue, or of all.
#[derive(Clone, Copy)]
struct Tallies<'a>(&'a [Tally]);

impl<'a> Tallies<'a> {
    fn by_queue(overview: &'a Overview) -> impl Iterator<Item = (&'a str, Self)> {
        overview.tallies.chunk_by(|a, b| a.queue == b.queue).map(|it| (&*it[0].queue, Self(it)))
    }

    fn waiting(self) -> impl Iterator<Item = &'a Tally> {
        self.0.iter().filter(|it| matches!(it.status, Status::New | Status::Retry))
    }

    fn backlog(self) -> u64 {
        self.waiting().map(|it| it.count).sum()
    }

    fn oldest(self) -> Option<Duration> {
        self.waiting().filter_map(|it| it.oldest).max()
    }

    fn count(self, status: Status) -> u64 {
        self.0.iter().filter(|it| it.status == status).map(|it| it.count).sum()
    }

    fn failed(self) -> impl Iterator<Item = &'a Tally> {
        self.0.iter().filter(|it| it.status == Status::Failed)
    }
}

fn named(name: &str) -> Option<&str> {
    Some(name).filter(|name| !name.is_empty())
}

fn last_result(resting: &Resting) -> Option<String> {
    resting.last_error.clone().or(resting.last_status.map(|status| status.as_str().into()))
}

fn to_json(overview: &Overview) -> Value {
    let queue = |(name, tallies): (&str, Tallies<'_>)| {
        let counts = Status::ALL.map(|status| (status.to_string(), tallies.count(status).into()));
        let failures = tallies.failed().map(|it| (cell(it.failure), it.count.into()));
        json!({
            "queue": name,
            "backlog": tallies.backlog(),
            "oldest_age_seconds": tallies.oldest().map(|age| age.as_secs_f64()),
            "counts": Map::from_iter(counts),
            "failures": Map::from_iter(failures),
            "blocking_an_order": tallies.failed().map(|it| it.ordered).sum::<u64>(),
        })
    };
    let resting = |it: &Resting| {
        json!({
            "origin": it.destination.origin(),
            "partition": named(&it.destination.partition),
            "waiting": it.waiting,
            "reason": it.health.rest.map(|rest| rest.reason.as_str()),
            "last_result": last_result(it),
            "since": it.health.streak.map(|streak| time(streak.since)),
            "next_probe_at": it.health.rest.map(|rest| time(rest.until)),
        })
    };
    let paused = |it: &Paused| {
        json!({
            "queue": named(&it.queue),
            "origin": named(&it.destination.origin()),
            "partition": named(&it.destination.partition),
            "waiting": it.waiting,
            "since": time(it.since),
        })
    };
    let all = Tallies(&overview.tallies);
    json!({
        "format": overview.format,
        "backlog": all.backlog(),
        "oldest_age_seconds": all.oldest().map(|age| age.as_secs_f64()),
        "queues": Vec::from_iter(Tallies::by_queue(overview).map(queue)),
        "resting": Vec::from_iter(overview.rests.iter().map(resting)),
        "paused": Vec::from_iter(overview.pauses.iter().map(paused)),
    })
}

fn to_text(overview: &Overview) -> String {
    let queues = Tallies::by_queue(overview).map(|(name, it)| {
        let counts =
            [Status::New, Status::Retry, Status::Processing, Status::Success, Status::Failed];
        let first = [name.into(), it.backlog().to_string(), cell(it.oldest().map(age))];
        first.into_iter().chain(counts.map(|status| it.count(status).to_string())).collect()
    });
    let failures = Tallies(&overview.tallies).failed().map(|it| {
        vec![it.queue.clone(), cell(it.failure), it.count.to_string(), it.ordered.to_string()]
    });
    let rests = overview.rests.iter().map(|it| {
        vec![
            it.destination.origin().into(),
            cell(named(&it.destination.partition)),
            it.waiting.to_string(),
            cell(it.health.rest.map(|rest| rest.reason.as_str())),
            cell(last_result(it)),
            cell(it.health.streak.map(|streak| time(streak.since))),
            cell(it.health.rest.map(|rest| time(rest.until))),
        ]
    });
    let pauses = overview.pauses.iter().map(|it| {
        let place = [&it.queue, &*it.destination.origin(), &it.destination.partition];
        let place = place.map(|name| named(name).unwrap_or("(any)").to_owned());
        place.into_iter().chain([it.waiting.to_string(), time(it.since)]).collect()
    });
    let sections: [(_, &[_], Vec<Vec<String>>); 4] = [
        (
            "Queues",
            &["QUEUE", "BACKLOG", "OLDEST", "NEW", "RETRY", "PROCESSING", "SUCCESS", "FAILED"],
            queues.collect(),
        ),
        ("Failed", &["QUEUE", "FAILURE", "MESSAGES", "BLOCKING AN ORDER"], failures.collect()),
        (
            "Resting",
            &["ORIGIN", "PARTITION", "WAITING", "REASON", "LAST RESULT", "SINCE", "NEXT PROBE"],
            rests.collect(),
        ),
        ("Paused", &["QUEUE", "ORIGIN", "PARTITION", "WAITING", "SINCE"], pauses.collect()),
    ];
    let mut parts = Vec::from_iter(overview.tallies.is_empty().then(|| "No messages.".to_owned()));
    for (title, header, rows) in sections.into_iter().filter(|it| !it.2.is_empty()) {
        let note = if rows.len() == MAX_LISTED as usize { " (the first 1,000)" } else { "" };
        parts.push(format!("{title}{note}\n{}", table(header, rows)));
    }
    if overview.format < FORMAT {
        parts.push(
            "The outbox has format 1. Named queues, expiry and pauses need `migrate`.".into(),
        );
    }
    parts.join("\n\n")
}
