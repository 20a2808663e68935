//! Only the server's silence counts against the server, and no delay of our own.

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use reqwest_resilience::{
    CircuitBreaker, CircuitState, ErrorKind, RateLimit, Resilience, ResilienceBuilder, Verdict,
};
use tokio::time::{advance, pause, resume, sleep};

use crate::support::*;

/// Stops the process for `time`, once it `is_ready`. Every timer that falls due fires at once, and
/// the answers that they release have yet to cross the socket.
async fn freeze(time: Duration, is_ready: impl Fn() -> bool) {
    while !is_ready() {
        sleep(ms(10)).await;
    }
    sleep(ms(100)).await;
    pause();
    advance(time).await;
    resume();
}

fn once() -> ResilienceBuilder {
    Resilience::builder().max_attempts(1)
}

#[tokio::test]
async fn answers_that_arrive_during_a_freeze_are_read() {
    // The second goes past the default deadline too.
    for frozen in [12, 100] {
        for client in both(once()) {
            let api = Api::script([ok().after(secs(9))]).listen().await;
            let calls = join_all((0..10).map(|_| client.post(&api.url).body("pay").send()));
            let (results, ()) = tokio::join!(calls, freeze(secs(frozen), || api.count() == 10));
            assert_eq!(results.iter().flatten().count(), 10, "{results:?}");
        }
    }
}

#[tokio::test]
async fn a_deadline_that_the_user_set_has_no_grace() {
    let api = Api::script([ok().after(secs(9))]).listen().await;
    let call = ours(once().deadline(secs(30))).get(&api.url).send();
    let (result, ()) = tokio::join!(call, freeze(secs(40), || api.count() == 1));
    assert_eq!(ErrorKind::of(&result.unwrap_err()), ErrorKind::Deadline);
}

#[tokio::test]
async fn a_handshake_goes_on_after_a_freeze() {
    for is_ours in [false, true] {
        let ((acceptor, root), api) = (net::tls("http/1.1"), Api::script([ok()]));
        let server = net::serve(move |_, socket| {
            let (acceptor, api) = (acceptor.clone(), api.clone());
            async move {
                sleep(secs(9)).await;
                api.serve(acceptor.accept(socket).await.unwrap()).await;
            }
        })
        .await;
        let resilience = once().connect_timeout(secs(10)).build().unwrap();
        let http = if is_ours { resilience.client_builder() } else { http() };
        let http = http.no_proxy().tls_certs_only([root]).build().unwrap();
        let client = reqwest_middleware::ClientBuilder::new(http).with(resilience).build();
        let call = client.get(server.https()).send();
        let (result, ()) = tokio::join!(call, freeze(secs(15), || server.connections() == 1));
        assert_eq!(result.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_body_goes_on_after_a_freeze() {
    let api = Api::script([ok().chunk(ms(0), "a").chunk(secs(9), "b")]).listen().await;
    let response = ours(once()).get(&api.url).send().await.unwrap();
    let (text, ()) = tokio::join!(response.text(), freeze(secs(12), || true));
    assert_eq!(text.unwrap(), "ab");
}

#[tokio::test]
async fn a_classifier_still_sees_the_body_after_a_freeze() {
    let busy = ok().length(4).chunk(ms(0), "bu").chunk(secs(9), "sy");
    let api = Api::script([busy, ok().body("done")]).listen().await;
    let builder = quick()
        .classifier_peek(100)
        .classifier(|outcome| (outcome.body() == b"busy").then_some(Verdict::Transient));
    let call = ours(builder).get(&api.url).send();
    let (result, ()) = tokio::join!(call, freeze(secs(100), || api.count() == 1));
    assert_eq!(result.unwrap().text().await.unwrap(), "done");
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_gets_one_more_timeout_at_most() {
    let api = Api::script([silence()]);
    let mut call = pin!(api.client(once().no_deadline()).get(&api.url).send());
    let mut polls = 0;
    // Every poll is late.
    let error = loop {
        match call.as_mut().now_or_never() {
            Some(result) => break result.unwrap_err(),
            None => sleep(secs(20)).await,
        }
        polls += 1;
    };
    assert_eq!((ErrorKind::of(&error), polls), (ErrorKind::ReadTimeout, 15));

    let api = Api::script([silence()]);
    let mut call = pin!(api.client(once()).get(&api.url).send());
    assert!(call.as_mut().now_or_never().is_none());
    sleep(secs(100)).await;
    assert_eq!(ErrorKind::of(&call.await.unwrap_err()), ErrorKind::ReadTimeout);
    assert_eq!(api.elapsed(), secs(105));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_not_polled_past_the_default_deadline_still_gets_its_retry() {
    // It is left in its attempt, and in its backoff.
    for first in [status(503).after(secs(1)), status(503)] {
        let api = Api::script([first, ok()]);
        let mut call = pin!(api.client(Resilience::builder()).get(&api.url).send());
        assert!(call.as_mut().now_or_never().is_none());
        sleep(secs(100)).await;
        assert_eq!(call.await.unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_not_polled_past_the_default_deadline_still_leaves_its_queue() {
    let api = Api::script([ok()]);
    let client = api.client(Resilience::builder().rate_limit(RateLimit::per_second(1)));
    client.get(&api.url).send().await.unwrap();
    let mut call = pin!(client.get(&api.url).send());
    assert!(call.as_mut().now_or_never().is_none());
    sleep(secs(100)).await;
    assert_eq!(call.await.unwrap().status(), 200);
}

/// Gives a byte after each of these `gaps`, in seconds.
fn source(gaps: &'static [u64]) -> reqwest::Body {
    let bytes = futures_util::stream::iter(gaps).then(|&gap| sleep(secs(gap)));
    reqwest::Body::wrap_stream(bytes.map(|()| Ok::<_, io::Error>("x")))
}

#[tokio::test(start_paused = true)]
async fn an_upload_may_wait_for_its_source() {
    let api = Api::script([ok().after(secs(9))]);
    api.client(once()).put(&api.url).body(source(&[25; 10])).send().await.unwrap();
    assert_eq!(api.seen()[0].body.len(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_source_that_stalls_ends_the_call_and_the_server_is_not_blamed() {
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    for (builder, end, text) in [
        (quick(), 20 + 30, "body stream gave nothing for 30s"),
        (quick().no_deadline(), 20 + 300, "body stream gave nothing for 300s"),
        (quick().deadline(secs(1000)), 1000, "took longer than 1000s"),
    ] {
        let resilience = builder.circuit_breaker(breaker.clone()).build().unwrap();
        let api = Api::script([ok()]);
        let request = api.client_with(&resilience).put(&api.url).body(source(&[20, 9999]));
        let error = request.send().await.unwrap_err();
        assert_eq!((ErrorKind::of(&error), api.elapsed()), (ErrorKind::Deadline, secs(end)));
        assert!(full_text(&error).contains(text), "{error:?}");
        assert_eq!(resilience.circuit_state(&api.url.parse().unwrap()), CircuitState::Closed);
    }
}

#[tokio::test]
async fn a_response_may_wait_for_the_source_of_its_request() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let server = net::serve(|_, mut socket| async move {
        net::read_head(&mut socket).await;
        socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n").await.unwrap();
        while socket.read_u8().await.unwrap() != b'0' {}
        socket.read_exact(&mut [0; 4]).await.unwrap();
        socket.write_all(b"done").await.unwrap();
    })
    .await;
    let request = ours(once()).post(server.http()).body(source(&[0, 60]));
    let mut text = pin!(request.send().await.unwrap().text());
    sleep(ms(100)).await;
    pause();
    assert!(tokio::time::timeout(ms(59_000), &mut text).await.is_err());
    resume();
    assert_eq!(text.await.unwrap(), "done");
}
