use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use progenitor::progenitor_client::ClientInfo;
use recipes::progenitor::types::Order;
use recipes::progenitor::{Client, Error, client};
use reqwest_middleware::{ClientBuilder, RequestBuilder};
use reqwest_resilience::{
    CircuitBreaker, ErrorKind, History, RateLimit, Resilience, ResilienceBuilder, StopReason,
};

use crate::support::{MAX_ATTEMPTS, Reply, Server, http, lasting, reply, streamed};

const TEA: &str = r#"{"item":"tea"}"#;

fn shop(server: &Server, settings: ResilienceBuilder) -> Client {
    client(http(settings), &server.url)
}

fn tea() -> Order {
    Order { item: "tea".into() }
}

#[tokio::test]
async fn a_get_is_retried() {
    let server = Server::start([reply(503, ""), Reply::Lost, reply(200, TEA)]).await;

    let order = shop(&server, Resilience::builder()).get_order("7").await.unwrap();

    assert_eq!(order.item, "tea");
    assert_eq!(server.requests().len(), 3);
    assert_eq!(server.requests()[2].uri(), "/orders/7");
    assert_eq!(server.requests()[2].headers()["api-version"], "1");
}

#[tokio::test]
async fn a_status_that_lasts_is_the_servers_own_response() {
    let server = Server::start(lasting(|| reply(503, "busy"))).await;

    let error = shop(&server, Resilience::builder()).get_order("7").await.unwrap_err();

    let Error::UnexpectedResponse(response) = error else { panic!("no response: {error}") };
    assert_eq!(History::of(&response).unwrap().attempts().len(), MAX_ATTEMPTS);
    assert_eq!(response.text().await.unwrap(), "busy");
}

#[tokio::test]
async fn a_post_is_not_doubled() {
    let server = Server::start([Reply::Lost, reply(201, TEA)]).await;

    let error = shop(&server, Resilience::builder()).create_order(None, &tea()).await.unwrap_err();

    assert_eq!(ErrorKind::of(&error), ErrorKind::ConnectionLost);
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn a_post_with_its_own_key_or_a_generated_one_is_retried() {
    for own_key in [Some("order-7"), None] {
        let server = Server::start([Reply::Lost, reply(201, TEA)]).await;
        let settings = match own_key {
            Some(_) => Resilience::builder(),
            None => Resilience::builder().idempotency_keys(true),
        };

        shop(&server, settings).create_order(own_key, &tea()).await.unwrap();

        let [first, retry] = &server.requests()[..] else { panic!("not two requests") };
        let key = own_key.unwrap_or(first.headers()["idempotency-key"].to_str().unwrap());
        assert_eq!(retry.headers()["idempotency-key"], key);
        assert_eq!(retry.body(), TEA);
    }
}

#[tokio::test]
async fn a_rate_limit_refuses_with_an_error_that_can_be_read() {
    let server = Server::start(lasting(|| reply(201, TEA))).await;
    let shop = shop(&server, Resilience::builder().rate_limit(RateLimit::per_minute(1)));
    shop.create_order(None, &tea()).await.unwrap();

    let error = shop.create_order(None, &tea()).await.unwrap_err();

    assert!(matches!(error, Error::CommunicationError(_)));
    assert_eq!(error.status(), None);
    assert_eq!(ErrorKind::of(&error), ErrorKind::RateLimited);
    let history = History::of_error(&error).unwrap();
    assert_eq!(history.stop_reason(), StopReason::RateLimited);
    assert!(!history.may_have_acted());
    assert!(history.retry_after() > Some(Duration::from_secs(30)));
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn an_open_circuit_refuses_with_an_error_that_can_be_read() {
    let server = Server::start(lasting(|| reply(503, ""))).await;
    let breaker = CircuitBreaker::default().min_attempts(2).min_duration(Duration::ZERO);
    let shop = shop(&server, Resilience::builder().circuit_breaker(breaker));
    shop.get_order("7").await.unwrap_err();
    let sent = server.requests().len();

    let error = shop.get_order("7").await.unwrap_err();

    assert_eq!(error.status(), None);
    assert_eq!(ErrorKind::of(&error), ErrorKind::CircuitOpen);
    assert_eq!(History::of_error(&error).unwrap().stop_reason(), StopReason::CircuitOpen);
    assert_eq!(server.requests().len(), sent);
}

#[derive(Default)]
struct Log(Mutex<Vec<u8>>);

impl io::Write for &Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn the_operation_id_labels_the_call() {
    // It is global, since a subscriber of one thread can miss an event that another reached first.
    let log = Arc::new(Log::default());
    tracing_subscriber::fmt().with_writer(Arc::clone(&log)).init();
    let server = Server::start([reply(503, ""), reply(200, TEA)]).await;

    shop(&server, Resilience::builder()).get_order("7").await.unwrap();

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    let port = format!("server.port={} ", server.url.rsplit(':').next().unwrap());
    let retry = log.lines().find(|line| line.contains(&port)).expect("the retry is logged");
    assert!(retry.contains(r#"operation="get_order""#), "{retry}");
}

#[tokio::test]
async fn a_call_gets_what_with_init_adds() {
    let server = Server::start([reply(200, TEA)]).await;
    let http = ClientBuilder::from_client(http(Resilience::builder()));
    let http = http.with_init(|request: RequestBuilder| request.header("x-team", "sales")).build();

    client(http, &server.url).get_order("7").await.unwrap();

    assert_eq!(server.requests()[0].headers()["x-team"], "sales");
}

#[tokio::test]
async fn our_shorter_timeout_ends_a_silence() {
    let server = Server::start([Reply::Silence]).await;
    let shop = shop(&server, Resilience::builder().read_timeout(Duration::from_millis(300)));

    let error = shop.create_order(None, &tea()).await.unwrap_err();

    assert_eq!(ErrorKind::of(&error), ErrorKind::ReadTimeout);
    assert!(History::of_error(&error).unwrap().may_have_acted());
}

/// Gives the result of `call`, whose response takes 20 s.
async fn answered_slowly<T>(call: impl AsyncFnOnce(&str) -> T) -> T {
    let (body, response) = streamed();
    let server = Server::start([response]).await;
    let answer = async {
        while server.requests().is_empty() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(20)).await;
        tokio::time::resume();
        tokio::time::sleep(Duration::from_millis(50)).await;
        // A client that has given up has closed the connection.
        let _ = body.send(TEA.into());
        drop(body);
    };
    tokio::join!(call(&server.url), answer).0
}

#[tokio::test]
async fn the_generated_timeout_does_not_cut_our_longer_one() {
    let patient = || http(Resilience::builder().read_timeout(Duration::from_secs(60)));

    let by_recipe = answered_slowly(async |url| client(patient(), url).get_order("7").await);
    assert_eq!(by_recipe.await.unwrap().item, "tea");

    // `new` builds a reqwest client with the generated timeout, and the hook does not use it.
    let generated = |url: &str| Client::new(url, patient()).unwrap();
    let by_new = answered_slowly(async |url| generated(url).get_order("7").await);
    assert_eq!(by_new.await.unwrap().item, "tea");

    let without_hook =
        answered_slowly(async |url| generated(url).client().get(url).send().await?.text().await);
    assert!(without_hook.await.unwrap_err().is_timeout());
}
