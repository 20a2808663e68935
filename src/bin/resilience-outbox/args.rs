//! The command line. The doc comments here are its help.

use std::time::{Duration, SystemTime};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand};

use crate::outbox::{Failure, Filter, MessageId, Status};
use crate::util::time::parse_duration;

/// Inspects and repairs an outbox of reqwest-resilience.
#[derive(Parser)]
#[command(name = "resilience-outbox", version)]
pub(super) struct Arguments {
    /// The database, as `sqlite://outbox.db` or `postgres://user@host/database`
    #[arg(long, global = true, env = "OUTBOX_URL", hide_env_values = true)]
    pub(super) url: Option<String>,
    /// Print JSON, for a script
    #[arg(long, global = true)]
    pub(super) json: bool,
    #[command(subcommand)]
    pub(super) command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show each queue's backlog, and the destinations that rest or are paused
    Status(StatusOptions),
    /// List messages, oldest first
    List(ListOptions),
    /// Show one message, with every try
    Show(ShowOptions),
    /// Make waiting messages due now, and probe their destinations at once
    Retry(ChangeOptions),
    /// Send failed messages again
    Requeue {
        /// Include messages that the API may have acted on, which may then act twice
        #[arg(long)]
        even_if_acted: bool,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Close failed messages, or cancel waiting ones, without sending them
    #[command(group = ArgGroup::new("settlement").args(["delivered", "abandoned"]).required(true))]
    Settle {
        /// The API has them, so they count as delivered
        #[arg(long)]
        delivered: bool,
        /// They are no longer wanted
        #[arg(long)]
        abandoned: bool,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Delete finished messages
    Purge(ChangeOptions),
    /// Stop all workers from sending to a queue, an origin or a partition
    Pause(PlaceOptions),
    /// End the pause that was made with the same options
    Resume(PlaceOptions),
    /// Upgrade the database to format 2, which the first release cannot use
    Migrate {
        /// Only add the new tables and columns, so that the first release goes on working
        #[arg(long)]
        keep_format: bool,
    },
}

#[derive(Args)]
pub(super) struct StatusOptions {
    /// Exit with code 3 if a message has waited longer than this, such as `15m`
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) max_age: Option<Duration>,
    #[command(flatten)]
    pub(super) conditions: Conditions,
}

#[derive(Args)]
pub(super) struct ListOptions {
    /// The most messages to list, up to 1000
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub(super) limit: u32,
    /// Start after this id, for the next page
    #[arg(long, value_name = "ID")]
    pub(super) after: Option<MessageId>,
    #[command(flatten)]
    pub(super) conditions: Conditions,
}

#[derive(Args)]
pub(super) struct ShowOptions {
    /// The message's id
    pub(super) id: MessageId,
    /// Also show the request's query, headers and body, which may hold secrets
    #[arg(long)]
    pub(super) request: bool,
}

/// The messages to change, and how.
#[derive(Args)]
pub(super) struct ChangeOptions {
    /// Only these messages
    #[arg(value_name = "ID")]
    pub(super) ids: Vec<MessageId>,
    /// Do not ask for confirmation
    #[arg(long, short)]
    pub(super) yes: bool,
    /// Count the messages, and change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    #[command(flatten)]
    pub(super) conditions: Conditions,
}

#[derive(Args)]
#[command(next_help_heading = "Filter")]
pub(super) struct PlaceOptions {
    /// In this queue; messages that name none are in `default`
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// To this origin, such as `https://api.example.com`
    #[arg(long)]
    origin: Option<String>,
    /// With this partition
    #[arg(long, value_name = "NAME")]
    partition: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Filter")]
pub(super) struct Conditions {
    #[command(flatten)]
    place: PlaceOptions,
    /// Enqueued with this service label; the name of an API in the settings does not count
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// About this entity
    #[arg(long, value_name = "ID")]
    entity: Option<String>,
    /// With this status
    #[arg(long, value_parser = one_of(Status::ALL.map(Status::as_str), Status::from_name))]
    status: Option<Status>,
    /// Failed for this reason
    #[arg(long, value_parser = one_of(Failure::ALL.map(Failure::as_str), Failure::from_name))]
    failure: Option<Failure>,
    /// Enqueued at this time or later: `2030-01-31`, `2030-01-31T14:00:00Z`, or `2h` for two hours
    /// ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Enqueued before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Neither tried nor changed for at least this long, such as `7d`
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    older_than: Option<Duration>,
}

impl PlaceOptions {
    pub(super) fn filter(self) -> Filter {
        let filter = self.queue.into_iter().fold(Filter::new(), Filter::queue);
        let filter = self.origin.into_iter().fold(filter, Filter::origin);
        self.partition.into_iter().fold(filter, Filter::partition)
    }
}

impl Conditions {
    pub(super) fn filter(self) -> Filter {
        let filter = self.service.into_iter().fold(self.place.filter(), Filter::service);
        let filter = self.entity.into_iter().fold(filter, Filter::entity);
        let filter = self.status.into_iter().fold(filter, Filter::status);
        let filter = self.failure.into_iter().fold(filter, Filter::failure);
        let filter = self.since.into_iter().fold(filter, Filter::enqueued_after);
        let filter = self.until.into_iter().fold(filter, Filter::enqueued_before);
        self.older_than.into_iter().fold(filter, Filter::unchanged_for)
    }
}

fn one_of<T: Clone + Send + Sync + 'static, const N: usize>(
    names: [&'static str; N],
    from_name: fn(&str) -> Option<T>,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names).try_map(move |name| from_name(&name).ok_or("unknown name"))
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    // If `6M` meant months, a purge that took it for minutes would delete far too much.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("`M` could be minutes or months; write `min` or `months`");
    }
    parse_duration(text).ok_or("give a duration with a unit, such as `15m`, `2h` or `7d`")
}

fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let ago = || SystemTime::now().checked_sub(duration(text).ok()?);
    let at = |text: &str| humantime::parse_rfc3339_weak(text).ok();
    at(text).or_else(|| at(&format!("{text}T00:00:00"))).or_else(ago).ok_or(
        "give a time in UTC, as `2030-01-31` or `2030-01-31T14:00:00Z`, or a time ago, as `2h`",
    )
}
