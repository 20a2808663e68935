//! One request to the token endpoint, and what its failure means for the next.

use std::mem;
use std::time::Duration;

use http::{Method, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use reqwest::Response;
use reqwest::redirect::Policy;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, RequestBuilder};
use tokio::time::{Instant, timeout_at};
use url::{Host, Url};

use super::OAuth2;
use super::reply::{ErrorCode, Meaning, TokenReply};
use crate::auth::error::FailureKind;
use crate::auth::{RefreshError, Token};
use crate::client::{RequestBuilderExt, Resilience};
use crate::config::CallOptions;
use crate::idempotency::Repeat;
use crate::report::{BoxError, ErrorKind, Explanation, History, HistoryHandle};
use crate::retry::{Ending, Outcome};
use crate::util::hook::Hook;
use crate::util::time::after;

/// The longest reply that is read.
const MAX_REPLY: usize = 1024 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GrantType {
    ClientCredentials,
    RefreshToken,
}

/// The client for an `OAuth2` that was given none. Its `Resilience` makes no retries. It is there
/// for the connect timeout, and to tell whether a request that failed may have left.
pub(crate) fn default_client(url: &Url) -> Result<ClientWithMiddleware, RefreshError> {
    let resilience = Resilience::default();
    // A redirect would take the secret or the refresh token along.
    let http = resilience.client_builder().redirect(Policy::none()).pool_max_idle_per_host(0);
    // Through a proxy, a loopback address would be the proxy's own machine.
    let http = if is_loopback(url) { http.no_proxy() } else { http };
    let http = http.user_agent(env!("CARGO_PKG_NAME")).build().map_err(|error| {
        let failure =
            Explanation::new("reqwest cannot build a client for the issuer").because(error);
        RefreshError::new(FailureKind::Blocked, Duration::ZERO, failure)
    })?;
    Ok(ClientBuilder::new(http).with(resilience).build())
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    url.host().is_some_and(|host| match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.to_canonical().is_loopback(),
    })
}

pub(crate) async fn run(request: RequestBuilder, issuer: &OAuth2) -> Result<Token, RefreshError> {
    let &OAuth2 { grant, ref url, timeout, .. } = issuer;
    let (start, handle) = (Instant::now(), HistoryHandle::new());
    let once = CallOptions::new().repeat(Repeat::Never).max_attempts(1).idempotency_keys(false);
    let options =
        once.skip_auth().read_timeout(timeout).deadline(timeout).operation("oauth2_token");
    let result = request.options(options).with_extension(handle.clone()).send().await;
    let history = handle.get().unwrap_or_else(|| History::from_result(&Method::POST, url, &result));
    let mut response = result.map_err(|error| {
        let summary = format!("the request to the issuer failed: {}", ErrorKind::of(&error));
        failure(kind_of_call(&history), &history, summary, error.without_url().into())
    })?;

    let (status, headers) = (response.status(), mem::take(response.headers_mut()));
    let body = read(response, after(start, timeout)).await;
    let bytes = body.as_deref().unwrap_or_default();
    let reply = TokenReply::parse(bytes);
    // The token may be as old as the request, so that time is taken off its life.
    if let Some(token) = reply.token(start.elapsed()).filter(|_| status.is_success()) {
        return Ok(token);
    }

    let content = match &body {
        Err(error) if error.is::<LengthLimitError>() => "a body of over 1 MiB".into(),
        _ => reply.to_string(),
    };
    let summary = format!("the issuer answered {} with {content}", status.as_u16());
    let head = Outcome::new(&Method::POST, url, Ok((status, &headers)));
    let outcome = Outcome { body: bytes, has_whole_body: body.is_ok(), ..head };
    if let Some(own) = issuer.classifier.as_ref().and_then(|Hook(classify)| classify(&outcome)) {
        let (kind, needs_sign_in) = (own.kind, own.needs_sign_in());
        return Err(failure(kind, &history, summary, own.into()).asking_for_sign_in(needs_sign_in));
    }

    let code = reply.error_code();
    // A success that was not understood may hold live tokens.
    let details =
        if status.is_success() && code.is_none() { reply.outline() } else { reply.details() };
    let kind = kind_of_reply(status, code, &history);
    let is_revoked = kind == FailureKind::Permanent
        && matches!(code, Some(ErrorCode::Known(_, Meaning::DeadGrant)));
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
        (_, 408 | 429 | 499..) => kind_of_call(history),
        // This 4xx proves nothing, since the user's client has followed a redirect.
        (_, 400..) if history.may_have_acted() => FailureKind::Transient,
        (Some(ErrorCode::Known(_, Meaning::DeadGrant)), _) => FailureKind::Permanent,
        (Some(ErrorCode::Known(_, Meaning::Failure(kind))), _) => kind,
        (None, 200..=299) => FailureKind::Transient,
        (Some(ErrorCode::Unknown) | None, _) => FailureKind::Blocked,
    }
}

fn kind_of_call(history: &History) -> FailureKind {
    let is_transient = history.last.is_some_and(|last| last.class.is_transient());
    if history.may_have_acted() {
        FailureKind::Transient
    } else if is_transient || history.ending() == Ending::NotSent {
        FailureKind::Rejected
    } else {
        FailureKind::Blocked
    }
}
