//! A worker is safe on any client.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Extensions, Method};
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next};
use reqwest_resilience::outbox::{Failure, Message, Record, Status};
use reqwest_resilience::{Resilience, ResilienceBuilder, Verdict};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::support::*;

/// From `client_builder`, the user's own, and the user's own without a `Resilience`.
fn clients(
    settings: ResilienceBuilder,
    change: fn(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
) -> [ClientWithMiddleware; 3] {
    let on = |http| ClientBuilder::new(change(http).no_proxy().tls_certs_only([]).build().unwrap());
    let [first, second] = [(); 2].map(|()| settings.clone().build().unwrap());
    let own = reqwest::Client::builder;
    [on(first.client_builder()).with(first), on(own()).with(second), on(own())]
        .map(|client| client.build())
}

fn default_clients() -> [ClientWithMiddleware; 3] {
    clients(Resilience::builder(), |http| http)
}

async fn deliver(client: ClientWithMiddleware, message: Message) -> Record {
    let db = Db::sqlite();
    let outbox = db.open().await;
    let id = outbox.enqueue(message).await.unwrap();
    let running = start(worker_with(&outbox, client).max_tries(3));
    let record = finished(&outbox, id).await;
    running.stop().await;
    record
}

fn post(url: &str, body: &'static str) -> Message {
    let mut request = Request::new(Method::POST, url.parse().unwrap());
    *request.body_mut() = Some(body.into());
    Message::new(request)
}

/// A port that refuses connections for as long as the socket is held.
fn refusing() -> (String, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (format!("http://{}", socket.local_addr().unwrap()), socket)
}

#[tokio::test]
async fn a_303_is_of_unknown_outcome_wherever_it_leads() {
    let (nowhere, _port) = refusing();
    for client in default_clients() {
        for target in ["/200/login", "/429", &nowhere, ""] {
            let api = Api::start().await;
            // With no target, the redirect leads to the write's own URL.
            let message = api.post(&format!("/303,200?location={target}"));
            let record = deliver(client.clone(), message).await;
            assert_eq!(record.failure(), Some(Failure::OutcomeUnknown), "{target}");
            assert_eq!(api.seen().iter().filter(|seen| seen.method == Method::POST).count(), 1);
        }
    }
}

#[tokio::test]
async fn a_302_to_a_login_page_is_no_delivery() {
    let expected = [Failure::Permanent, Failure::OutcomeUnknown, Failure::OutcomeUnknown];
    for (client, failure) in default_clients().into_iter().zip(expected) {
        let api = Api::start().await;
        let record = deliver(client, api.post("/302?location=/200/login").keyed()).await;
        assert_eq!((record.failure(), record.may_have_acted()), (Some(failure), true));
    }
}

#[tokio::test]
async fn a_classifier_can_call_a_303_a_delivery_but_not_the_page_that_it_leads_to() {
    let approving = Resilience::builder().classifier(|_| Some(Verdict::Success));
    let [ours, own, _] = clients(approving, |http| http);
    for (client, expected) in [(ours, Status::Success), (own, Status::Failed)] {
        let api = Api::start().await;
        assert_eq!(deliver(client, api.post("/303?location=/200")).await.status(), expected);
    }
}

#[tokio::test]
async fn a_307_or_308_is_followed_only_within_its_origin() {
    for client in default_clients() {
        for body in ["lead", ""] {
            let (api, other) = (Api::start().await, Api::start().await);
            let within = format!("{}/307?location=/200", api.origin);
            assert_eq!(
                deliver(client.clone(), post(&within, body)).await.status(),
                Status::Success
            );
            assert_eq!(Vec::from_iter(api.seen().into_iter().map(|seen| seen.body)), [body; 2]);

            let away = format!("{}/308?location={}/200", api.origin, other.origin);
            let record = deliver(client.clone(), post(&away, body)).await;
            assert_eq!((record.failure(), other.count()), (Some(Failure::Permanent), 0));
        }
    }
}

#[tokio::test]
async fn a_read_follows_redirects_as_its_client_does() {
    for client in default_clients() {
        let api = Api::start().await;
        let read = Message::new(api.request(Method::GET, "/302?location=/200", ""));
        assert_eq!(deliver(client, read).await.status(), Status::Success);
    }
}

#[tokio::test]
async fn a_stream_that_is_refused_after_the_write_is_not_sent_again() {
    for client in clients(Resilience::builder(), |http| http.http2_prior_knowledge()) {
        for (body, length) in [("lead", "4"), ("", "0")] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap());
            let requests = Arc::new(AtomicUsize::new(0));
            let counter = requests.clone();
            tokio::spawn(async move {
                let socket = listener.accept().await.unwrap().0;
                let mut connection = h2::server::handshake::<_>(socket).await.unwrap();
                while let Some(Ok((request, mut stream))) = connection.accept().await {
                    assert_eq!(request.headers()["content-length"], length);
                    counter.fetch_add(1, SeqCst);
                    stream.send_reset(h2::Reason::REFUSED_STREAM);
                }
            });
            let record = deliver(client.clone(), post(&url, body)).await;
            assert_eq!(
                (record.failure(), requests.load(SeqCst)),
                (Some(Failure::OutcomeUnknown), 1)
            );
        }
    }
}

#[tokio::test]
async fn a_connect_that_fails_or_hangs_leaves_no_doubt() {
    let ((refusing, _port), (hanging, socket)) = (refusing(), refusing());
    // Once a listener's queue is full, further connects hang.
    let (listener, short) = (socket.listen(0).unwrap(), Duration::from_millis(300));
    let (address, mut fillers) = (listener.local_addr().unwrap(), Vec::new());
    while let Ok(stream) = tokio::time::timeout(short, TcpStream::connect(address)).await {
        fillers.push(stream.unwrap());
    }
    for client in clients(Resilience::builder().connect_timeout(short), |http| http) {
        for url in [&refusing, &hanging] {
            let db = Db::sqlite();
            let outbox = db.open().await;
            let worker = worker_with(&outbox, client.clone()).try_timeout(4 * short);
            let id = worker.send_now(post(url, "lead")).await.unwrap().id();
            assert!(!reaches(&outbox, id, Status::Retry).await.may_have_acted());
        }
    }
}

fn to_new_path<'a>(
    mut request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, reqwest_middleware::Result<Response>> {
    let path = format!("{}/v2", request.url().path());
    request.url_mut().set_path(&path);
    next.run(request, extensions)
}

#[tokio::test]
async fn a_middleware_that_retries_may_resend_only_what_is_safe() {
    let retry = || {
        let wait = Duration::from_millis(1);
        let policy = ExponentialBackoff::builder().retry_bounds(wait, wait);
        RetryTransientMiddleware::new_with_policy(policy.build_with_max_retries(3))
    };
    for stack in [
        bare_client().with(retry()),
        bare_client().with(retry()).with(to_new_path),
        bare_client().with(to_new_path).with(Resilience::default()).with(retry()),
        bare_client().with(retry()).with(Resilience::default()),
        bare_client().with(Resilience::default()).with(retry()),
    ] {
        let client = stack.build();
        for (script, is_keyed, failure, may_have_acted, requests) in [
            ("/502,200", false, Some(Failure::OutcomeUnknown), true, 1),
            ("/429,200", false, None, true, 2),
            ("/502,200", true, None, true, 2),
            ("/502,404", true, Some(Failure::Permanent), true, 2),
            ("/429,404", false, Some(Failure::Permanent), false, 2),
        ] {
            let api = Api::start().await;
            let message = if is_keyed { api.post(script).keyed() } else { api.post(script) };
            let record = deliver(client.clone(), message).await;
            let found = (record.failure(), record.may_have_acted(), api.count());
            assert_eq!(found, (failure, may_have_acted, requests), "{script}");
        }
    }
}
