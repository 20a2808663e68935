//! Inspects and repairs an outbox. `docs/operating.md` is its manual.

mod args;
mod change;
mod messages;
mod output;
mod status;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use indicatif::ProgressBar;
use reqwest_resilience::BoxError;
use reqwest_resilience::outbox::Settlement::{Abandoned, Delivered};
use reqwest_resilience::outbox::{Outbox, OutboxBuilder, Repair, Status};
use serde_json::json;

use self::args::{Arguments, Command, PlaceOptions};
use self::output::{Output, count_of_messages, printable};

type Result<T> = std::result::Result<T, BoxError>;

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return usage(&error),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(BoxError::from).and_then(|runtime| runtime.block_on(run(arguments))) {
        Ok(code) => code,
        // The reader of the output has stopped, as `head` does.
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

/// Prints clap's error without any URL. clap quotes a misplaced argument, which may hold a
/// password.
fn usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        error.exit();
    }
    let mut text = error.to_string();
    for argument in std::env::args_os().skip(1) {
        let argument = argument.to_string_lossy();
        if let Some((_, rest)) = argument.split_once("://").filter(|(_, rest)| !rest.is_empty()) {
            text = text.replace(rest, "...");
        }
    }
    text.lines().for_each(|line| eprintln!("{}", printable(line)));
    ExitCode::from(2)
}

async fn run(Arguments { url, json, command }: Arguments) -> Result<ExitCode> {
    let url = url.ok_or("name the database with `--url` or `OUTBOX_URL`")?;
    let (url, out) = (url.trim(), Output { json });
    let open = || builder().connect_existing(url);
    let (repair, options) = match command {
        Command::Status(options) => return status::run(&open().await?, options, out).await,
        Command::List(options) => return messages::list(&open().await?, options, out).await,
        Command::Show(options) => return messages::show(&open().await?, options, out).await,
        Command::Pause(place) => return pause(&open().await?, place, out).await,
        Command::Resume(place) => return resume(&open().await?, place, out).await,
        Command::Migrate => return migrate(url, out).await,
        Command::Retry(options) => (Repair::RetryNow, options),
        Command::Requeue { options, even_if_acted: false } => (Repair::Requeue, options),
        Command::Requeue { options, .. } => (Repair::RequeueEvenIfActed, options),
        Command::Settle { options, delivered: true, .. } => (Repair::Settle(Delivered), options),
        Command::Settle { options, .. } => (Repair::Settle(Abandoned), options),
        Command::Purge(options) => (Repair::Purge, options),
    };
    change::run(&open().await?, repair, options, out).await
}

/// The command runs few statements, so it loses nothing by always working as behind PgBouncer.
fn builder() -> OutboxBuilder {
    Outbox::builder().pgbouncer(true)
}

async fn pause(outbox: &Outbox, place: PlaceOptions, out: Output) -> Result<ExitCode> {
    let place = place.filter();
    let is_new = outbox.pause(&place).await?;
    // A count of zero shows the operator a misspelled name. The pause holds even if counting fails.
    let count = async |status| outbox.count(&place.clone().status(status)).await.ok();
    let waiting = count(Status::New).await.zip(count(Status::Retry).await).map(|(a, b)| a + b);
    out.print(json!({ "paused": true, "changed": is_new, "waiting": waiting }), || {
        let start = if is_new { "Paused." } else { "That was paused already." };
        match waiting {
            Some(waiting) => format!("{start} It holds back {}.", count_of_messages(waiting)),
            None => format!("{start} Its messages could not be counted."),
        }
    })
}

async fn resume(outbox: &Outbox, place: PlaceOptions, out: Output) -> Result<ExitCode> {
    if !outbox.resume(&place.filter()).await? {
        return Err(
            "there is no pause with exactly these options; `status` lists the pauses".into()
        );
    }
    out.print(json!({ "paused": false, "changed": true }), || "Resumed.".into())
}

async fn migrate(url: &str, out: Output) -> Result<ExitCode> {
    let spinner = ProgressBar::new_spinner().with_message("Migrating");
    spinner.enable_steady_tick(Duration::from_millis(100));
    let (before, format) = (builder().migrate(url).await?, Outbox::FORMAT);
    spinner.finish_and_clear();
    out.print(json!({ "format": format, "previous_format": before }), || match before == format {
        true => format!("The outbox has format {format} already."),
        false => format!("The outbox now has format {format}."),
    })
}
