//! What a classifier sees of a stream, and of a body that comes slowly.

use std::sync::{Arc, Mutex};

use reqwest_resilience::{Outcome, Resilience, ResilienceBuilder, Verdict};

use crate::support::*;

const ERROR: &str = "event: error\ndata: overloaded\n\n";
const START: &str = "event: start\ndata: {}\n\n";
const CONTENT: &str = "data: content\n\n";

fn typed(media_type: &str) -> Step {
    ok().header("content-type", media_type)
}

fn events() -> Step {
    typed("text/event-stream")
}

fn shows(outcome: &Outcome<'_>, word: &str) -> bool {
    String::from_utf8_lossy(outcome.body()).contains(word)
}

fn peeking(classifier: fn(&Outcome<'_>) -> Option<Verdict>) -> ResilienceBuilder {
    Resilience::builder().classifier_peek(1024).classifier(classifier)
}

fn until_content(outcome: &Outcome<'_>) -> Option<Verdict> {
    match outcome.status()?.as_u16() {
        200 if shows(outcome, "content") => None,
        200 if shows(outcome, "overloaded") || outcome.has_whole_body() => Some(Verdict::Transient),
        200 => Some(Verdict::ReadMore),
        _ => None,
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_in_the_first_message_of_a_stream_is_retried() {
    for fault in [
        events().body(ERROR),
        events().chunk(secs(9), ERROR).then_stall(),
        events()
            .body(": waiting\n\n")
            .chunk(secs(1), &ERROR[..20])
            .chunk(secs(1), &ERROR[20..])
            .then_stall(),
        events().chunk(secs(1), ERROR.replace('\n', "\r\n")).then_stall(),
        events().chunk(secs(1), "data: half").then_cut(),
        typed("application/x-ndjson")
            .chunk(secs(2), "{\"over")
            .chunk(secs(2), "overloaded\"}\n")
            .then_stall(),
    ] {
        let api = Api::script([fault.clone(), events().chunk(secs(1), CONTENT)]);
        let builder = peeking(|outcome| shows(outcome, "overloaded").then_some(Verdict::Transient));
        let response = api.client(builder).get(&api.url).send().await.unwrap();
        assert_eq!(response.text().await.unwrap(), CONTENT, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_returns_at_the_first_event_or_after_the_read_timeout() {
    for (first_event, returned) in [(secs(2), secs(2)), (secs(15), secs(10))] {
        let api = Api::script([events().chunk(first_event, START).chunk(secs(60), CONTENT)]);
        let response = api.client(peeking(|_| None)).get(&api.url).send().await.unwrap();
        assert_eq!(api.elapsed(), returned);
        assert_eq!(response.text().await.unwrap(), [START, CONTENT].concat());
        assert_eq!(api.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_silent_for_the_users_read_timeout_is_retried() {
    for fault in [events().then_stall(), events().chunk(secs(1), START).then_stall()] {
        let api = Api::script([fault, events().body(CONTENT)]);
        let client = api.client(peeking(until_content).read_timeout(secs(60)));
        assert_eq!(client.get(&api.url).send().await.unwrap().text().await.unwrap(), CONTENT);
    }
}

#[tokio::test(start_paused = true)]
async fn a_classifier_can_read_on_until_there_is_content() {
    let started = || events().chunk(secs(1), START).chunk(secs(5), START);
    for fault in [started().chunk(secs(5), ERROR).then_stall(), started().then_cut(), started()] {
        let api = Api::script([fault, events().body(START).chunk(secs(1), CONTENT).then_cut()]);
        let mut response = api.client(peeking(until_content)).get(&api.url).send().await.unwrap();
        assert_eq!(response.chunk().await.unwrap().unwrap(), START);
        assert_eq!(response.chunk().await.unwrap().unwrap(), CONTENT);
        response.chunk().await.unwrap_err();
        assert_eq!(api.count(), 2);
    }
}

#[tokio::test]
async fn a_stall_after_a_burst_of_events_is_retried() {
    let burst = (0..30).fold(events(), |answer, _| answer.chunk(ms(0), START));
    let api = Api::script([burst.then_stall(), events().body(CONTENT)]).listen().await;
    let response = ours(peeking(until_content).read_timeout(secs(2))).get(&api.url).send().await;
    assert_eq!(response.unwrap().text().await.unwrap(), CONTENT);
}

#[tokio::test(start_paused = true)]
async fn a_break_while_it_reads_on_is_retried_for_a_write_that_may_repeat() {
    let api = Api::script([events().body(START).then_cut(), events().body(CONTENT)]);
    let response = api.client(peeking(until_content)).put(&api.url).send().await.unwrap();
    assert_eq!(response.text().await.unwrap(), CONTENT);
}

#[tokio::test(start_paused = true)]
async fn a_write_without_a_key_is_not_resent_for_what_its_stream_says() {
    for fault in [events().body(ERROR), events().body(START).then_cut()] {
        let api = Api::script([fault]);
        let response = api.client(peeking(until_content)).post(&api.url).send().await.unwrap();
        assert!(history(&response).may_have_acted());
        assert_eq!(api.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn reading_more_ends_at_the_limit_of_the_peek_and_at_the_deadline() {
    for (gap, seconds) in [(ms(100), 4), (secs(5), 30)] {
        let api = Api::script([(0..100).fold(events(), |answer, _| answer.chunk(gap, START))]);
        let response = api.client(peeking(until_content)).get(&api.url).send().await.unwrap();
        assert_eq!(api.elapsed().as_secs(), seconds);
        assert_eq!(response.text().await.unwrap(), START.repeat(100));
    }
}

#[tokio::test(start_paused = true)]
async fn the_outcome_tells_whether_it_has_the_whole_body() {
    let json = || typed("application/json");
    for (answer, peek, expected) in [
        (json().body("{}"), 2, ("{}", true)),
        (json().body("{}"), 1, ("{", false)),
        (json().body("{}"), 0, ("", false)),
        (status(204), 0, ("", true)),
        (json().body("{").chunk(ms(400), "}"), 100, ("{}", true)),
        (json().body("{").chunk(ms(700), "}"), 100, ("{", false)),
        (json().body("{").then_cut(), 100, ("{", false)),
        (json().body("{}").trailer("grpc-status", "0"), 100, ("{}", true)),
        (closed(), 100, ("", false)),
    ] {
        let (api, seen) = (Api::script([answer]), Arc::new(Mutex::new(Vec::new())));
        let by_hook = Arc::clone(&seen);
        let builder = quick().max_attempts(1).classifier_peek(peek).classifier(move |outcome| {
            by_hook.lock().unwrap().push((outcome.body().to_vec(), outcome.has_whole_body()));
            None
        });
        let _ = api.client(builder).get(&api.url).send().await;
        assert_eq!(*seen.lock().unwrap(), [(expected.0.into(), expected.1)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_pauses_before_its_errors_can_be_judged_whole() {
    let slow = typed("application/json").body(r#"{"data":null,"#).chunk(ms(700), r#""errors":[]}"#);
    let api = Api::script([slow, ok().body("{}")]);
    let client = api.client(peeking(|outcome| match outcome.has_whole_body() {
        true => shows(outcome, "errors").then_some(Verdict::Transient),
        false => Some(Verdict::ReadMore),
    }));
    assert_eq!(client.get(&api.url).send().await.unwrap().text().await.unwrap(), "{}");
}

#[tokio::test(start_paused = true)]
async fn the_usual_rules_decide_if_the_classifier_never_does() {
    for peek in [0, 100] {
        let api = Api::script([closed(), status(503).body("busy"), status(404)]);
        let builder = quick().classifier_peek(peek).classifier(|_| Some(Verdict::ReadMore));
        assert_eq!(
            history_of(api.client(builder).get(&api.url)).await.to_string(),
            "3 attempts (connection_lost, 503, 404); stopped: permanent (see `classifier`)"
        );
    }
}
