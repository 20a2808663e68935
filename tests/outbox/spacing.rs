//! A backlog of writes without keys, behind a limiter that throttles with a 503.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::http::StatusCode;
use http::Method;
use reqwest::Request;
use reqwest_resilience::Resilience;
use reqwest_resilience::outbox::{Message, Status};
use tokio::net::TcpListener;

use crate::support::outcomes::drained;
use crate::support::*;

/// Allows 50 requests a second, with a burst of 20. Gives its URL, and its count of successes.
async fn limiter() -> (String, impl Fn() -> u64) {
    let state = Arc::new(Mutex::new((20.0, Instant::now(), 0)));
    let shared = state.clone();
    let answer = move || {
        let (units, since, applied) = &mut *shared.lock().unwrap();
        *units = f64::min(20.0, *units + 50.0 * since.elapsed().as_secs_f64());
        *since = Instant::now();
        let has_room = *units >= 1.0;
        *units -= f64::from(has_room);
        *applied += u64::from(has_room);
        std::future::ready(if has_room { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    (url, move || state.lock().unwrap().2)
}

#[tokio::test]
async fn a_bare_503_puts_at_most_a_tenth_of_500_in_doubt() {
    let (db, (url, applied)) = (Db::sqlite(), limiter().await);
    let outbox = db.open().await;
    let lead = |_| Message::new(Request::new(Method::POST, url.parse().unwrap()));
    outbox.enqueue_all((0..500).map(lead)).await.unwrap();
    logs::capture();
    let _worker = start(outbox.worker(client_with(Resilience::builder())));
    drained(&outbox).await;

    let in_doubt = sql::count(&db, "resilience_outbox WHERE failure = 'outcome_unknown'").await;
    println!("{in_doubt} in doubt");
    assert!(in_doubt <= 50, "{in_doubt}");
    assert_eq!(outbox.counts().await.unwrap().get(Status::Success), 500 - in_doubt);
    assert_eq!(applied(), 500 - in_doubt);
    assert_eq!(logs::take().iter().filter(|line| line.contains("`classifier`")).count(), 1);
}
