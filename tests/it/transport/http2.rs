//! Streams that an HTTP/2 server refuses, resets or keeps waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::future::join_all;
use h2::Reason;
use h2::server::SendResponse;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{
    CircuitBreaker, Concurrency, ErrorKind, Repeat, ResilienceBuilder, Verdict,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

/// Serves HTTP/2 without TLS, two streams at a time. `answer` gets each request's number from 0.
async fn serve(
    answer: impl Fn(usize, SendResponse<Bytes>) + Send + Sync + 'static,
) -> (String, Arc<AtomicUsize>) {
    let (requests, answer) = (Arc::new(AtomicUsize::new(0)), Arc::new(answer));
    let counter = Arc::clone(&requests);
    let server = net::serve(move |_, socket| {
        let (counter, answer) = (Arc::clone(&counter), Arc::clone(&answer));
        async move {
            let mut connection = h2::server::Builder::new()
                .max_concurrent_streams(2)
                .handshake(socket)
                .await
                .unwrap();
            while let Some(Ok((request, respond))) = connection.accept().await {
                tokio::spawn(async {
                    let mut body = request.into_body();
                    while body.data().await.is_some_and(|data| data.is_ok()) {}
                });
                answer(counter.fetch_add(1, SeqCst), respond);
            }
        }
    });
    (server.await.http(), requests)
}

fn respond(mut stream: SendResponse<Bytes>, status: u16) {
    let head = http::Response::builder().status(status).header("location", "/next");
    // The client may have gone.
    let _ = stream.send_response(head.body(()).unwrap(), true);
}

const BODIES: [fn() -> reqwest::Body; 3] = [|| "".into(), || "pay".into(), || stream([pattern(9)])];

async fn refusing_twice() -> (String, Arc<AtomicUsize>) {
    serve(|number, mut stream| match number {
        0 | 1 => stream.send_reset(Reason::REFUSED_STREAM),
        _ => respond(stream, 200),
    })
    .await
}

/// The user's own client, and one from `client_builder`.
fn clients(builder: ResilienceBuilder) -> [ClientWithMiddleware; 2] {
    let own = ClientBuilder::new(http().http2_prior_knowledge().build().unwrap());
    let own = own.with(builder.clone().build().unwrap()).build();
    [own, from_client_builder(builder, |http| http.http2_prior_knowledge())]
}

#[tokio::test]
async fn a_refused_request_that_is_safe_to_resend_goes_again_at_once_whatever_its_body() {
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    for body in BODIES {
        for client in clients(quick().max_attempts(1).circuit_breaker(breaker.clone())) {
            let (url, requests) = refusing_twice().await;
            assert_eq!(client.put(url).body(body()).send().await.unwrap().status(), 200);
            assert_eq!(requests.load(SeqCst), 3);
        }
    }
}

#[tokio::test]
async fn a_refused_stream_is_no_proof() {
    let [_, ours] = clients(quick());
    let [_, if_rejected] = clients(quick().repeat(Repeat::IfRejected));
    let strict = clients(quick().strict_rejections(true));
    let never = clients(quick().repeat(Repeat::Never));
    for client in [ours, if_rejected].iter().chain(&strict).chain(&never) {
        for body in BODIES {
            let (url, requests) = refusing_twice().await;
            let history = history_of(client.post(url).body(body())).await;
            assert_eq!((requests.load(SeqCst), history.may_have_acted()), (1, true));
        }
    }
    for client in never {
        let (url, requests) = refusing_twice().await;
        client.get(url).send().await.unwrap_err();
        assert_eq!(requests.load(SeqCst), 1);
    }
}

#[tokio::test]
async fn a_failure_too_shows_that_a_resilience_has_clients_of_both_kinds() {
    let resilience = quick().repeat(Repeat::Never).build().unwrap();
    let _ours = resilience.client_builder();
    let own = ClientBuilder::new(http().http2_prior_knowledge().build().unwrap());
    let (own, (nowhere, _port)) = (own.with(resilience).build(), net::refusing());
    own.get(nowhere).send().await.unwrap_err();
    let (url, requests) = refusing_twice().await;
    own.post(url).body("pay").send().await.unwrap_err();
    assert_eq!(requests.load(SeqCst), 1);
}

/// The README names this limit. If reqwest mends it, that can go.
#[tokio::test]
async fn on_the_users_client_reqwest_itself_resends_a_refused_body_that_it_can_clone() {
    let ([own, _], (url, requests)) = (clients(quick()), refusing_twice().await);
    assert_eq!(history_of(own.post(url).body("pay")).await.attempts().len(), 1);
    assert_eq!(requests.load(SeqCst), 3);
}

#[tokio::test]
async fn a_burst_on_a_new_connection_passes_the_servers_limit_on_streams_if_it_may_be_resent() {
    let trusting = quick().repeat(Repeat::IfRejected).classifier(|outcome| {
        full_text(outcome.error()?).contains("REFUSED_STREAM").then_some(Verdict::Rejected)
    });
    for client in clients(quick().idempotency_keys(true)).into_iter().chain(clients(trusting)) {
        let (url, requests) = serve(|_, stream| respond(stream, 200)).await;
        let results = join_all((0..30).map(|_| client.post(&url).body("pay").send())).await;
        assert_eq!((results.iter().flatten().count(), requests.load(SeqCst)), (30, 30));
    }
}

#[tokio::test]
async fn a_refusal_after_a_redirect_does_not_resend_the_post() {
    for (client, expected) in clients(quick().repeat(Repeat::IfRejected)).into_iter().zip([4, 1]) {
        let (url, requests) = serve(|number, mut stream| match number {
            0 => respond(stream, 303),
            _ => stream.send_reset(Reason::REFUSED_STREAM),
        })
        .await;
        let history = history_of(client.post(url)).await;
        assert_eq!((history.attempts().len(), history.may_have_acted()), (1, true));
        assert_eq!(requests.load(SeqCst), expected, "the POST, and any GETs of reqwest's");
    }
}

#[tokio::test]
async fn a_refusal_after_a_redirect_does_not_resend_a_get_that_writes() {
    for client in clients(quick().repeat(Repeat::Never)) {
        let (url, _) = serve(|number, mut stream| match number {
            0 => respond(stream, 302),
            _ => stream.send_reset(Reason::REFUSED_STREAM),
        })
        .await;
        let history = history_of(client.get(url)).await;
        assert_eq!((history.attempts().len(), history.may_have_acted()), (1, true));
    }
}

#[tokio::test]
async fn a_304_may_state_a_length_without_a_body() {
    let (url, _) = serve(|_, mut stream| {
        let head = http::Response::builder().status(304).header("content-length", 1234);
        stream.send_response(head.body(()).unwrap(), true).unwrap();
    })
    .await;
    let [_, client] = clients(quick());
    assert_eq!(history_of(client.get(url)).await.to_string(), "1 attempt (304); stopped: success");
}

#[tokio::test]
async fn a_server_that_never_frees_a_stream_ends_in_a_read_timeout() {
    let server = net::serve(|_, socket| async move {
        let mut builder = h2::server::Builder::new();
        let mut connection =
            builder.max_concurrent_streams(0).handshake::<_, Bytes>(socket).await.unwrap();
        while connection.accept().await.is_some() {}
    })
    .await;
    let [_, client] = clients(quick().read_timeout(ms(200)).no_deadline().max_attempts(1));
    let error = client.put(server.http()).body(stream([pattern(9)])).send().await.unwrap_err();
    assert!(
        full_text(&error).contains("no response within 800ms (the middleware's `read_timeout`)"),
        "{error:?}"
    );
}

#[tokio::test]
async fn a_post_beyond_a_graceful_goaway_is_resent_on_a_new_connection() {
    // An empty SETTINGS frame, and then a GOAWAY that accepts no stream.
    const GOAWAY: &[u8] =
        &[0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    for client in clients(quick()).into_iter().chain(clients(quick().strict_rejections(true))) {
        let server = net::serve(|number, mut socket| async move {
            if number == 0 {
                tokio::time::sleep(ms(100)).await;
                socket.write_all(GOAWAY).await.unwrap();
                return drop(socket.read_to_end(&mut Vec::new()).await);
            }
            let mut connection = h2::server::handshake(socket).await.unwrap();
            while let Some(Ok((_, stream))) = connection.accept().await {
                respond(stream, 200);
            }
        })
        .await;
        assert_eq!(client.post(server.http()).send().await.unwrap().status(), 200);
        assert_eq!(server.connections(), 2);
    }
}

#[tokio::test]
async fn a_failure_that_http2_itself_causes_is_final() {
    let [_, client] = clients(quick());
    let (demands_http1, _) =
        serve(|_, mut stream| stream.send_reset(Reason::HTTP_1_1_REQUIRED)).await;
    let speaks_http1 = net::serve(|_, mut socket| async move {
        tokio::time::sleep(ms(100)).await;
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        drop(socket.read_to_end(&mut Vec::new()).await);
    });
    for (url, kind) in [
        (demands_http1, ErrorKind::InvalidRequest),
        (speaks_http1.await.http(), ErrorKind::InvalidResponse),
    ] {
        let history = history_of(client.get(url)).await;
        assert_eq!(
            Vec::from_iter(history.attempts().iter().map(|it| it.error_kind())),
            [Some(kind)]
        );
    }
}

#[tokio::test]
async fn a_body_that_is_reset_without_an_error_is_not_whole() {
    let (url, _) = serve(|_, mut stream| {
        let mut body = stream.send_response(http::Response::new(()), false).unwrap();
        body.send_data("half".into(), false).unwrap();
        tokio::spawn(async move {
            tokio::time::sleep(ms(50)).await;
            body.send_reset(Reason::NO_ERROR);
        });
    })
    .await;
    let [_, client] = clients(quick());
    let error = client.get(url).send().await.unwrap().bytes().await.unwrap_err();
    assert_eq!(ErrorKind::of(&error), ErrorKind::ConnectionLost);
}

/// How many of 30 POSTs succeed, when the server takes 3 s for all and the read timeout is 1.5 s.
async fn successes_at_two_streams(
    builder: ResilienceBuilder,
    body: fn() -> reqwest::Body,
) -> usize {
    let (url, _) = serve(|_, stream| {
        tokio::spawn(async {
            tokio::time::sleep(ms(200)).await;
            respond(stream, 200);
        });
    })
    .await;
    let [_, client] = clients(builder.read_timeout(ms(1500)));
    // The first call learns the server's limit.
    client.get(&url).send().await.unwrap();
    join_all((0..30).map(|_| client.post(&url).body(body()).send())).await.iter().flatten().count()
}

#[tokio::test]
async fn the_wait_for_a_stream_is_no_read_timeout_if_it_can_be_seen_or_is_in_our_queue() {
    let capped = quick().concurrency(Concurrency::fixed(2));
    let (streamed, queued, unseen) = tokio::join!(
        successes_at_two_streams(quick(), || stream([pattern(9)])),
        successes_at_two_streams(capped, || "pay".into()),
        successes_at_two_streams(quick(), || "pay".into()),
    );
    assert_eq!((streamed, queued), (30, 30));
    assert!(unseen < 30, "the server does hold the calls up");
}
