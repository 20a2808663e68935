//! The clients under comparison. Each that retries makes three attempts a call.

use std::time::Duration;

use reqwest::retry;
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::ResilienceBuilder;
use reqwest_retry::policies::ExponentialBackoff;
use reqwest_retry::{Jitter, RetryTransientMiddleware};

pub(crate) fn http() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy()
}

/// reqwest's own timeouts, at this crate's defaults, so that a peer gives equal protection.
pub(crate) fn http_with_timeouts() -> reqwest::ClientBuilder {
    http()
        .connect_timeout(Duration::from_secs(3))
        .read_timeout(Duration::from_secs(10))
        .timeout(Duration::from_secs(30))
}

pub(crate) fn stack_on(http: reqwest::ClientBuilder) -> ClientBuilder {
    ClientBuilder::new(http.build().unwrap())
}

pub(crate) fn bare() -> ClientBuilder {
    stack_on(http())
}

pub(crate) fn plain(settings: ResilienceBuilder) -> ClientBuilder {
    bare().with(settings.build().unwrap())
}

pub(crate) fn from_client_builder(settings: ResilienceBuilder) -> ClientBuilder {
    let resilience = settings.build().unwrap();
    stack_on(resilience.client_builder().no_proxy()).with(resilience)
}

/// reqwest's built-in retry, which retries nothing until it is told what to.
pub(crate) fn built_in_policy() -> retry::Builder {
    retry::for_host("127.0.0.1").max_retries_per_request(2).classify_fn(|attempt| {
        match attempt.status().map(|status| status.as_u16()) {
            None | Some(408 | 429 | 500 | 502..=504) => attempt.retryable(),
            Some(_) => attempt.success(),
        }
    })
}

/// reqwest-retry, with a first wait of at most `first_wait` and a second of at most twice that.
pub(crate) fn retry_middleware(
    first_wait: Duration,
    jitter: Jitter,
) -> RetryTransientMiddleware<ExponentialBackoff> {
    let backoff = ExponentialBackoff::builder().retry_bounds(first_wait, first_wait * 2);
    RetryTransientMiddleware::new_with_policy(backoff.jitter(jitter).build_with_max_retries(2))
}

/// reqwest-retry with the timeouts and, as near as it gets, the waits of this crate's defaults.
pub(crate) fn reqwest_retry() -> ClientBuilder {
    stack_on(http_with_timeouts())
        .with(retry_middleware(Duration::from_millis(400), Jitter::Bounded))
}
