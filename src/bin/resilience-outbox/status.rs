//! `status`: what is stuck, and why.

use std::process::ExitCode;
use std::time::Duration;

use reqwest_resilience::outbox::{Outbox, Overview, Pause, RestingDestination, Status, Tally};
use serde_json::{Map, Value, json};

use super::Result;
use super::args::StatusOptions;
use super::output::{Output, age, cell, table, time, try_result};

const TOO_OLD: u8 = 3;

pub(crate) async fn run(outbox: &Outbox, options: StatusOptions, out: Output) -> Result<ExitCode> {
    let overview = outbox.overview(&options.conditions.filter()).await?;
    let printed = out.print(to_json(&overview), || to_text(&overview));
    match Tallies(overview.tallies()).oldest().zip(options.max_age) {
        Some((oldest, limit)) if oldest > limit => {
            eprintln!("a message has waited {}, and `--max-age` is {}", age(oldest), age(limit));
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
        overview
            .tallies()
            .chunk_by(|a, b| a.queue() == b.queue())
            .map(|tallies| (tallies[0].queue(), Self(tallies)))
    }

    fn waiting(self) -> impl Iterator<Item = &'a Tally> {
        self.0.iter().filter(|tally| matches!(tally.status(), Status::New | Status::Retry))
    }

    fn backlog(self) -> u64 {
        self.waiting().map(Tally::count).sum()
    }

    fn oldest(self) -> Option<Duration> {
        self.waiting().filter_map(Tally::oldest).max()
    }

    fn count(self, status: Status) -> u64 {
        self.0.iter().filter(|tally| tally.status() == status).map(Tally::count).sum()
    }

    fn failed(self) -> impl Iterator<Item = &'a Tally> {
        self.0.iter().filter(|tally| tally.status() == Status::Failed)
    }
}

fn to_json(overview: &Overview) -> Value {
    let queue = |(name, tallies): (&str, Tallies<'_>)| {
        let counts =
            Status::ALL.iter().map(|&status| (status.to_string(), tallies.count(status).into()));
        let failures = tallies.failed().map(|tally| (cell(tally.failure()), tally.count().into()));
        json!({
            "queue": name,
            "backlog": tallies.backlog(),
            "oldest_age_seconds": tallies.oldest().map(|age| age.as_secs_f64()),
            "counts": Map::from_iter(counts),
            "failures": Map::from_iter(failures),
            "blocking_an_order": tallies.failed().map(Tally::ordered).sum::<u64>(),
        })
    };
    let resting = |destination: &RestingDestination| {
        json!({
            "origin": destination.origin(),
            "partition": destination.partition(),
            "waiting": destination.waiting(),
            "reason": destination.reason(),
            "last_result": try_result(destination.last_error(), destination.response_status()),
            "since": destination.since().map(time),
            "next_probe_at": time(destination.next_probe_at()),
        })
    };
    let paused = |pause: &Pause| {
        json!({
            "queue": pause.queue(),
            "origin": pause.origin(),
            "partition": pause.partition(),
            "waiting": pause.waiting(),
            "since": time(pause.since()),
        })
    };
    let all = Tallies(overview.tallies());
    json!({
        "format": Outbox::FORMAT,
        "backlog": all.backlog(),
        "oldest_age_seconds": all.oldest().map(|age| age.as_secs_f64()),
        "queues": Vec::from_iter(Tallies::by_queue(overview).map(queue)),
        "resting": Vec::from_iter(overview.resting().iter().map(resting)),
        "paused": Vec::from_iter(overview.pauses().iter().map(paused)),
    })
}

fn to_text(overview: &Overview) -> String {
    let queues = Tallies::by_queue(overview).map(|(name, tallies)| {
        [
            ("QUEUE", name.into()),
            ("BACKLOG", tallies.backlog().to_string()),
            ("OLDEST", cell(tallies.oldest().map(age))),
            ("NEW", tallies.count(Status::New).to_string()),
            ("RETRY", tallies.count(Status::Retry).to_string()),
            ("PROCESSING", tallies.count(Status::Processing).to_string()),
            ("SUCCESS", tallies.count(Status::Success).to_string()),
            ("FAILED", tallies.count(Status::Failed).to_string()),
        ]
    });
    let failures = Tallies(overview.tallies()).failed().map(|tally| {
        [
            ("QUEUE", tally.queue().into()),
            ("FAILURE", cell(tally.failure())),
            ("MESSAGES", tally.count().to_string()),
            ("BLOCKING AN ORDER", tally.ordered().to_string()),
        ]
    });
    let resting = overview.resting().iter().map(|resting| {
        [
            ("ORIGIN", resting.origin().into()),
            ("PARTITION", cell(resting.partition())),
            ("WAITING", resting.waiting().to_string()),
            ("REASON", resting.reason().into()),
            ("LAST RESULT", cell(try_result(resting.last_error(), resting.response_status()))),
            ("SINCE", cell(resting.since().map(time))),
            ("NEXT PROBE", time(resting.next_probe_at())),
        ]
    });
    let pauses = overview.pauses().iter().map(|pause| {
        [
            ("QUEUE", pause.queue().unwrap_or("(any)").into()),
            ("ORIGIN", pause.origin().unwrap_or("(any)").into()),
            ("PARTITION", pause.partition().unwrap_or("(any)").into()),
            ("WAITING", pause.waiting().to_string()),
            ("SINCE", time(pause.since())),
        ]
    });
    let sections = [
        section("Queues", queues.collect()).or(Some("No messages.".into())),
        section("Failed", failures.collect()),
        section("Resting", resting.collect()),
        section("Paused", pauses.collect()),
    ];
    Vec::from_iter(sections.into_iter().flatten()).join("\n\n")
}

fn section<const N: usize>(title: &str, rows: Vec<[(&'static str, String); N]>) -> Option<String> {
    let note = if rows.len() == Overview::MAX_LISTED { " (the first 1,000)" } else { "" };
    (!rows.is_empty()).then(|| format!("{title}{note}\n{}", table(rows)))
}
