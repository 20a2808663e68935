//! A POST's stream, such as a model's answer.

use reqwest_resilience::{
    Backoff, CallOptions, Operation, RequestBuilderExt, ResilienceBuilder, Scope,
};

use super::*;
use crate::support::regions::{regions, route};

const DELIVERED: &str = "events were already delivered, so it is not asked for again";
const NOT_ALLOWED: &str =
    "failed (connection_lost); it may not be sent again (`repeat`, `read_only`, `body_factory`)";
const NO_ATTEMPT: &str = "failed (connection_lost); no attempt is left (`max_attempts`)";

fn post(api: &Api, builder: ResilienceBuilder) -> RequestBuilder {
    api.client(builder.api(regions())).post(URL).body("prompt")
}

fn ask(api: &Api) -> RequestBuilder {
    post(api, Resilience::builder()).options(CallOptions::new().read_only())
}

#[tokio::test(start_paused = true)]
async fn it_is_never_asked_for_again_after_an_event_or_a_clean_end() {
    let cut = format!("failed (connection_lost); {DELIVERED}");
    let unfinished = format!("ended in the middle of an event; {DELIVERED}");
    for (step, expected) in [
        (sse(""), &[][..]),
        (sse("data: a\n\n"), &["a"]),
        (sse("data: a\n\n").then_cut(), &["a", &cut]),
        (numbered([1]).then_cut(), &["1", &cut]),
        (sse("data: a\n\ndata: b"), &["a", &unfinished]),
    ] {
        let api = Api::script([step]);
        assert_eq!(read(ask(&api)).await, expected);
        assert_eq!(api.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_break_before_any_event_is_asked_again_elsewhere() {
    let api = Api::script([sse("id: 1\n\n").then_cut(), sse("data: ha"), sse("data: a\n\n")]);
    assert_eq!(read(ask(&api)).await, ["a"]);
    assert_eq!(route(&api), "abc");
    assert_eq!(api.headers("last-event-id"), ["-"; 3]);
    assert_eq!(api.seen()[2].body, "prompt");
}

#[tokio::test(start_paused = true)]
async fn all_its_requests_share_one_count_of_attempts() {
    let cut = || sse("").chunk(secs(5), "").then_cut();
    for (steps, error) in [
        (vec![cut()], NO_ATTEMPT),
        (vec![status(502), status(502), cut()], NO_ATTEMPT),
        (vec![cut(), status(502)], "was answered with 502 Bad Gateway (see `into_response`)"),
    ] {
        let api = Api::script(steps);
        assert_eq!(read(ask(&api)).await, [error]);
        assert_eq!(api.count(), 3);
    }
    let api = Api::script([cut()]);
    assert_eq!(Scope::new().no_retries().run(read(ask(&api))).await, [NO_ATTEMPT]);
    assert_eq!(api.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_write_without_a_key_or_with_a_streamed_body_is_sent_once() {
    let api = Api::script([sse("").then_cut()]);
    assert_eq!(read(post(&api, Resilience::builder())).await, [NOT_ALLOWED]);
    assert_eq!(read(ask(&api).body(stream([b"prompt".to_vec()]))).await, [NOT_ALLOWED]);
    assert_eq!(api.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_keyed_write_goes_to_the_same_endpoint_with_the_same_key() {
    let api = Api::script([sse("").then_cut(), sse("").then_cut(), sse("data: a\n\n")]);
    assert_eq!(read(post(&api, Resilience::builder().idempotency_keys(true))).await, ["a"]);
    assert_eq!(route(&api), "aaa");
    let keys = api.headers("idempotency-key");
    assert_ne!(keys[0], "-");
    assert_eq!(keys, [keys[0].as_str(); 3]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_saw_the_break_and_gave_up_is_not_made_again() {
    let api = Api::script([sse("").then_cut()]);
    let builder = Resilience::builder().classifier(|_| None).classifier_peek(1024);
    let builder = builder.backoff(Backoff::schedule([secs(9); 2])).deadline(secs(5));
    let request = api.client(builder).post(URL).options(CallOptions::new().read_only());
    assert_eq!(read(request).await, ["failed (connection_lost)"]);
    assert_eq!(api.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn its_attempts_do_not_multiply_with_an_operations() {
    let api = Api::script([sse("").then_cut()]);
    let first = || async { Events::new(ask(&api)).into_stream().next().await.unwrap() };
    assert_eq!(show(Operation::new().max_attempts(5).run(first).await), NO_ATTEMPT);
    assert_eq!(api.count(), 5);
}
