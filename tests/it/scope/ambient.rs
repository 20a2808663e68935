//! Ambient settings.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use reqwest_resilience::{CallOptions, ErrorKind, Repeat, RequestBuilderExt, Scope};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn calls_share_the_scopes_deadline() {
    let api = Api::script([ok().after(secs(2))]);
    let client = api.client(quick());
    let calls = async {
        let mut kinds = Vec::new();
        for _ in 0..4 {
            let result =
                client.get(&api.url).options(CallOptions::new().no_deadline()).send().await;
            kinds.push(result.err().map(|error| ErrorKind::of(&error)));
        }
        kinds
    };
    let late = Some(ErrorKind::Deadline);
    assert_eq!(Scope::new().deadline(secs(5)).run(calls).await, [None, None, late, late]);
    assert_eq!((api.count(), api.elapsed()), (3, secs(5)));
}

#[tokio::test(start_paused = true)]
async fn a_nested_scope_can_only_tighten_the_deadline() {
    for (outer, inner) in [(2, 8), (8, 2)] {
        let api = Api::script([silence()]);
        let call = Scope::new().deadline(secs(inner)).run(api.client(quick()).get(&api.url).send());
        assert!(Scope::new().deadline(secs(outer)).run(call).await.unwrap_err().is_timeout());
        assert_eq!(api.elapsed(), secs(2));
    }
}

#[tokio::test(start_paused = true)]
async fn options_come_from_the_call_then_the_scopes_then_the_builder() {
    let attempts =
        |n: Option<u32>| n.into_iter().fold(CallOptions::new(), CallOptions::max_attempts);
    for (outer, inner, call, expected) in [
        (None, None, None, 2),
        (Some(3), None, None, 3),
        (Some(3), Some(4), None, 4),
        (Some(3), Some(4), Some(5), 5),
    ] {
        let api = Api::script([status(503)]);
        let call = api.client(quick().max_attempts(2)).get(&api.url).options(attempts(call)).send();
        Scope::new()
            .options(attempts(outer))
            .run(Scope::new().options(attempts(inner)).run(call))
            .await
            .unwrap();
        assert_eq!(api.count(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_scope_can_forbid_resends_but_never_allow_them() {
    let (always, never) =
        (CallOptions::new().repeat(Repeat::Always), CallOptions::new().repeat(Repeat::Never));
    for (scope, call) in [
        (Scope::new().no_retries(), always.clone().max_attempts(9)),
        (Scope::new().options(never), always.clone()),
        (Scope::new().options(always.clone().read_only().idempotency_key("k")), CallOptions::new()),
    ] {
        let api = Api::script([status(503)]);
        let call = api.client(quick()).post(&api.url).options(call).send();
        scope.run(Scope::new().options(always.clone()).run(call)).await.unwrap();
        assert_eq!(api.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spawned_task_is_outside_the_scope_unless_handed_it() {
    let api = Api::script([status(503)]);
    let client = api.client(quick());
    let spawning = async {
        tokio::spawn(client.get(&api.url).send()).await.unwrap().unwrap();
        assert_eq!(api.count(), 3);
        tokio::spawn(Scope::current().run(client.get(&api.url).send())).await.unwrap().unwrap();
    };
    Scope::new().no_retries().run(spawning).await;
    assert_eq!(api.count(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_scope_does_not_leak_to_its_neighbours_or_past_a_panic() {
    let api = Api::script([status(503).after(ms(10))]);
    let client = api.client(quick());
    let doomed = Scope::new().no_retries().run(async {
        client.get(&api.url).send().await.unwrap();
        panic!("the handler's own panic");
    });
    let (panicked, _) =
        tokio::join!(AssertUnwindSafe(doomed).catch_unwind(), client.get(&api.url).send());
    assert_eq!((panicked.is_err(), api.count()), (true, 4));
    client.get(&api.url).send().await.unwrap();
    assert_eq!(api.count(), 7);
}

#[tokio::test(start_paused = true)]
async fn time_and_attempt_travel_only_to_a_trusted_peer() {
    let api = Api::script([status(503).after(secs(1)), ok()]);
    let backoff = reqwest_resilience::Backoff::exponential(ms(0), ms(0));
    let client = api.client(quick().backoff(backoff).propagate_to(&api.url));
    Scope::new().deadline(secs(5)).run(client.get(&api.url).send()).await.unwrap();
    client.get("http://127.0.0.1:2").send().await.unwrap();
    for name in ["x-request-attempt", "x-envoy-attempt-count"] {
        assert_eq!(api.headers(name), ["1", "2", "-"]);
    }
    for name in ["x-request-timeout-ms", "x-envoy-expected-rq-timeout-ms"] {
        assert_eq!(api.headers(name), ["5000", "4000", "-"]);
    }
}
