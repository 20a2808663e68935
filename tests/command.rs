//! The command `resilience-outbox`, run as an operator would run it.
//!
//! Cargo builds a binary only for the tests of its own package, so these are not in `outbox/`.

#[macro_use]
#[path = "outbox/support/both_databases.rs"]
mod both_databases;
#[allow(dead_code, unused_imports, reason = "these tests need only a part of it")]
#[path = "outbox/support/mod.rs"]
mod support;

use std::process::Stdio;

use http::Method;
use reqwest_resilience::Backoff;
use reqwest_resilience::outbox::{Failure, Filter, Message, MessageId, Outbox, Status};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::*;

on_both_databases!(
    status_says_what_is_stuck_and_why,
    list_and_show_keep_stored_text_from_the_terminal,
    a_change_to_many_needs_yes_and_doubt_needs_its_own_flag,
    a_named_message_needs_no_yes_and_a_refusal_says_why,
    a_database_without_an_outbox_is_an_error_and_stays_empty,
    only_migrate_accepts_format_1,
);

struct Ran {
    code: i32,
    out: String,
    err: String,
}

async fn run_at(url: &str, arguments: &str) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_resilience-outbox"));
    command.args(arguments.split(' ')).env("OUTBOX_URL", url).stdin(Stdio::null());
    let output = command.output().await.unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code().unwrap(), out, err }
}

async fn text(db: &Db, arguments: &str) -> String {
    let ran = run_at(&db.url, arguments).await;
    assert_eq!(ran.code, 0, "{arguments}: {}", ran.err);
    ran.out
}

async fn value(db: &Db, arguments: &str) -> Value {
    serde_json::from_str(&text(db, &format!("{arguments} --json")).await).unwrap()
}

async fn assert_fails(url: &str, arguments: &str, cause: &str) {
    let ran = run_at(url, arguments).await;
    assert_eq!(ran.code, 1, "{arguments}: {}", ran.out);
    assert!(ran.err.contains(cause), "{arguments}: {}", ran.err);
}

async fn tried(outbox: &Outbox, message: Message) -> MessageId {
    let id =
        worker(outbox).backoff(Backoff::schedule([HOUR])).send_now(message).await.unwrap().id();
    until("it has been tried", async || record(outbox, id).await.tries() == 1).await;
    id
}

async fn status_says_what_is_stuck_and_why(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    assert_eq!(text(&db, "status --max-age 1s").await, "No messages.\n");
    tried(&outbox, api.post("/404").entity("a").ordered()).await;
    let old = tried(&outbox, api.post("/429").partition("acme")).await;
    outbox
        .enqueue_all([api.post("/200").partition("acme"), api.post("/200").queue("hooks")])
        .await
        .unwrap();
    db.update(old, "not_before = not_before - 3600000").await;
    assert_eq!(text(&db, "pause --queue hooks").await, "Paused. It holds back 1 message.\n");

    let status = value(&db, "status").await;
    assert_eq!(status["backlog"], 3);
    assert_eq!(status["queues"][0]["failures"], json!({ "permanent": 1 }));
    assert_eq!(status["queues"][0]["blocking_an_order"], 1);
    let (resting, paused) = (&status["resting"][0], &status["paused"][0]);
    let resting =
        ["origin", "partition", "waiting", "reason", "last_result"].map(|key| &resting[key]);
    assert_eq!(json!(resting), json!([api.origin, "acme", 2, "throttled", "429"]));
    assert_eq!(
        json!([paused["queue"], paused["origin"], paused["waiting"]]),
        json!(["hooks", null, 1])
    );
    let table = text(&db, "status").await;
    for word in ["Resting", "throttled", "Paused", "hooks", "permanent", "1h"] {
        assert!(table.contains(word), "{table}");
    }
    for (options, code) in [("30m", 3), ("2h", 0), ("30m --queue hooks", 0)] {
        assert_eq!(run_at(&db.url, &format!("status --max-age {options}")).await.code, code);
    }

    assert_fails(&db.url, "resume --queue other", "no pause with exactly these options").await;
    text(&db, "resume --queue hooks").await;
    assert_eq!(value(&db, "status").await["paused"], json!([]));
}

async fn list_and_show_keep_stored_text_from_the_terminal(db: Db) {
    const NASTY: &str = "a\u{1b}[2J\u{9b}\u{7f}\r\u{202e}名";
    let (api, outbox) = (Api::start().await, db.open().await);
    let request = api.request(Method::POST, "/404/leads?key=hunter2", NASTY);
    let id = tried(&outbox, Message::new(request).entity(NASTY).partition(NASTY)).await;
    outbox.requeue(id).await.unwrap();
    let _worker = start(worker(&outbox));
    finished(&outbox, id).await;
    outbox.enqueue(api.post("/200").delay(HOUR)).await.unwrap();

    for arguments in ["list", "list --json", "show 1", "show 1 --json", "show 1 --request"] {
        let out = text(&db, arguments).await;
        assert!(out.contains('名'), "{out}");
        assert!(
            !out.contains(|c: char| c == '\u{202e}' || (c.is_control() && c != '\n')),
            "{out:?}"
        );
        assert_eq!(out.contains("hunter2"), arguments.contains("--request"));
    }
    let shown = value(&db, "show 1").await;
    assert_eq!(json!([shown["entity"], shown["response_body"]]), json!([NASTY, NASTY]));
    assert_eq!(
        json!([shown["try_log"][0]["status"], shown["try_log"][1]["status"]]),
        json!([404, 404])
    );
    for (filter, ids) in [
        ("--status failed --since 2020-01-01", &[1][..]),
        ("--until 1h", &[]),
        ("--after 1", &[2]),
        ("--limit 1", &[1]),
    ] {
        let listed = value(&db, &format!("list {filter}")).await;
        assert_eq!(
            Vec::from_iter(listed.as_array().unwrap().iter().map(|row| row["id"].clone())),
            ids
        );
    }
    assert!(run_at(&db.url, "list --limit 1").await.err.contains("--after 1"));
}

async fn a_change_to_many_needs_yes_and_doubt_needs_its_own_flag(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    for script in ["/404", "/404", "/502"] {
        tried(&outbox, api.post(script)).await;
    }
    let count = async |status| outbox.count(&Filter::new().status(status)).await.unwrap();
    assert_fails(&db.url, "requeue", "requeue 2 messages. Add `--yes`").await;
    assert_eq!(text(&db, "requeue --dry-run --yes").await, "This would requeue 2 messages.\n");
    assert_eq!(count(Status::Failed).await, 3);

    let requeued = value(&db, "requeue --yes").await;
    assert_eq!(requeued, json!({ "matched": 2, "changed": 2, "left_out": 1, "dry_run": false }));
    assert_eq!(text(&db, "requeue --yes --even-if-acted").await, "Requeued 1 message.\n");
    assert_eq!(value(&db, "retry --yes").await["changed"], 3);
    assert_eq!(value(&db, "purge --yes").await["changed"], 0);
    text(&db, &format!("settle --delivered --yes --origin {}", api.origin)).await;
    assert_eq!(count(Status::Success).await, 3);
    assert_eq!(value(&db, "purge --yes --older-than 1h").await["changed"], 0);
    assert_eq!(text(&db, "purge --yes --status success").await, "Deleted 3 messages.\n");
}

async fn a_named_message_needs_no_yes_and_a_refusal_says_why(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let in_doubt = tried(&outbox, api.post("/502")).await;
    tried(&outbox, api.post("/200")).await;
    for (arguments, cause) in [
        ("requeue 1", "`--even-if-acted`"),
        ("requeue 2", "is `success`"),
        ("retry 1", "`requeue` sends a failed one again"),
        ("requeue 9", "no message 9"),
        ("show 9", "no message 9"),
        ("purge 2 --queue hooks", "does not match the filter"),
        ("purge 1 2", "`--yes`"),
        ("purge --status new", "`settle` cancels"),
        ("pause", "must name a queue"),
    ] {
        assert_fails(&db.url, arguments, cause).await;
    }
    for (arguments, cause) in [
        ("settle 1", "<--delivered|--abandoned>"),
        ("purge --older-than 6M --yes", "write `min` or `months`"),
        ("purge --until 6M --yes", "give a time in UTC"),
        ("list --older-than 18446744073709551615s1000ms", "give a duration with a unit"),
        ("list --since 18446744073709551615s1000ms", "give a time in UTC"),
    ] {
        let ran = run_at(&db.url, arguments).await;
        assert_eq!(ran.code, 2, "{arguments}: {}", ran.err);
        assert!(ran.err.contains(cause), "{arguments}: {}", ran.err);
    }
    text(&db, "settle 1 --abandoned").await;
    assert_eq!(record(&outbox, in_doubt).await.failure(), Some(Failure::Abandoned));
}

async fn a_database_without_an_outbox_is_an_error_and_stays_empty(db: Db) {
    let commands = ["status", "list", "purge --yes", "pause --queue a", "migrate"];
    if let Some(dir) = &db.dir {
        for arguments in commands {
            assert_fails(&db.url, arguments, "check the path").await;
        }
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    }
    db.execute("CREATE TABLE leads (name TEXT)").await;
    for arguments in commands {
        assert_fails(&db.url, arguments, "has no outbox").await;
    }
    assert!(!sql::has_table(&db, "resilience_outbox_format").await);
}

async fn only_migrate_accepts_format_1(db: Db) {
    db.execute(match db.is_sqlite() {
        true => include_str!("outbox/fixtures/format-1.sqlite.sql"),
        false => include_str!("outbox/fixtures/format-1.postgres.sql"),
    })
    .await;
    for arguments in ["status", "list", "show 1", "purge --yes", "pause --queue default"] {
        assert_fails(&db.url, arguments, "run `resilience-outbox migrate`").await;
    }
    assert!(!sql::has_table(&db, "resilience_outbox_identity").await);

    assert_eq!(value(&db, "migrate").await, json!({ "format": 2, "previous_format": 1 }));
    assert_eq!(text(&db, "migrate").await, "The outbox has format 2 already.\n");
    assert_eq!(value(&db, "status").await["format"], 2);
    assert_eq!(value(&db, "list --queue default").await.as_array().unwrap().len(), 7);
}

#[tokio::test]
async fn no_password_is_printed() {
    let bad = "postgres://me:hunter2@[/db";
    for arguments in [
        "status",
        "--help",
        "status --help",
        bad,
        &format!("show {bad}"),
        &format!("status --urll={bad}"),
    ] {
        let ran = run_at(bad, arguments).await;
        let all = ran.out + &ran.err;
        assert!(!all.is_empty(), "{arguments}");
        assert!(!all.contains("hunter2"), "{all}");
    }
}
