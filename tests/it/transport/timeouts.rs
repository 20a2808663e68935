//! The connect timeout, the read timeout and the deadline.

use std::time::Duration;

use reqwest_middleware::{ClientBuilder, Error};
use reqwest_resilience::{
    Backoff, CallOptions, ErrorKind, History, RequestBuilderExt, Resilience, StopReason,
};
use tokio::time::sleep;

use crate::support::*;

#[track_caller]
fn assert_timeout(error: &Error, kind: ErrorKind, attempts: usize) {
    assert!(matches!(error, Error::Reqwest(_)) && error.is_timeout(), "{error:?}");
    assert_eq!(
        (ErrorKind::of(error), error.is_connect()),
        (kind, kind == ErrorKind::ConnectTimeout)
    );
    assert_eq!(History::of_error(error).unwrap().attempts().len(), attempts);
}

#[tokio::test]
async fn a_hung_connect_is_a_connect_timeout() {
    let builder = quick().connect_timeout(ms(200)).read_timeout(secs(60)).max_attempts(2);
    let [plain, ours] = both(builder);
    for (client, body) in [
        (&plain, None),
        (&plain, Some(stream([pattern(10)]))),
        (&ours, None),
        (&ours, Some(stream([pattern(10)]))),
        (&ours, Some("in memory".into())),
    ] {
        let server = net::never_handshakes().await;
        let mut request = client.put(server.https()).build().unwrap();
        *request.body_mut() = body;
        let error = client.execute(request).await.unwrap_err();
        assert_timeout(&error, ErrorKind::ConnectTimeout, 2);
        assert!(
            full_text(&error)
                .contains("no connection within 200ms (the middleware's `connect_timeout`)")
        );
        assert!(!History::of_error(&error).unwrap().may_have_acted());
        assert_eq!(server.connections(), 2);
    }
}

#[tokio::test]
async fn the_connect_timeout_can_be_set_for_one_call() {
    for client in both(quick().connect_timeout(secs(60)).max_attempts(1)) {
        let request = client.get(net::never_handshakes().await.https());
        let error =
            request.options(CallOptions::new().connect_timeout(ms(50))).send().await.unwrap_err();
        assert_timeout(&error, ErrorKind::ConnectTimeout, 1);
    }
}

#[tokio::test]
async fn a_plain_client_cannot_see_the_connect_under_a_body_in_memory_and_says_so() {
    let server = net::never_handshakes().await;
    let client = plain(quick().connect_timeout(ms(10)).read_timeout(ms(200)));
    let error = client.post(server.https()).body("in memory").send().await.unwrap_err();
    assert_timeout(&error, ErrorKind::ReadTimeout, 1);
    assert!(full_text(&error).contains("`Resilience::client_builder`"));
}

#[tokio::test]
async fn a_slow_connect_does_not_count_against_the_read_timeout() {
    for is_ours in [false, true] {
        let ((acceptor, root), api) = (net::tls("http/1.1"), Api::script([ok()]));
        let server = net::serve(move |_, socket| {
            let (acceptor, api) = (acceptor.clone(), api.clone());
            async move {
                sleep(ms(1200)).await;
                api.serve(acceptor.accept(socket).await.unwrap()).await;
            }
        });
        let resilience = quick()
            .connect_timeout(secs(20))
            .read_timeout(ms(600))
            .max_attempts(1)
            .build()
            .unwrap();
        let http = if is_ours { resilience.client_builder() } else { http() };
        let http = http.no_proxy().tls_certs_only([root]);
        let client = ClientBuilder::new(http.build().unwrap()).with(resilience).build();
        assert_eq!(client.get(server.await.https()).send().await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_slow_answer_does_not_count_against_the_connect_timeout() {
    for client in both(quick().connect_timeout(ms(400)).max_attempts(1)) {
        let api = Api::script([ok().after(ms(600))]).listen().await;
        for _fresh_then_pooled in 0..2 {
            assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
        }
        assert_eq!(api.connections(), 1);
    }
}

#[tokio::test]
async fn an_attempt_that_gets_a_pooled_connection_while_connecting_is_under_the_read_timeout() {
    let ((acceptor, root), api) =
        (net::tls("http/1.1"), Api::script([ok().after(ms(300)), silence()]));
    let served = api.clone();
    let server = net::serve(move |number, socket| {
        let (acceptor, api) = (acceptor.clone(), served.clone());
        async move {
            sleep(secs(if number == 0 { 0 } else { 1000 })).await;
            api.serve(acceptor.accept(socket).await.unwrap()).await;
        }
    })
    .await;
    let client =
        trusting(root, quick().connect_timeout(secs(100)).read_timeout(secs(1)).max_attempts(1));

    let (first, second) =
        tokio::join!(client.get(server.https()).send(), client.get(server.https()).send());
    assert_timeout(&first.and(second).unwrap_err(), ErrorKind::ReadTimeout, 1);
    assert_eq!((api.count(), api.connections()), (2, 1));
}

#[tokio::test]
async fn silence_is_a_read_timeout_with_and_without_retries() {
    for attempts in [1, 2] {
        for client in both(quick().read_timeout(ms(300)).max_attempts(attempts)) {
            let api = Api::script([silence()]).listen().await;
            let error = client.get(&api.url).send().await.unwrap_err();
            assert_timeout(&error, ErrorKind::ReadTimeout, attempts as usize);
            assert!(
                full_text(&error)
                    .contains("no response within 300ms (the middleware's `read_timeout`)")
            );
            assert_eq!(api.count(), attempts as usize);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_attempts_and_waits() {
    let api = Api::script([silence()]);
    let error = api.client(Resilience::builder()).get(&api.url).send().await.unwrap_err();
    assert_timeout(&error, ErrorKind::Deadline, 3);
    assert_eq!((api.count(), api.elapsed()), (3, secs(30)));
}

#[tokio::test(start_paused = true)]
async fn a_call_without_a_deadline_still_ends() {
    let api = Api::script([silence()]);
    let options = CallOptions::new().no_deadline().read_timeout(secs(20));
    let error = api.client(quick()).get(&api.url).options(options).send().await.unwrap_err();
    assert_timeout(&error, ErrorKind::ReadTimeout, 3);
    assert_eq!(api.elapsed().as_secs(), 60);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_has_passed_sends_nothing() {
    let api = Api::script([ok()]);
    let request = api.client(quick()).post(&api.url).options(CallOptions::new().deadline(ms(0)));
    assert_timeout(&request.send().await.unwrap_err(), ErrorKind::Deadline, 0);
    assert_eq!(api.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_body_times_out_and_explains_itself() {
    let api = Api::script([ok().chunk(ms(0), "start").then_stall()]);
    let mut response = api.client(quick()).get(&api.url).send().await.unwrap();
    assert_eq!(response.chunk().await.unwrap().unwrap(), "start");
    let error = response.chunk().await.unwrap_err();
    assert_timeout(&error.into(), ErrorKind::ReadTimeout, 1);
    assert_eq!(api.elapsed(), secs(10));
}

fn trickle() -> Step {
    (0..10).fold(ok(), |step, _| step.chunk(secs(9), "x"))
}

#[tokio::test(start_paused = true)]
async fn neither_a_slow_body_nor_a_slow_reader_is_cut() {
    let api = Api::script([trickle()]);
    let mut response = api.client(quick()).get(&api.url).send().await.unwrap();
    response.chunk().await.unwrap();
    sleep(secs(100)).await;
    assert_eq!(response.text().await.unwrap().len(), 9);
}

#[tokio::test(start_paused = true)]
async fn a_total_timeout_covers_the_body() {
    let total = CallOptions::new().total_timeout(secs(40));
    for way in 0..3 {
        let api = Api::script([trickle()]);
        let request = match way {
            0 => api.client(quick().total_timeout(secs(40))).get(&api.url),
            1 => api.client(quick()).get(&api.url).options(total.clone()),
            _ => api.client(quick()).get(&api.url).timeout(secs(40)),
        };
        let error = request.send().await.unwrap().text().await.unwrap_err();
        assert_timeout(&error.into(), ErrorKind::Deadline, 1);
        assert_eq!(api.elapsed(), secs(40));
    }
}

#[tokio::test(start_paused = true)]
async fn the_requests_own_timeout_lifts_only_a_default_read_timeout() {
    let api = Api::script([ok().after(secs(50))]);
    api.client(quick()).get(&api.url).timeout(secs(60)).send().await.unwrap();
    assert_eq!(api.count(), 1);

    let error = api
        .client(quick().read_timeout(secs(10)))
        .get(&api.url)
        .timeout(secs(60))
        .send()
        .await
        .unwrap_err();
    assert_timeout(&error, ErrorKind::ReadTimeout, 3);
}

#[tokio::test]
async fn the_requests_own_timeout_is_the_whole_calls_and_replaces_the_clients() {
    let api = Api::script([ok().after(ms(300)), silence()]).listen().await;
    let client = from_client_builder(quick(), |http| http.timeout(ms(50)));
    client.get(&api.url).timeout(secs(20)).send().await.unwrap();

    let error = client.get(&api.url).timeout(ms(400)).send().await.unwrap_err();
    assert_timeout(&error, ErrorKind::Deadline, 1);
    assert_eq!(
        (History::of_error(&error).unwrap().stop_reason(), api.count()),
        (StopReason::Deadline, 2)
    );
}

#[tokio::test]
async fn the_largest_durations_do_not_overflow() {
    let most = Duration::MAX;
    let builder =
        quick().connect_timeout(most).read_timeout(most).deadline(most).total_timeout(most);
    for client in both(
        builder.max_retry_after(most).max_attempts(u32::MAX).backoff(Backoff::schedule([most])),
    ) {
        let api = Api::script([status(503).chunk(ms(5), "busy")]).listen().await;
        let response = client.put(&api.url).body(pattern(1 << 20)).send().await.unwrap();
        assert_eq!(ending(&response), (503, StopReason::Deadline));
        assert_eq!(response.text().await.unwrap(), "busy");
    }
}
