//! What the README's first sentence promises, on the default features and against wiremock.

#[path = "it/support/logs.rs"]
#[expect(unreachable_pub, reason = "shared with the other tests")]
mod logs;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use reqwest::Response;
use reqwest::dns::{Name, Resolve, Resolving};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{Auth, ErrorKind, History, Resilience, ResilienceBuilder, Token};
use wiremock::matchers::{any, bearer_token};
use wiremock::{Mock, MockServer, Request, ResponseTemplate};

const SHORT: Duration = Duration::from_millis(100);
const LONG: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn a_connect_that_hangs_ends_at_the_connect_timeout() {
    struct Hangs;
    impl Resolve for Hangs {
        fn resolve(&self, _: Name) -> Resolving {
            Box::pin(std::future::pending())
        }
    }
    let resilience = Resilience::builder().connect_timeout(SHORT).read_timeout(LONG);
    let resilience = resilience.build().unwrap();
    let http = resilience.client_builder().no_proxy().dns_resolver(Hangs).build().unwrap();
    let client = ClientBuilder::new(http).with(resilience).build();

    let error = client.get("http://localhost").send().await.unwrap_err();

    assert!(error.is_timeout());
    assert_eq!(ErrorKind::of(&error), ErrorKind::ConnectTimeout);
}

#[tokio::test]
async fn a_silent_server_ends_at_the_read_timeout() {
    let server = answering([status(200).set_delay(LONG)]).await;
    let client = client(Resilience::builder().connect_timeout(LONG).read_timeout(SHORT));

    let error = client.get(server.uri()).send().await.unwrap_err();

    assert!(error.is_timeout());
    assert_eq!(ErrorKind::of(&error), ErrorKind::ReadTimeout);
}

#[tokio::test]
async fn a_503_is_retried_on_a_client_that_you_already_have() {
    let server = answering([status(503), status(200)]).await;
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let client = ClientBuilder::new(http).with(Resilience::default()).build();

    let response = client.get(server.uri()).send().await.unwrap();

    assert_eq!(history(&response), "2 attempts (503, 200); stopped: success");
    assert_eq!(requests(&server).await.len(), 2);
}

#[tokio::test]
async fn a_404_is_not_retried() {
    let server = answering([status(404), status(200)]).await;

    let response = client(Resilience::builder()).get(server.uri()).send().await.unwrap();

    assert_eq!(response.status(), 404);
    assert_eq!(requests(&server).await.len(), 1);
}

#[tokio::test]
async fn a_retry_waits_as_long_as_the_server_asks() {
    let server = answering([status(429).insert_header("retry-after", "1"), status(200)]).await;
    let (client, start) = (client(Resilience::builder()), Instant::now());

    let response = client.get(server.uri()).send().await.unwrap();

    assert_eq!(response.status(), 200);
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_charge_that_may_have_been_made_is_not_sent_again() {
    let server = answering([status(504), status(201)]).await;
    let charge = client(Resilience::builder()).post(server.uri()).body("amount=999");

    let response = charge.send().await.unwrap();

    assert_eq!(response.status(), 504);
    assert!(History::of(&response).unwrap().may_have_acted());
    assert_eq!(requests(&server).await.len(), 1);
}

#[tokio::test]
async fn with_idempotency_keys_it_is_sent_again_under_the_same_key() {
    let server = answering([status(504), status(201)]).await;
    let client = client(Resilience::builder().idempotency_keys(true));

    let response = client.post(server.uri()).body("amount=999").send().await.unwrap();

    assert_eq!(response.status(), 201);
    let [first, second] = &requests(&server).await[..] else { panic!("not two requests") };
    assert_eq!(first.headers["idempotency-key"], second.headers["idempotency-key"]);
}

#[tokio::test]
async fn calls_that_meet_an_expired_token_share_one_refresh() {
    let server = MockServer::builder().start().await;
    Mock::given(bearer_token("expired")).respond_with(status(401)).expect(1..).mount(&server).await;
    Mock::given(any()).respond_with(status(200)).mount(&server).await;
    let new_token = |_| async { Ok(Token::new(uuid::Uuid::new_v4().to_string())) };
    let auth = Auth::bearer(server.uri(), new_token).initial_token(Token::new("expired"));
    let client = client(Resilience::builder().auth(auth));

    let responses = try_join_all((0..20).map(|_| client.get(server.uri()).send())).await.unwrap();

    assert!(responses.iter().all(|response| response.status() == 200));
    let requests = requests(&server).await;
    let tokens: HashSet<_> = requests.iter().map(|sent| &sent.headers["authorization"]).collect();
    assert_eq!(tokens.len(), 2, "the expired token and one new one");
}

#[tokio::test]
async fn an_outage_causes_no_retry_storm() {
    let server = answering([status(503)]).await;
    let client = client(Resilience::builder());

    try_join_all((0..100).map(|_| client.get(server.uri()).send())).await.unwrap();

    // Three attempts a call would be 200 retries. The budget has 30, and gains one every 2 s.
    let retries = requests(&server).await.len() - 100;
    assert!((30..50).contains(&retries), "{retries} retries");
}

#[tokio::test]
async fn logs_and_errors_hold_no_secret() {
    logs::capture();
    let server = answering([status(200).set_delay(LONG)]).await;
    let client = client(Resilience::builder().read_timeout(SHORT));
    let request = client.put(format!("{}/users/s3cret?api_key=s3cret", server.uri()));

    let error = request.bearer_auth("s3cret").body("s3cret").send().await.unwrap_err();

    let log = logs::take().join("\n");
    assert!(log.contains("retrying"), "{log}");
    assert!(log.contains("outcome of write unknown"), "{log}");
    assert!(!log.contains("s3cret"), "{log}");
    assert!(!format!("{error} {error:?}").contains("s3cret"), "{error:?}");
}

fn client(settings: ResilienceBuilder) -> ClientWithMiddleware {
    let resilience = settings.build().unwrap();
    let http = resilience.client_builder().no_proxy().build().unwrap();
    ClientBuilder::new(http).with(resilience).build()
}

fn status(code: u16) -> ResponseTemplate {
    ResponseTemplate::new(code)
}

/// A server that gives these answers in order, and repeats the last.
async fn answering<const N: usize>(answers: [ResponseTemplate; N]) -> MockServer {
    // Not from wiremock's pool, where a late request of an earlier test could arrive.
    let server = MockServer::builder().start().await;
    for (number, answer) in (1..).zip(answers) {
        let times = if number < N { 1 } else { u64::MAX };
        Mock::given(any()).respond_with(answer).up_to_n_times(times).mount(&server).await;
    }
    server
}

async fn requests(server: &MockServer) -> Vec<Request> {
    server.received_requests().await.unwrap()
}

fn history(response: &Response) -> String {
    History::of(response).unwrap().to_string()
}
