//! One request to the token endpoint, and what its failure means for the next.

use std::time::Duration;

use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use reqwest::Response;
use reqwest::redirect::Policy;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, RequestBuilder};
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::reply::{ErrorCode, TokenReply};
use crate::auth::error::FailureKind;
use crate::auth::{RefreshError, Token};
use crate::client::{RequestBuilderExt, Resilience};
use crate::config::CallOptions;
use crate::idempotency::Repeat;
use crate::report::{BoxError, ErrorKind, Explanation, History, HistoryHandle};
use crate::retry::Ending;
use crate::util::time::after;

/// The longest reply that is read.
const MAX_REPLY: usize = 1024 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GrantType {
    ClientCredentials,
    RefreshToken,
}

/// The client's `Resilience` makes no retries. It is there for the connect timeout, and to tell
/// whether a request that failed may have left.
pub(crate) fn default_client(url: &Url) -> Result<ClientWithMiddleware, RefreshError> {
    let resilience = Resilience::default();
    // A redirect would take the secret or the refresh token along.
    let http = resilience.client_builder().redirect(Policy::none()).pool_max_idle_per_host(0);
    // A proxy's loopback is another machine.
    let is_local = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    let http = if is_local { http.no_proxy() } else { http };
    let http = http.user_agent(env!("CARGO_PKG_NAME")).build().map_err(|error| {
        let failure =
            Explanation::new("reqwest cannot build a client for the issuer").because(error);
        RefreshError::new(FailureKind::Blocked, Duration::ZERO, failure)
    })?;
    Ok(ClientBuilder::new(http).with(resilience).build())
}

pub(crate) async fn run(
    request: RequestBuilder,
    grant: GrantType,
    url: &Url,
    timeout: Duration,
) -> Result<Token, RefreshError> {
    let (start, handle) = (Instant::now(), HistoryHandle::new());
    let once = CallOptions::new().repeat(Repeat::Never).max_attempts(1).idempotency_keys(false);
    let options =
        once.skip_auth().read_timeout(timeout).deadline(timeout).operation("oauth2_token");
    let result = request.options(options).with_extension(handle.clone()).send().await;
    let history = handle.get().unwrap_or_else(|| History::from_result(&Method::POST, url, &result));
    let response = result.map_err(|error| {
        let summary = format!("the request to the issuer failed: {}", ErrorKind::of(&error));
        failure(kind_of(&history), &history, summary, error.without_url().into())
    })?;

    let status = response.status();
    let body = read(response, after(start, timeout)).await;
    let reply = TokenReply::parse(body.as_deref().unwrap_or_default());
    // The token's life began at some time after the request left.
    if let Some(token) = reply.token(start.elapsed()).filter(|_| status.is_success()) {
        return Ok(token);
    }

    let code = reply.error_code();
    let summary = format!("the issuer answered {} with {reply}", status.as_u16());
    // A success that was not understood may hold live tokens.
    let details =
        if status.is_success() && code.is_none() { reply.outline() } else { reply.details() };
    let kind = kind_of_reply(status, code, &history);
    let is_revoked =
        kind == FailureKind::Permanent && code == Some(ErrorCode::Known("invalid_grant", kind));
    let error = failure(kind, &history, summary, body.err().unwrap_or(details.into()));
    Err(error.asking_for_sign_in(is_revoked && grant == GrantType::RefreshToken))
}

/// A call's error shows only `summary`, because `details` may quote the issuer's secrets.
fn failure(
    kind: FailureKind,
    history: &History,
    summary: String,
    details: BoxError,
) -> RefreshError {
    let wait = history.retry_after().unwrap_or_default();
    RefreshError::new(kind, wait, Explanation::new(summary).because(details))
}

async fn read(response: Response, end: Instant) -> Result<bytes::Bytes, BoxError> {
    let body = Limited::new(reqwest::Body::from(response), MAX_REPLY);
    Ok(timeout_at(end, body.collect()).await??.to_bytes())
}

fn kind_of_reply(status: StatusCode, code: Option<ErrorCode>, history: &History) -> FailureKind {
    match (code, status.as_u16()) {
        // A 503 is no proof. But if it made the refresh token unusable, an outage of the issuer
        // would sign out every tenant.
        (_, 503 | 529) => FailureKind::Rejected,
        (_, 408 | 429 | 499..) => kind_of(history),
        // The user's client has followed a redirect.
        (_, 400..) if history.may_have_acted() => FailureKind::Transient,
        (Some(ErrorCode::Known(_, kind)), _) => kind,
        (None, 200..=299) => FailureKind::Transient,
        (Some(ErrorCode::Unknown) | None, _) => FailureKind::Blocked,
    }
}

fn kind_of(history: &History) -> FailureKind {
    let is_transient = history.last.is_some_and(|last| last.class.is_transient());
    if history.may_have_acted() {
        FailureKind::Transient
    } else if is_transient || history.ending() == Ending::NotSent {
        FailureKind::Rejected
    } else {
        FailureKind::Blocked
    }
}
