//! Response bodies: what is read ahead, and what flows.

use reqwest_resilience::{ErrorKind, RetryBudget, StopReason, Verdict};
use tokio::time::sleep;

use crate::support::*;

fn starts(length: usize) -> Step {
    ok().length(length).chunk(ms(0), pattern(100))
}

fn json() -> Step {
    ok().header("content-type", "application/json")
}

#[tokio::test]
async fn a_small_body_that_is_cut_or_stalls_is_retried() {
    for broken in
        [starts(1000).then_cut(), starts(1000).then_stall(), json().chunk(ms(0), "[1,").then_cut()]
    {
        let api = Api::script([broken, ok().body(pattern(1000))]).listen().await;
        let response = plain(quick().read_timeout(ms(400))).get(&api.url).send().await.unwrap();
        assert!(history(&response).attempts()[0].to_string().starts_with("200 then "));
        assert_eq!((response.bytes().await.unwrap(), api.count()), (pattern(1000).into(), 2));
    }
}

#[tokio::test]
async fn only_a_small_answer_that_the_server_can_repeat_is_retried() {
    for (builder, method, length, attempts) in [
        (quick(), "GET", 256 * 1024, 3),
        (quick(), "GET", 256 * 1024 + 1, 1),
        (quick().read_ahead_limit(0), "GET", 1000, 1),
        (quick().idempotency_keys(true), "POST", 1000, 3),
        (quick(), "POST", 1000, 1),
        (quick(), "DELETE", 1000, 1),
    ] {
        let api = Api::script([starts(length).then_cut()]).listen().await;
        let mut response =
            plain(builder).request(method.parse().unwrap(), &api.url).send().await.unwrap();
        assert_eq!(
            (response.content_length(), api.count()),
            (Some(length as u64), attempts),
            "{method}"
        );
        assert_eq!(response.chunk().await.unwrap().unwrap(), pattern(100));
        assert_eq!(ErrorKind::of(&response.chunk().await.unwrap_err()), ErrorKind::ConnectionLost);
    }
}

#[tokio::test]
async fn a_cut_answer_is_returned_if_no_retry_does_better() {
    let api = Api::script([starts(1000).then_cut(), status(503), closed()]).listen().await;
    let response = plain(quick().idempotency_keys(true)).post(&api.url).send().await.unwrap();
    assert_eq!((ending(&response), api.count()), ((200, StopReason::AttemptsExhausted), 3));
    assert!(response.bytes().await.is_err());
}

#[tokio::test(start_paused = true)]
async fn streams_flow_at_once() {
    for media_type in ["text/event-stream", "application/x-ndjson", "application/octet-stream"] {
        let api = Api::script([ok()
            .header("content-type", media_type)
            .chunk(ms(0), "data: 1\n\n")
            .then_stall()]);
        let mut response = api.client(quick()).get(&api.url).send().await.unwrap();
        assert_eq!(
            (response.chunk().await.unwrap().unwrap(), api.elapsed()),
            ("data: 1\n\n".into(), ms(0))
        );
    }
}

#[tokio::test]
async fn an_event_streams_first_event_arrives_while_the_stream_is_open() {
    let events =
        ok().header("content-type", "text/event-stream").chunk(ms(0), "data: 1\n\n").then_stall();
    let api = Api::script([events]).listen().await;
    let client = plain(
        quick().no_deadline().read_timeout(secs(1000)).classifier_peek(100).classifier(|_| None),
    );
    let first =
        async { client.get(&api.url).send().await.unwrap().chunk().await.unwrap().unwrap() };
    assert_eq!(tokio::time::timeout(secs(20), first).await.unwrap(), "data: 1\n\n");
}

#[tokio::test(start_paused = true)]
async fn json_of_unknown_length_streams_on_when_it_is_slow_or_large() {
    for (first, returns_after) in [(10, 500), (300_000, 0)] {
        let api = Api::script([json().chunk(ms(0), pattern(first)).chunk(secs(5), "end")]);
        let response = api.client(quick()).get(&api.url).send().await.unwrap();
        assert_eq!((api.elapsed(), response.content_length()), (ms(returns_after), None));
        assert_eq!(response.bytes().await.unwrap(), [&pattern(first)[..], b"end"].concat());
    }
}

#[tokio::test(start_paused = true)]
async fn a_classifier_can_see_the_start_of_the_body_and_the_caller_gets_all_of_it() {
    let builder = quick().classifier_peek(12).classifier(|outcome| match outcome.body() {
        b"credit spent" => Some(Verdict::Permanent),
        b"busy, retry:" => Some(Verdict::Transient),
        _ => None,
    });
    let split = |step: Step, start, rest| {
        step.chunk(ms(1), start).chunk(ms(1), rest).chunk(secs(2), " the end")
    };
    let api = Api::script([
        split(ok(), "busy, ", "retry: soon"),
        split(status(429), "credit", " spent;"),
    ]);
    let response = api.client(builder).get(&api.url).send().await.unwrap();
    assert_eq!((ending(&response), api.count()), ((429, StopReason::Permanent), 2));
    assert_eq!(response.text().await.unwrap(), "credit spent; the end");
}

#[tokio::test(start_paused = true)]
async fn without_the_opt_in_a_classifier_sees_no_body() {
    let api = Api::script([ok().body("text")]);
    let builder =
        quick().classifier(|outcome| (!outcome.body().is_empty()).then_some(Verdict::Transient));
    api.client(builder).get(&api.url).send().await.unwrap();
    assert_eq!(api.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_endless_error_body_does_not_hold_the_retry_up() {
    let api = Api::script([status(503).chunk(ms(0), "busy").then_stall(), ok()]);
    api.client(quick()).get(&api.url).send().await.unwrap();
    assert!(api.count() == 2 && api.elapsed() <= ms(20));
}

#[tokio::test(start_paused = true)]
async fn a_response_that_was_partly_drained_is_still_returned_whole() {
    let large = status(503).chunk(ms(1), pattern(100_000)).chunk(ms(1), pattern(100_000));
    let api = Api::script([large]);
    // Both calls wait to retry, and the one token is lost on whichever goes first.
    let responses =
        at_once(&api.client(quick().retry_budget(RetryBudget::new(1, 0.0))), &api.url, 2).await;
    assert_eq!(api.count(), 3);
    for response in responses {
        assert_eq!(response.unwrap().bytes().await.unwrap(), pattern(100_000).repeat(2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_4xx_outranks_a_cut_success_only_for_a_read() {
    for (method, expected) in [("GET", 422), ("POST", 200)] {
        let api = Api::script([json().chunk(ms(0), "{").then_cut(), status(422)]);
        let request =
            api.client(quick().idempotency_keys(true)).request(method.parse().unwrap(), &api.url);
        assert_eq!((request.send().await.unwrap().status().as_u16(), api.count()), (expected, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_body_is_not_retried_against_the_classifiers_or_the_servers_word() {
    let builder =
        quick().classifier(|outcome| (outcome.status()? == 402).then_some(Verdict::Permanent));
    for (head, attempts) in
        [(status(402), 1), (status(404).header("x-should-retry", "false"), 1), (status(404), 3)]
    {
        let api = Api::script([head.header("content-type", "application/json").then_cut()]);
        api.client(builder.clone()).get(&api.url).send().await.unwrap();
        assert_eq!(api.count(), attempts);
    }
}

/// A poll would start its read timeout, as it starts the scripted delay here.
#[tokio::test(start_paused = true)]
async fn a_body_that_is_not_read_ahead_is_not_even_polled() {
    for (method, media_type) in [("POST", "application/json"), ("GET", "text/event-stream")] {
        let answer = ok().header("content-type", media_type).length(2).chunk(ms(400), "ok");
        let api = Api::script([answer]);
        let request = api.client(quick()).request(method.parse().unwrap(), &api.url);
        let response = request.send().await.unwrap();
        sleep(ms(700)).await;
        assert_eq!((response.text().await.unwrap(), api.elapsed()), ("ok".into(), ms(1100)));
    }
}

#[tokio::test]
async fn a_late_reader_of_a_writes_answer_does_not_trip_reqwests_own_read_timeout() {
    let api = Api::script([status(201).length(2).chunk(ms(100), "ok")]).listen().await;
    let client = from_client_builder(quick(), |http| http.read_timeout(secs(2)));
    let response = client.post(&api.url).send().await.unwrap();
    sleep(ms(2200)).await;
    assert_eq!(response.text().await.unwrap(), "ok");
}

#[tokio::test]
async fn a_stall_after_a_burst_of_chunks_times_out_in_any_task() {
    let burst = (0..5000).fold(ok(), |answer, _| answer.chunk(ms(0), "x"));
    let api = Api::script([burst.then_stall()]).listen().await;
    let mut response = ours(quick().idle_timeout(secs(2))).get(&api.url).send().await.unwrap();
    let mut length = 0;
    while length < 5000 {
        length += response.chunk().await.unwrap().unwrap().len();
    }
    let rest = tokio::time::timeout(secs(60), tokio::spawn(response.bytes())).await;
    assert!(rest.expect("the timer wakes the new task").unwrap().unwrap_err().is_timeout());
}
