//! What a worker logs and counts.

use crate::support::*;

fn warnings(lines: &[String]) -> Vec<&String> {
    lines.iter().filter(|line| line.contains("WARN")).collect()
}

#[tokio::test]
async fn only_the_last_try_is_a_give_up_and_each_has_a_span() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let outbox = db.open().await;
    logs::capture();
    let running = start(worker(&outbox).queues(["hooks"]).max_tries(3));
    let id = outbox.enqueue(api.post("/503,502,200").queue("hooks").keyed()).await.unwrap();
    finished(&outbox, id).await;
    let lines = logs::take();
    assert_eq!(warnings(&lines), [""; 0]);
    for number in 1..=3 {
        let span =
            format!(r#"outbox.try{{outbox.id={id} outbox.queue="hooks" outbox.try={number}}}"#);
        assert!(lines.iter().any(|line| line.contains(&span)), "{lines:#?}");
    }

    finished(
        &outbox,
        outbox.enqueue(api.post("/409?x-should-retry=true").queue("hooks")).await.unwrap(),
    )
    .await;
    running.stop().await;
    let lines = logs::take();
    let [giving_up, failed] = warnings(&lines)[..] else { panic!("{lines:#?}") };
    assert!(giving_up.contains("outbox.try=3}: giving up"), "{giving_up}");
    assert!(failed.contains("outbox message failed"), "{failed}");
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn gauges_give_each_queues_backlog_and_only_failed_messages_are_give_ups() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let shows = |line: &str| recorder.handle().render().lines().any(|shown| shown == line);
    let (db, api) = (Db::sqlite(), Api::start().await);
    let outbox = db.open().await;
    let _worker = start(worker(&outbox).queues(["default", "hooks"]).max_tries(3));
    let waiting = || api.post("/200").queue("hooks").delay(HOUR);
    outbox.enqueue_all([waiting(), waiting(), api.post("/429,429,200")]).await.unwrap();
    succeed(&outbox, 1).await;
    for line in [
        r#"resilience_outbox_backlog{queue="hooks"} 2"#,
        r#"resilience_outbox_backlog{queue="default"} 0"#,
    ] {
        until(line, async || shows(line)).await;
    }
    assert!(!recorder.handle().render().contains("give_ups"));

    outbox.enqueue(api.post("/429")).await.unwrap();
    let line = r#"resilience_outbox_failures{queue="default",failure="tries_exhausted"} 1"#;
    until(line, async || shows(line)).await;
    let text = recorder.handle().render();
    let give_ups = text.lines().find(|line| line.starts_with("resilience_give_ups"));
    assert!(give_ups.is_some_and(|line| line.ends_with(" 1")), "{text}");
}
