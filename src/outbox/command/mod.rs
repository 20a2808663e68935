//! The command `resilience-outbox`. This module is public only for its binary, and is no API.

mod args;
mod change;
mod messages;
mod output;
mod status;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use serde_json::json;

use self::args::{Arguments, Command, PlaceOptions};
use self::output::{Output, printable};
use super::store::change::Change;
use super::store::db::Access;
use super::store::schema;
use super::{Outbox, Settlement, Status};
use crate::BoxError;

type Result<T> = std::result::Result<T, BoxError>;

/// Runs the command with this process's arguments.
pub fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return usage(&error),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(BoxError::from).and_then(|runtime| runtime.block_on(run(arguments))) {
        Ok(code) => code,
        // The reader has all that it wants, as `head` does.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", printable(&error.to_string()));
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

/// clap quotes an argument that it does not expect, and a URL in the wrong place has its password.
fn usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        error.exit();
    }
    let mut text = error.to_string();
    for argument in std::env::args_os().skip(1) {
        let argument = argument.to_string_lossy();
        if let Some((_, rest)) = argument.split_once("://").filter(|it| !it.1.is_empty()) {
            text = text.replace(rest, "...");
        }
    }
    text.lines().for_each(|line| eprintln!("{}", printable(line)));
    ExitCode::from(2)
}

async fn run(Arguments { url, json, command }: Arguments) -> Result<ExitCode> {
    let url = url.ok_or("name the database with `--url` or `OUTBOX_URL`")?;
    let (database, out) = (DatabaseUrl(url), Output { json });
    let (change, options) = match command {
        Command::Status(options) => {
            return status::run(&database.read().await?, options, out).await;
        }
        Command::List(options) => {
            return messages::list(&database.read().await?, options, out).await;
        }
        Command::Show(options) => {
            return messages::show(&database.read().await?, options, out).await;
        }
        Command::Pause(place) => return pause(&database, place, out).await,
        Command::Resume(place) => return resume(&database, place, out).await,
        Command::Migrate { keep_format } => return migrate(&database, keep_format, out).await,
        Command::Retry(options) => (Change::Retry, options),
        Command::Requeue { options, even_if_acted } => {
            return change::run(&database, Change::Requeue, options, !even_if_acted, out).await;
        }
        Command::Settle { options, delivered: true, .. } => {
            (Change::Settle(Settlement::Delivered), options)
        }
        Command::Settle { options, .. } => (Change::Settle(Settlement::Abandoned), options),
        Command::Purge(options) => (Change::Purge, options),
    };
    change::run(&database, change, options, false, out).await
}

/// The URL of a database that must have an outbox already.
struct DatabaseUrl(String);

impl DatabaseUrl {
    async fn read(&self) -> Result<Outbox> {
        self.open(Access::Read).await
    }

    /// Extending the tables locks them for a while, so only `migrate` does that.
    async fn write(&self) -> Result<Outbox> {
        if self.read().await?.identity.is_none() {
            return Err("the outbox still has the first release's tables; extend them with \
                        `resilience-outbox migrate --keep-format`"
                .into());
        }
        self.open(Access::Extend).await
    }

    /// The command runs few statements, so it always uses the way that works through PgBouncer.
    async fn open(&self, access: Access) -> Result<Outbox> {
        Ok(Outbox::builder().pgbouncer(true).open(self.0.trim(), access).await?)
    }
}

async fn pause(database: &DatabaseUrl, place: PlaceOptions, out: Output) -> Result<ExitCode> {
    let outbox = database.write().await?;
    let place = place.filter();
    let is_new = outbox.pause(&place).await?;
    // A count of zero shows the operator a misspelled name. The pause holds even if counting fails.
    let count = async |status| outbox.count(&place.clone().status(status)).await.ok();
    let waiting = count(Status::New).await.zip(count(Status::Retry).await).map(|(a, b)| a + b);
    out.print(json!({ "paused": true, "changed": is_new, "waiting": waiting }), || {
        let start = if is_new { "Paused." } else { "That was paused already." };
        match waiting {
            Some(waiting) => format!("{start} It holds back {}.", change::messages(waiting)),
            None => format!("{start} Its messages could not be counted."),
        }
    })
}

async fn resume(database: &DatabaseUrl, place: PlaceOptions, out: Output) -> Result<ExitCode> {
    if !database.write().await?.resume(&place.filter()).await? {
        return Err(
            "there is no pause with exactly these options; `status` lists the pauses".into()
        );
    }
    out.print(json!({ "paused": false, "changed": true }), || "Resumed.".into())
}

async fn migrate(database: &DatabaseUrl, keep_format: bool, out: Output) -> Result<ExitCode> {
    let spinner = output::spinner("Migrating");
    let outbox = database.open(Access::Extend).await?;
    let before = schema::check(&mut &*outbox.pools.reader).await?;
    if !keep_format {
        outbox.upgrade().await?;
    }
    spinner.finish_and_clear();
    let format = if keep_format { before } else { schema::FORMAT };
    out.print(json!({ "format": format, "previous_format": before }), || match (before, format) {
        (schema::FORMAT, _) => format!("The outbox has format {format} already."),
        (_, schema::FORMAT) => {
            format!("The outbox now has format {format}. The first release can no longer use it.")
        }
        _ => format!("The tables are extended. The format is still {format}."),
    })
}
