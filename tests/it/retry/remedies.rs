//! A call that stops says which setting would have let it go on.

use reqwest::Method;
use reqwest_resilience::{Auth, History, Repeat, Scope};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_history_names_the_setting_and_says_may_have_acted_only_of_a_write() {
    let asking = |seconds| status(429).header("retry-after", seconds);
    for (method, answer, expected) in [
        (Method::GET, status(501), "permanent (see `classifier`)"),
        (Method::GET, status(502), "attempts_exhausted (see `max_attempts`)"),
        (Method::GET, silence(), "attempts_exhausted (see `max_attempts`)"),
        (Method::GET, status(500), "attempts_exhausted (see `max_retries_on_500`, `max_attempts`)"),
        (Method::GET, asking("3600"), "retry_after_too_long (see `max_retry_after`)"),
        (Method::GET, asking("50"), "deadline (see `deadline`)"),
        (Method::POST, status(429), "unsafe_to_resend (see `repeat`, `idempotency_keys`)"),
        (
            Method::PUT,
            silence(),
            "attempts_exhausted (see `max_attempts`); the server may have acted",
        ),
    ] {
        let api = Api::script([answer]);
        let client = api.client(quick().read_timeout(secs(1)).deadline(secs(30)));
        let text = history_of(client.request(method, &api.url)).await.to_string();
        assert_eq!(text.split_once("stopped: ").unwrap().1, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_get_counts_as_a_write_under_repeat_never() {
    let api = Api::script([closed()]);
    let history = history_of(api.client(quick().repeat(Repeat::Never)).get(&api.url)).await;
    assert!(history.to_string().ends_with("; the server may have acted"), "{history}");
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_forbids_retries_is_named_and_not_the_count_of_attempts() {
    let api = Api::script([status(502)]);
    let history =
        Scope::new().no_retries().run(history_of(api.client(quick()).get(&api.url))).await;
    assert!(history.to_string().ends_with("(see `Scope::no_retries`)"), "{history}");
}

/// An error of reqwest's own cannot carry the history, so the log must say it.
#[tokio::test]
async fn the_log_names_client_builder_if_that_would_have_resent_a_write() {
    let (url, _port) = net::refusing();
    logs::capture();
    plain(quick()).post(url).body("pay").send().await.unwrap_err();
    let lines = logs::take().concat();
    assert!(lines.contains(r#"see="`client_builder`, `repeat`, `idempotency_keys`""#), "{lines}");
}

#[tokio::test(start_paused = true)]
async fn a_wrong_password_is_reported_as_a_failure_and_not_as_a_wait() {
    let api = Api::script([ok()]);
    let auth = Auth::bearer(&api.url, |_| async { Err("wrong password".into()) });
    let error = api.client(quick().auth(auth)).get(&api.url).send().await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "the token refresher failed (`History::cause` has its error); \
         nothing was sent; stopped: no_token"
    );
    assert_eq!(History::of_error(&error).unwrap().cause().unwrap().to_string(), "wrong password");
}

#[tokio::test(start_paused = true)]
async fn a_refresher_that_hangs_is_reported_with_its_setting() {
    let api = Api::script([ok()]);
    let auth = Auth::bearer(&api.url, |_| std::future::pending());
    let client = api.client(quick().deadline(secs(200)).auth(auth));
    let error = client.get(&api.url).send().await.unwrap_err();
    assert!(error.to_string().contains("(`Auth::refresh_timeout`)"), "{error}");
}
