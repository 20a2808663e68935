//! Which redirects a request may follow.
//!
//! reqwest shows a policy neither the method nor the headers. So each attempt works out what its
//! request allows, and the policy of `client_builder` reads that from the attempt that is being
//! polled. A redirect that the policy stops comes back as the response. So does one whose body
//! reqwest cannot clone, before any policy is asked. [`Redirects::next_hop`] then deals with both.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::header::LOCATION;
use http::{HeaderMap, HeaderName, Method, StatusCode, Uri};
use reqwest::Request;
use reqwest::redirect::Policy;
use reqwest_middleware::{Error, Result};
use url::{Position, Url};

use super::progress::CURRENT_ATTEMPT;
use super::reply::Reply;
use super::{Sign, Signs, in_memory};
use crate::idempotency::method;
use crate::report::{CallError, ErrorKind};
use crate::util::origin::{self, Origin};
use crate::util::secrets::{self, Grade};
use crate::util::text::excerpt;

/// The most redirects that we follow ourselves. reqwest has the same limit.
pub(crate) const MAX_HOPS: usize = 10;

const CARRIES_CREDENTIAL: &str = "a credential would go along to another origin";

/// How a redirect could take a token or a signature of ours to another origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Exposure {
    /// There is none, or it is in a header that reqwest strips.
    #[default]
    None,
    /// It is in the URL, which a client of the user's own sends on as the `Referer`.
    Referer,
    /// It is in another header, or in the body.
    Forwarded,
}

/// The facts about a request that decide which redirects it may follow.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Redirects {
    /// The method is one that only reads. This is false for a POST, even with `read_only`.
    is_safe_method: bool,
    is_post: bool,
    has_body: bool,
    is_write: bool,
    /// It has a credential that reqwest would forward.
    has_credential: bool,
}

enum Ruling {
    Follow,
    /// The redirect is the answer.
    Return,
    Refuse(&'static str),
}

impl Redirects {
    /// `key` is the header of the idempotency key.
    #[inline]
    pub(crate) fn of(request: &Request, is_write: bool, ours: Exposure, key: &HeaderName) -> Self {
        let mut credentials = Grade::WellKnown.headers(request.headers(), key);
        Self {
            is_safe_method: method::is_safe(request.method()),
            is_post: request.method() == Method::POST,
            has_body: in_memory(request.body()).is_none_or(|body| !body.is_empty()),
            is_write,
            has_credential: ours == Exposure::Forwarded
                || (!is_write && credentials.any(|(name, _)| secrets::is_forwarded(name))),
        }
    }

    fn judge(&self, status: StatusCode, home: &Url, target: &Url) -> Ruling {
        let leaves = home.origin() != target.origin();
        match status.as_u16() {
            // A 303 says where the result of the request is, so a write has its answer.
            303 if !self.is_safe_method => Ruling::Return,
            303 if self.has_body => Ruling::Refuse("the request would lose its body"),
            301 | 302 if self.is_write => Ruling::Refuse("the write may have acted already"),
            301 | 302 if self.is_post => Ruling::Refuse("the request would become a GET"),
            _ if leaves && self.is_write => Ruling::Refuse("a write stays within its origin"),
            _ if leaves && self.has_credential => Ruling::Refuse(CARRIES_CREDENTIAL),
            _ => Ruling::Follow,
        }
    }

    /// Whether reqwest needs a copy of the body to follow a redirect with this status.
    pub(crate) fn keeps_body(&self, status: StatusCode) -> bool {
        match status.as_u16() {
            301 | 302 => !self.is_post,
            code => code != 303,
        }
    }

    /// Where to send the request next, if `reply` is a redirect that reqwest has not followed.
    ///
    /// `home` is the request's first URL, and `hops` is the number of redirects since then.
    pub(crate) fn next_hop(
        &self,
        reply: &Reply,
        home: &Url,
        hops: usize,
        is_replayable: bool,
        signs: &Signs,
    ) -> Result<Option<Url>> {
        let status = reply.head.status;
        let Some(target) = location(status, &reply.head.headers, &reply.url) else {
            return Ok(None);
        };
        let reason = match self.judge(status, home, &target) {
            Ruling::Return => return Ok(None),
            Ruling::Refuse(reason) => reason,
            // reqwest would add the client's default `Authorization` to a request of ours.
            Ruling::Follow if home.origin() != target.origin() => {
                "this request cannot be sent on to another origin"
            }
            Ruling::Follow if !is_replayable => {
                "the body is too long to send again (`replay_limit`)"
            }
            Ruling::Follow if hops >= MAX_HOPS => "there were too many redirects",
            Ruling::Follow => return Ok(Some(target)),
        };
        let advice = match signs.has(Sign::OurPolicy) {
            true => "a `redirect` policy of your own on the client replaces this rule",
            false => "see `Resilience::client_builder`",
        };
        Err(redirect_error(format!("{}; {advice}", refusal_text(status, &target, reason))))
    }
}

fn refusal_text(status: StatusCode, target: &Url, reason: &str) -> String {
    let (status, target) = (status.as_u16(), origin::of(target));
    format!("the {status} redirect to {} was not followed, since {reason}", excerpt(&target))
}

/// The error for a redirect that was stopped before its status or its target could be seen.
pub(crate) fn stopped_unseen() -> Error {
    let text = "a redirect was stopped, since it could take a token or a signature to another \
                origin; a client from `Resilience::client_builder` follows those that are safe";
    redirect_error(text.to_owned())
}

fn redirect_error(text: String) -> Error {
    Error::middleware(CallError::worded(ErrorKind::Redirect, text))
}

/// The target of a response from `url`, if it is a redirect.
///
/// As in reqwest, a response is no redirect if its target cannot be requested, such as `file:///a`.
pub(crate) fn location(status: StatusCode, headers: &HeaderMap, url: &Url) -> Option<Url> {
    let target = url.join(str::from_utf8(headers.get(LOCATION)?.as_bytes()).ok()?).ok()?;
    let is_redirect = matches!(status.as_u16(), 301..=303 | 307 | 308);
    (is_redirect && Uri::try_from(target.as_str()).is_ok()).then_some(target)
}

/// Whether the URL of a response or an error differs from that of the request.
pub(crate) fn has_changed(from: &Url, to: &Url) -> bool {
    let target = Position::BeforePath..Position::AfterQuery;
    // reqwest uses this host for a response built by a later middleware, such as a test's stub.
    let is_unknown = to.host_str() == Some("no.url.provided.local");
    !is_unknown && (origin::of(from) != origin::of(to) || from[target.clone()] != to[target])
}

pub(crate) fn only_adds_to_query(from: &Url, to: &Url) -> bool {
    origin::of(from) == origin::of(to)
        && from.path() == to.path()
        && BTreeSet::from_iter(from.query_pairs()).is_subset(&to.query_pairs().collect())
}

/// The policy of `client_builder`. It holds `alive` for as long as the user has not replaced it.
///
/// It finds no attempt if a later middleware has spawned the request. It then follows all redirects,
/// except those that leave a guarded origin, since they could leak a credential of ours.
pub(crate) fn policy(alive: Arc<()>, guarded: Vec<Origin>) -> Policy {
    Policy::custom(move |hop| {
        let _alive = &alive;
        let (status, home, target) = (hop.status(), &hop.previous()[0], hop.url());
        match CURRENT_ATTEMPT.try_with(Arc::clone) {
            Ok(attempt) => match attempt.redirects().judge(status, home, target) {
                Ruling::Follow => attempt.signs.note(Sign::Hop),
                Ruling::Return | Ruling::Refuse(_) => return hop.stop(),
            },
            Err(_) => {
                let is_guarded = guarded.iter().any(|guarded| guarded.as_str() == origin::of(home));
                if is_guarded && home.origin() != target.origin() {
                    let text = refusal_text(status, target, CARRIES_CREDENTIAL);
                    return hop.error(CallError::worded(ErrorKind::Redirect, text));
                }
            }
        }
        Policy::default().redirect(hop)
    })
}
