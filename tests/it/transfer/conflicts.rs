//! Running a read-modify-write step again.

use std::collections::HashSet;
use std::sync::Mutex;

use reqwest_middleware::{ClientWithMiddleware, Error};
use reqwest_resilience::{BoxError, CallOptions, ConflictRetry, RequestBuilderExt, Scope};

use crate::support::*;

/// A number that a PUT replaces only if it names the number's ETag.
fn counter() -> Api {
    let value = Mutex::new(0_u32);
    Api::from_fn(move |seen| {
        // Held from the check to the write, since several threads run this handler at once.
        let mut value = value.lock().unwrap();
        let current = value.to_string();
        let etag = format!("\"{current}\"");
        if seen.method == "GET" {
            ok().header("etag", etag).body(current).after(ms(2))
        } else if seen.header("if-match") == Some(&etag) {
            *value = str::from_utf8(&seen.body).unwrap().parse().unwrap();
            status(204)
        } else {
            status(412)
        }
    })
}

async fn increment(
    client: ClientWithMiddleware,
    url: String,
) -> Result<reqwest::Response, BoxError> {
    let step = || async {
        let current = client.get(&url).send().await?;
        let etag = current.headers()["etag"].clone();
        let count: u32 = current.text().await?.parse()?;
        Ok(client.put(&url).header("if-match", etag).body((count + 1).to_string()))
    };
    ConflictRetry::default().run(step).await
}

async fn post(retry: ConflictRetry, api: &Api, options: CallOptions) -> Result<u16, Error> {
    let client = api.client(quick().idempotency_keys(true));
    let response = retry
        .run(|| async { Ok::<_, Error>(client.post(&api.url).options(options.clone())) })
        .await?;
    Ok(response.status().as_u16())
}

#[tokio::test(flavor = "multi_thread")]
async fn twenty_tasks_that_each_add_one_end_at_twenty() {
    let (api, client) = (counter().listen().await, plain(quick()));
    for task in [(); 20].map(|()| tokio::spawn(increment(client.clone(), api.url.clone()))) {
        assert_eq!(task.await.unwrap().unwrap().status(), 204);
    }
    assert!(api.count() > 40, "some must have met a conflict");
    assert_eq!(client.get(&api.url).send().await.unwrap().text().await.unwrap(), "20");
}

#[tokio::test(start_paused = true)]
async fn the_rounds_are_bounded_backed_off_and_each_has_a_new_key() {
    let api = Api::script([status(409), status(412)]);
    assert_eq!(
        post(ConflictRetry::default().max_rounds(4), &api, CallOptions::new()).await.unwrap(),
        412
    );
    assert_eq!(
        (api.count(), HashSet::<String>::from_iter(api.headers("idempotency-key")).len()),
        (4, 4)
    );
    assert!(api.elapsed() >= ms(20 + 40 + 80));
}

#[tokio::test(start_paused = true)]
async fn a_key_of_the_callers_own_is_never_changed() {
    let api = Api::script([status(409), status(409), ok()]);
    post(ConflictRetry::default(), &api, CallOptions::new().idempotency_key("order"))
        .await
        .unwrap();
    assert_eq!(api.headers("idempotency-key"), ["order"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_conflict_that_may_be_with_our_own_write_is_returned() {
    let api = Api::script([closed(), status(412)]);
    assert_eq!(
        (post(ConflictRetry::default(), &api, CallOptions::new()).await.unwrap(), api.count()),
        (412, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn the_servers_wait_is_obeyed_within_the_scopes_deadline() {
    let api = Api::script([status(409).header("retry-after", "2")]);
    let call = post(ConflictRetry::default(), &api, CallOptions::new());
    assert_eq!(
        (Scope::new().deadline(secs(3)).run(call).await.unwrap(), api.times()),
        (409, vec![0, 2000])
    );
}

#[tokio::test(start_paused = true)]
async fn a_bad_setting_is_named() {
    let api = Api::script([ok()]);
    let error =
        post(ConflictRetry::default().max_rounds(0), &api, CallOptions::new()).await.unwrap_err();
    assert!(error.to_string().contains("`max_rounds`: 0") && api.count() == 0);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_has_written_is_not_run_again() {
    logs::capture();
    for (options, posts) in [(CallOptions::new(), 1), (CallOptions::new().read_only(), 20)] {
        let api = Api::from_fn(|seen| if seen.method == "POST" { ok() } else { status(409) });
        let client = api.client(quick());
        let step = || async {
            client.post(&api.url).options(options.clone()).send().await?;
            Ok::<_, BoxError>(client.put(&api.url))
        };
        assert_eq!(ConflictRetry::default().run(step).await.unwrap().status(), 409);
        assert_eq!(api.count(), 2 * posts);
        let says_why =
            |line: &String| line.starts_with("WARN") && line.contains("unsafe_to_resend");
        assert_eq!(logs::take().iter().any(says_why), posts == 1);
    }
}
