//! What a worker logs and counts.

use std::time::Duration;

use reqwest_resilience::Resilience;
use tokio::net::{TcpSocket, TcpStream};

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

    finished(&outbox, outbox.enqueue(api.post("/503").queue("hooks")).await.unwrap()).await;
    running.stop().await;
    let lines = logs::take();
    let [giving_up, failed] = warnings(&lines)[..] else { panic!("{lines:#?}") };
    assert!(giving_up.contains("outbox.try=3}: giving up"), "{giving_up}");
    assert!(failed.contains("outbox message failed"), "{failed}");
}

#[tokio::test]
async fn a_worker_says_once_that_a_write_lacks_a_key_which_its_api_would_honour() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let client = client_with(Resilience::builder().idempotency_keys(true));
    let worker = worker_with(&db.open().await, client);
    for (message, expected) in
        [(api.post("/200").keyed(), 0), (api.post("/200"), 1), (api.post("/200"), 0)]
    {
        logs::capture();
        worker.send_now(message).await.unwrap();
        let lines = logs::take();
        assert_eq!(lines.iter().filter(|it| it.contains("`Message::keyed`")).count(), expected);
    }
}

#[tokio::test]
async fn a_worker_says_that_it_needs_a_prepared_client() {
    // Once a listener's queue is full, further connects hang.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(0).unwrap();
    let (address, short) = (listener.local_addr().unwrap(), Duration::from_millis(300));
    let mut fillers = Vec::new();
    while let Ok(stream) = tokio::time::timeout(short, TcpStream::connect(address)).await {
        fillers.push(stream.unwrap());
    }
    let db = Db::sqlite();
    let outbox = db.open().await;
    let resilience =
        || Resilience::builder().connect_timeout(short).read_timeout(short).build().unwrap();
    let send = async |client: reqwest_middleware::ClientWithMiddleware| {
        let request = client.post(format!("http://{address}")).body("lead").build().unwrap();
        let message = reqwest_resilience::outbox::Message::new(request);
        let id = worker_with(&outbox, client).send_now(message).await.unwrap().id();
        until("it has been tried", async || record(&outbox, id).await.tries() == 1).await;
        record(&outbox, id).await.may_have_acted()
    };
    logs::capture();
    let has_advice = || logs::take().iter().any(|line| line.contains("Resilience::client_builder"));

    let prepared = resilience();
    let http = prepared.client_builder().no_proxy().build().unwrap();
    assert!(!send(reqwest_middleware::ClientBuilder::new(http).with(prepared).build()).await);
    assert!(!has_advice());
    assert!(send(bare_client().with(resilience()).build()).await);
    assert!(has_advice());
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn gauges_give_each_queues_backlog_and_only_failed_messages_are_give_ups() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let shows = |line: &str| recorder.handle().render().lines().any(|it| it == line);
    let (db, api) = (Db::sqlite(), Api::start().await);
    let outbox = db.open().await;
    let _worker = start(worker(&outbox).queues(["default", "hooks"]).max_tries(3));
    let waiting = || api.post("/200").queue("hooks").delay(HOUR);
    outbox.enqueue_all([waiting(), waiting(), api.post("/503,503,200")]).await.unwrap();
    succeed(&outbox, 1).await;
    for line in [
        r#"resilience_outbox_backlog{queue="hooks"} 2"#,
        r#"resilience_outbox_backlog{queue="default"} 0"#,
    ] {
        until(line, async || shows(line)).await;
    }
    assert!(!recorder.handle().render().contains("give_ups"));

    outbox.enqueue(api.post("/503")).await.unwrap();
    let line = r#"resilience_outbox_failures{queue="default",failure="tries_exhausted"} 1"#;
    until(line, async || shows(line)).await;
    let text = recorder.handle().render();
    let give_ups = text.lines().find(|line| line.starts_with("resilience_give_ups"));
    assert!(give_ups.is_some_and(|line| line.ends_with(" 1")), "{text}");
}
