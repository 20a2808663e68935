//! The hook that hears of each retry.

use std::sync::{Arc, Mutex};

use reqwest_resilience::{
    Auth, Backoff, BoxError, CallOptions, ConflictRetry, ErrorKind, FailedAttempt, Operation,
    RequestBuilderExt, Resilience, Token,
};

use crate::support::regions::*;
use crate::support::*;

type Heard<T> = Arc<Mutex<Vec<T>>>;

fn hook<T: Send + 'static>(
    read: fn(&FailedAttempt<'_>) -> T,
) -> (Heard<T>, impl Fn(&FailedAttempt<'_>) + Send + Sync + 'static) {
    let heard = Heard::default();
    (Arc::clone(&heard), move |failed: &FailedAttempt<'_>| heard.lock().unwrap().push(read(failed)))
}

fn number_and_cause(failed: &FailedAttempt<'_>) -> String {
    format!("{} {}", failed.number(), failed.cause())
}

#[tokio::test(start_paused = true)]
async fn it_gets_the_url_the_cause_the_number_and_the_wait() {
    let (heard, hook) = hook(|failed| {
        let line = format!("{} {} {}", failed.method(), failed.url(), number_and_cause(failed));
        (line, failed.error().map(|error| ErrorKind::of(error)), failed.wait().as_secs())
    });
    let api =
        Api::script([closed(), status(503), status(429).header("retry-after", "2"), status(503)]);
    let builder = Resilience::builder().api(regions()).max_attempts(4).on_retry(hook);
    api.client(builder).get(format!("{URL}/x?q=1")).send().await.unwrap();
    assert_eq!(
        *heard.lock().unwrap(),
        [
            (format!("GET {A}/x?q=1 1 connection_lost"), Some(ErrorKind::ConnectionLost), 0),
            (format!("GET {B}/x?q=1 2 503"), None, 0),
            (format!("GET {C}/x?q=1 3 429"), None, 2),
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn it_prints_without_a_path_or_a_query() {
    let (heard, hook) = hook(|failed| (failed.to_string(), format!("{failed:?}")));
    let api = Api::script([closed(), ok()]);
    let builder = Resilience::builder().backoff(Backoff::exponential(ms(50), ms(50)));
    api.client(builder.on_retry(hook)).get(api.at("/secret?secret")).send().await.unwrap();
    let [(display, debug)] = &heard.lock().unwrap()[..] else { panic!("one retry") };
    assert_eq!(
        display,
        "attempt 1 at http://127.0.0.1:1 failed (connection_lost); retrying in 50ms or later"
    );
    assert!(!debug.contains("secret"), "{debug}");
}

#[tokio::test(start_paused = true)]
async fn a_calls_hook_replaces_the_clients_and_hears_of_a_401_and_a_broken_body() {
    let ((of_client, client_hook), (of_call, call_hook)) = (hook(|_| ()), hook(number_and_cause));
    let api = Api::script([status(401), ok().length(9).body("half").then_cut(), ok()]);
    let auth = Auth::bearer(&api.url, |context: reqwest_resilience::RefreshContext| async move {
        Ok(Token::new(format!("{:?}", context.reason())))
    });
    let request = api.client(quick().auth(auth).on_retry(client_hook)).get(&api.url);
    request.options(CallOptions::new().on_retry(call_hook)).send().await.unwrap();
    assert_eq!(*of_call.lock().unwrap(), ["1 401", "2 200 then connection_lost"]);
    assert_eq!(*of_client.lock().unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn an_operation_numbers_its_runs_and_its_calls_retries_together() {
    let (heard, hook) = hook(number_and_cause);
    let api = Api::script([status(503), ok(), status(502), ok()]);
    let client = api.client(quick().max_attempts(5).on_retry(hook));
    let step =
        || async { client.get(&api.url).send().await.unwrap().text().await.unwrap().parse::<u8>() };
    Operation::new().run(step).await.unwrap_err();
    let empty = "cannot parse integer from empty string";
    assert_eq!(
        *heard.lock().unwrap(),
        ["1 503", &format!("2 {empty}"), "3 502", &format!("4 {empty}")]
    );
}

#[tokio::test(start_paused = true)]
async fn its_line_never_has_the_error_of_an_operation() {
    let (heard, hook) = hook(|failed| failed.to_string());
    let api = Api::script([ok().body("<html>"), ok().length(1 << 20).then_cut(), ok().body("7")]);
    let client = api.client(quick().on_retry(hook));
    let step = || async {
        Ok::<u8, BoxError>(client.get(api.at("/?token=secret")).send().await?.json().await?)
    };
    Operation::new().run(step).await.unwrap();
    let heard = heard.lock().unwrap();
    assert!(heard[0].contains("failed (200 then an error in the operation);"), "{heard:?}");
    assert!(heard[1].contains("failed (200 then connection_lost);"), "{heard:?}");
}

#[tokio::test(start_paused = true)]
async fn it_hears_of_a_conflict() {
    let (heard, hook) = hook(number_and_cause);
    let api = Api::script([status(412), status(409), ok()]);
    let client = api.client(quick().on_retry(hook));
    ConflictRetry::default()
        .run(|| async { Ok::<_, BoxError>(client.put(&api.url)) })
        .await
        .unwrap();
    assert_eq!(*heard.lock().unwrap(), ["1 412", "2 409"]);
}
