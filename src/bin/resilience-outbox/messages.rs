//! `list` and `show`.

use std::process::ExitCode;

use reqwest::{Body, Request};
use reqwest_resilience::outbox::{ErrorKind, Failure, Outbox, Record, Try};
use serde_json::{Value, json};
use url::Position;

use super::Result;
use super::args::{ListOptions, ShowOptions};
use super::output::{Output, cell, columns, table, time, try_result};

pub(crate) async fn list(outbox: &Outbox, options: ListOptions, out: Output) -> Result<ExitCode> {
    let filter = options.conditions.filter();
    let limit = options.limit;
    let records = outbox.list(&filter, options.after, limit).await?;
    if let Some(last) = records.last().filter(|_| records.len() == limit as usize)
        && !outbox.list(&filter, Some(last.id()), 1).await?.is_empty()
    {
        eprintln!("There are more; add `--after {}` for the next page.", last.id());
    }
    let row = |record: &Record| {
        [
            ("ID", record.id().to_string()),
            ("QUEUE", record.queue().into()),
            ("STATUS", record.status().to_string()),
            ("FAILURE", cell(record.failure())),
            ("TRIES", record.tries().to_string()),
            ("LAST RESULT", cell(try_result(record.last_error(), record.response_status()))),
            ("ORIGIN", record.origin().into()),
            ("PARTITION", cell(record.partition())),
            ("ENTITY", cell(record.entity())),
            ("ENQUEUED", time(record.created_at())),
        ]
    };
    let summaries = records.iter().map(|record| Value::from_iter(summary(record)));
    out.print(summaries.collect(), || match records.is_empty() {
        true => "No messages.".into(),
        false => table(records.iter().map(row)),
    })
}

pub(crate) async fn show(outbox: &Outbox, options: ShowOptions, out: Output) -> Result<ExitCode> {
    let ShowOptions { id, request: in_full } = options;
    let record = outbox.get(id).await?.ok_or(format!("there is no message {id}"))?;
    let mut fields = summary(&record);
    match outbox.request(id).await {
        Ok(Some(request)) => fields.extend(request_fields(&request, in_full)),
        Ok(None) => {}
        // Show the other fields anyway, since they may explain the damage.
        Err(error) if error.kind() == ErrorKind::Damaged => {
            fields.push(("request", json!(error.to_string())))
        }
        Err(error) => return Err(error.into()),
    }
    fields.extend([
        ("idempotency_key", json!(record.idempotency_key())),
        ("response_truncated", json!(record.response_truncated())),
        ("response_body", json!(record.response_body().map(String::from_utf8_lossy))),
    ]);

    let rows = fields.iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| {
        [name.replace('_', " "), value.as_str().map_or_else(|| value.to_string(), String::from)]
    });
    let mut text = columns(rows);
    if !record.try_log().is_empty() {
        text = format!("{text}\n\n{}", table(record.try_log().iter().map(try_row)));
    }
    fields.push(("try_log", record.try_log().iter().map(try_json).collect()));
    out.print(Value::from_iter(fields), || text)
}

fn summary(record: &Record) -> Vec<(&'static str, Value)> {
    vec![
        ("id", json!(i64::from(record.id()))),
        ("queue", json!(record.queue())),
        ("status", json!(record.status().as_str())),
        ("failure", json!(record.failure().map(Failure::as_str))),
        ("may_have_acted", json!(record.may_have_acted())),
        ("tries", json!(record.tries())),
        ("origin", json!(record.origin())),
        ("partition", json!(record.partition())),
        ("service", json!(record.service())),
        ("operation", json!(record.operation())),
        ("entity", json!(record.entity())),
        ("created_at", json!(time(record.created_at()))),
        ("updated_at", json!(time(record.updated_at()))),
        ("next_try_at", json!(record.next_try_at().map(time))),
        ("expires_at", json!(record.expires_at().map(time))),
        ("last_error", json!(record.last_error())),
        ("response_status", json!(record.response_status().map(|status| status.as_u16()))),
    ]
}

fn request_fields(request: &Request, in_full: bool) -> Vec<(&'static str, Value)> {
    let end = if in_full { Position::AfterQuery } else { Position::AfterPath };
    let mut fields =
        vec![("method", json!(request.method().as_str())), ("url", json!(request.url()[..end]))];
    if in_full {
        let headers = request.headers().iter();
        let headers = headers
            .map(|(name, value)| format!("{name}: {}", String::from_utf8_lossy(value.as_bytes())));
        let body = request.body().and_then(Body::as_bytes).map(String::from_utf8_lossy);
        fields.extend([("headers", headers.collect()), ("body", json!(body))]);
    }
    fields
}

fn try_row(tried: &Try) -> [(&'static str, String); 5] {
    [
        ("TRY", tried.number().to_string()),
        ("STARTED", time(tried.started_at())),
        ("TOOK", format!("{} ms", tried.duration().as_millis())),
        ("RESULT", cell(try_result(tried.error(), tried.status()))),
        ("MAY HAVE ACTED", if tried.may_have_acted() { "yes" } else { "no" }.into()),
    ]
}

fn try_json(tried: &Try) -> Value {
    json!({
        "number": tried.number(),
        "started_at": time(tried.started_at()),
        "duration_seconds": tried.duration().as_secs_f64(),
        "status": tried.status().map(|status| status.as_u16()),
        "error": tried.error(),
        "may_have_acted": tried.may_have_acted(),
    })
}
