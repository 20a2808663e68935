//! The command line. The doc comments here are its help.

use std::time::{Duration, SystemTime};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand};
use reqwest_resilience::outbox::{Failure, Filter, MessageId, Status};

const EXIT_CODES: &str = "\
Exit codes:
  0  Done
  1  The command failed, or was not confirmed
  2  The arguments could not be parsed
  3  `status --max-age` found a message that has waited longer";

/// Inspects and repairs an outbox of reqwest-resilience. It is safe to use while workers run, and
/// works through PgBouncer. It never creates a database, and only `migrate` changes the schema.
#[derive(Parser)]
#[command(name = "resilience-outbox", version, after_help = EXIT_CODES)]
pub(crate) struct Arguments {
    /// The database, as `sqlite://outbox.db` or `postgres://user@host/database`
    #[arg(long, global = true, env = "OUTBOX_URL", hide_env_values = true)]
    pub(crate) url: Option<String>,
    /// Print JSON instead of tables
    #[arg(long, global = true)]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show each queue's backlog and failures, the destinations that rest after failures, and the
    /// pauses
    Status(StatusOptions),
    /// List messages, oldest first
    List(ListOptions),
    /// Show one message, with every try
    Show(ShowOptions),
    /// Make waiting messages due now and probe their destinations; delays, pauses and order still
    /// hold
    Retry(ChangeOptions),
    /// Send failed messages again, with a new count of tries and the same idempotency key
    Requeue {
        /// Include the messages that the API may have acted on. It may then act twice
        #[arg(long)]
        even_if_acted: bool,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Close failed messages, or cancel waiting ones, without sending them
    #[command(group = ArgGroup::new("settlement").args(["delivered", "abandoned"]).required(true))]
    Settle {
        /// Record them as delivered, because the API has them
        #[arg(long)]
        delivered: bool,
        /// Record them as abandoned. They can never be requeued
        #[arg(long)]
        abandoned: bool,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Delete delivered and failed messages. An ordered one that has failed must be settled first
    Purge(ChangeOptions),
    /// Stop all workers from sending the messages that match every given option, until `resume`
    Pause(PlaceOptions),
    /// End the pause that was made with the same options
    Resume(PlaceOptions),
    /// Migrate the tables to this release's format; stop the workers of the earlier format first
    Migrate,
}

#[derive(Args)]
pub(crate) struct StatusOptions {
    /// Exit with code 3 if a waiting message is older than this, such as `15m`
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) max_age: Option<Duration>,
    #[command(flatten)]
    pub(crate) conditions: Conditions,
}

#[derive(Args)]
pub(crate) struct ListOptions {
    /// The most messages to list, up to 1000
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub(crate) limit: u32,
    /// Start after this id, for the next page
    #[arg(long, value_name = "ID")]
    pub(crate) after: Option<MessageId>,
    #[command(flatten)]
    pub(crate) conditions: Conditions,
}

#[derive(Args)]
pub(crate) struct ShowOptions {
    /// The message's id
    pub(crate) id: MessageId,
    /// Also show the request's query, headers and body, which may hold secrets
    #[arg(long)]
    pub(crate) request: bool,
}

#[derive(Args)]
pub(crate) struct ChangeOptions {
    /// Only these messages. With no id and no filter, the command applies to all that it can change
    #[arg(value_name = "ID")]
    pub(crate) ids: Vec<MessageId>,
    /// Do not ask for confirmation. Without a terminal this is required, unless you name exactly
    /// one id
    #[arg(long, short)]
    pub(crate) yes: bool,
    /// Count the messages, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    #[command(flatten)]
    pub(crate) conditions: Conditions,
}

#[derive(Args)]
#[command(next_help_heading = "Filter (a message must match all)")]
pub(crate) struct PlaceOptions {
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
#[command(next_help_heading = "Filter (a message must match all)")]
pub(crate) struct Conditions {
    #[command(flatten)]
    place: PlaceOptions,
    /// Enqueued with this service label; the name of an API in the settings does not count
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// About this entity
    #[arg(long, value_name = "ID")]
    entity: Option<String>,
    /// With this status
    #[arg(long, value_parser = one_of(Status::ALL, Status::as_str))]
    status: Option<Status>,
    /// Failed for this reason
    #[arg(long, value_parser = one_of(Failure::ALL, Failure::as_str))]
    failure: Option<Failure>,
    /// Enqueued at this time in UTC or later: `2030-01-31`, `2030-01-31T14:00:00Z`, or `2h` for two
    /// hours ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Enqueued before this time, written as for `--since`
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Neither tried nor changed for at least this long, such as `15m`, `7d` or `6months`
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
}

// Folding over an `Option` adds its condition only if the option was given.
impl PlaceOptions {
    pub(crate) fn filter(self) -> Filter {
        let filter = self.queue.into_iter().fold(Filter::new(), Filter::queue);
        let filter = self.origin.into_iter().fold(filter, Filter::origin);
        self.partition.into_iter().fold(filter, Filter::partition)
    }
}

impl Conditions {
    pub(crate) fn filter(self) -> Filter {
        let filter = self.service.into_iter().fold(self.place.filter(), Filter::service);
        let filter = self.entity.into_iter().fold(filter, Filter::entity);
        let filter = self.status.into_iter().fold(filter, Filter::status);
        let filter = self.failure.into_iter().fold(filter, Filter::failure);
        let filter = self.since.into_iter().fold(filter, Filter::enqueued_after);
        let filter = self.until.into_iter().fold(filter, Filter::enqueued_before);
        self.older_than.into_iter().fold(filter, Filter::unchanged_for)
    }
}

fn one_of<T: Copy + Send + Sync>(
    values: &'static [T],
    name_of: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find = move |name: String| values.iter().copied().find(|&value| name_of(value) == name);
    PossibleValuesParser::new(values.iter().copied().map(name_of))
        .try_map(move |name| find(name).ok_or("unknown name"))
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    // If `6M` meant months, a purge that took it for minutes would delete far too much.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("`M` could be minutes or months; write `min` or `months`");
    }
    // `humantime` panics if the parts add up to exactly 2^64 seconds. These bounds rule that out.
    let digits = |number: &str| number.bytes().filter(u8::is_ascii_digit).count();
    let mut numbers = text.split(|c: char| c.is_alphabetic() || c == '.');
    let is_small = text.len() <= 100 && numbers.all(|number| digits(number) <= 10);
    let parsed = is_small.then(|| humantime::parse_duration(&text.to_lowercase()).ok());
    parsed.flatten().ok_or("give a duration with a unit, such as `15m`, `2h` or `7d`")
}

fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let ago = || SystemTime::now().checked_sub(parse_duration(text).ok()?);
    let at = |text: &str| humantime::parse_rfc3339_weak(text).ok();
    at(text).or_else(|| at(&format!("{text}T00:00:00"))).or_else(ago).ok_or(
        "give a time in UTC, as `2030-01-31` or `2030-01-31T14:00:00Z`, or a time ago, as `2h`",
    )
}
