//! octocrab over `reqwest-resilience`.
//!
//! ```no_run
//! # use recipes::github::{client, settings};
//! # async fn run(token: &str) -> Result<(), reqwest_resilience::BoxError> {
//! let (api, uploads) = ("https://api.github.com", "https://uploads.github.com");
//! let resilience = settings(uploads).build()?;
//! let http = reqwest_middleware::ClientBuilder::new(resilience.client_builder().build()?);
//! let github = client(http.with(resilience).build(), api, uploads, token)?;
//! # Ok(()) }
//! ```
//!
//! octocrab's default builder resends any request after a 5xx, so it can create an issue twice. This
//! recipe resends a POST only after a rate limit or a failed connect.
//!
//! - The token is in octocrab's own layer, since it is fixed and goes to two hosts. For a token that
//!   expires, remove that layer and use an `Auth`.
//! - A GraphQL query is a POST. If you send no mutations, give `/graphql` a route with `read_only`.
//! - Do not use `skip_release_fetch` with GitHub Enterprise Server. Here it always uploads to
//!   `uploads.github.com`.

use std::sync::Arc;
use std::time::Duration;

use http::header::{HeaderName, HeaderValue, RETRY_AFTER, USER_AGENT};
use octocrab::service::middleware::auth_header::AuthHeaderLayer;
use octocrab::service::middleware::base_uri::BaseUriLayer;
use octocrab::service::middleware::extra_headers::ExtraHeadersLayer;
use octocrab::{AuthState, Octocrab, OctocrabBuilder};
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Api, BoxError, ClientService, Outcome, RateLimit, Repeat, Resilience, ResilienceBuilder,
    Verdict,
};

/// Settings for GitHub. Release assets go to the URL `uploads`, and have no deadline.
pub fn settings(uploads: &str) -> ResilienceBuilder {
    Resilience::builder()
        // Without idempotency keys, a POST is resent only if GitHub surely did not act.
        .repeat(Repeat::IfRejected)
        .strict_rejections(true)
        .rate_limit(RateLimit::adaptive().throttled_when(is_rate_limited))
        // If a secondary limit names no time, GitHub asks for a wait of a minute.
        .classifier_peek(1024)
        .classifier(|outcome| {
            (is_rate_limited(outcome) && !names_a_time(outcome))
                .then_some(Verdict::TransientAfter(Duration::from_secs(60)))
        })
        .deadline(Duration::from_secs(120)) // leaves room for that minute
        .api(Api::new("github_uploads", uploads).no_deadline())
}

/// GitHub can report a rate limit as a 403. A secondary limit may show only in the message.
fn is_rate_limited(outcome: &Outcome<'_>) -> bool {
    let is_secondary = || String::from_utf8_lossy(outcome.body()).contains("secondary rate limit");
    outcome.status().is_some_and(|status| {
        status == 429 || (status == 403 && (names_a_time(outcome) || is_secondary()))
    })
}

/// Whether there is a `Retry-After`, or the quota is spent, so that its reset is the time to wait.
fn names_a_time(outcome: &Outcome<'_>) -> bool {
    let Some(headers) = outcome.headers() else { return false };
    headers.contains_key(RETRY_AFTER)
        || headers.get("x-ratelimit-remaining").is_some_and(|left| left == "0")
}

/// Sends through `http`, with `token` for the hosts of `api` and `uploads` only.
///
/// Call it inside a tokio runtime, since octocrab spawns a task.
pub fn client(
    http: ClientWithMiddleware,
    api: &str,
    uploads: &str,
    token: &str,
) -> Result<Octocrab, BoxError> {
    let mut bearer = HeaderValue::try_from(format!("Bearer {token}"))?;
    bearer.set_sensitive(true);
    let headers = vec![
        (USER_AGENT, HeaderValue::from_static("octocrab")),
        (HeaderName::from_static("x-github-api-version"), HeaderValue::from_static("2022-11-28")),
    ];
    // `new_empty` has no retries, and none of the three layers below.
    Ok(OctocrabBuilder::new_empty()
        .with_service(ClientService::new(http))
        .with_layer(&ExtraHeadersLayer::new(Arc::new(headers)))
        .with_layer(&BaseUriLayer::new(api.parse()?))
        .with_layer(&AuthHeaderLayer::new(Some(bearer), api.parse()?, uploads.parse()?))
        .with_auth(AuthState::None)
        .build()?)
}
