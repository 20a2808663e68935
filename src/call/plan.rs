//! Everything about a call that is fixed before its first attempt: settings, state, deadline and key.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::{Extensions, HeaderValue, Method};
use reqwest::Request;
use tokio::time::Instant;

use super::options::ResolvedOptions;
use crate::balance::Endpoint;
use crate::config::Settings;
use crate::idempotency::{Idempotency, Repeat, key};
use crate::retry::{Hedge, RetryRules};
use crate::scope::Round;
use crate::target::{Cells, Shared, Target};
use crate::telemetry::{CallLabels, Event, Reporter};
use crate::transport::{OuterAttempt, Template, Timeouts};
use crate::util::hook;

pub(crate) struct Plan<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) start: Instant,
    pub(crate) options: &'a ResolvedOptions,
    /// The target's settings at the call's start, with the call's options on top.
    pub(crate) settings: &'a Settings,
    pub(crate) cells: Cells<'a>,
    pub(crate) template: Template<'a>,
    pub(crate) timeouts: Timeouts,
    has_key: bool,
    pub(crate) idempotency: Idempotency,
    pub(crate) repeat: Repeat,
    /// Another `Resilience`, earlier in the stack, does the retrying and the reporting.
    pub(crate) is_nested: bool,
}

impl<'a> Plan<'a> {
    #[inline]
    pub(crate) fn new(
        shared: &'a Shared,
        options: &'a ResolvedOptions,
        request: &'a mut Request,
        extensions: &Extensions,
        carried: Option<&Extensions>,
    ) -> Self {
        let (start, settings) = (Instant::now(), options.settings());
        let outer = OuterAttempt::of(extensions);
        let factory = extensions.get().or_else(|| carried?.get());
        let has_key = attach_key(request, options, outer.is_some());
        Self {
            shared,
            start,
            options,
            settings,
            cells: options.target.cells_of(request.url(), options.partition(), start),
            timeouts: options.timeouts(request.timeout().copied(), start),
            idempotency: Idempotency::of(request.method(), has_key, options.is_read_only()),
            repeat: options.repeat().capped(outer.map(|outer| outer.repeat)),
            is_nested: outer.is_some(),
            template: Template::new(request, factory, settings.replay_limit),
            has_key,
        }
    }

    pub(crate) fn request(&self) -> &Request {
        self.template.request
    }

    /// `Repeat::Never` is for APIs that write over GET, so under it every call may write.
    #[inline]
    pub(crate) fn may_write(&self) -> bool {
        self.idempotency != Idempotency::Read || self.repeat == Repeat::Never
    }

    pub(crate) fn key(&self) -> Option<&HeaderValue> {
        self.has_key.then(|| self.request().headers().get(&self.settings.idempotency_header))?
    }

    /// The request's target under the settings that are in force now.
    ///
    /// A call keeps the settings that it started with, except for its limits and the kill switch.
    /// Operators change those to protect a server, so they apply to every request not yet sent.
    pub(crate) fn current_target(&self) -> Cow<'_, Arc<Target>> {
        if self.shared.is_current(&self.options.target) {
            Cow::Borrowed(&self.options.target)
        } else {
            Cow::Owned(self.shared.target(self.request()))
        }
    }

    /// The time that the call had at its start, if it has a deadline.
    pub(crate) fn time_allowed(&self) -> Option<Duration> {
        let hard = self.timeouts.hard_deadline.map(|deadline| deadline.at - self.start);
        let default = self.timeouts.default_deadline.as_ref().map(|default| default.limit);
        hard.into_iter().chain(default).min()
    }

    /// The longest that the call's timeouts let an attempt take.
    pub(crate) fn time_for_attempt(&self) -> Duration {
        self.time_allowed().map_or(self.timeouts.read, |time| time.min(self.timeouts.read))
    }

    /// The run of an operation, or the request of a download, that this call belongs to.
    #[inline]
    pub(crate) fn round(&self) -> Option<&'a Round> {
        self.options.round.as_deref().filter(|_| !self.is_nested)
    }

    /// How many of the call's retries its operation has used before the call.
    pub(crate) fn earlier_retries(&self) -> u32 {
        self.round().map_or(0, |round| round.earlier_retries)
    }

    pub(crate) fn retry_rules(&self) -> RetryRules<'_> {
        let of_operation = self.round().and_then(|round| round.max_attempts);
        let max_attempts = self.settings.attempts().min(of_operation.unwrap_or(u32::MAX));
        RetryRules {
            repeat: self.repeat,
            idempotency: self.idempotency,
            backoff: &self.settings.backoff,
            max_attempts: if self.is_single_attempt() { 1 } else { max_attempts },
            max_retries_on_500: self.settings.max_retries_on_500,
            max_retry_after: self.settings.max_retry_after,
        }
    }

    /// The hedge settings, if this request may be hedged.
    pub(crate) fn hedge(&self) -> Option<&Hedge> {
        let hedge = self.settings.hedge.as_ref()?;
        let is_read =
            self.idempotency == Idempotency::Read && self.request().method() != Method::TRACE;
        let can_race = self.repeat.allows(self.idempotency, true) && !self.template.is_streamed();
        (is_read && can_race && !self.is_single_attempt()).then_some(hedge)
    }

    /// Whether the call would get another attempt at another endpoint, if its first one failed.
    pub(crate) fn can_fail_over(&self, moves_freely: bool) -> bool {
        let RetryRules { repeat, idempotency, max_attempts, .. } = self.retry_rules();
        // An endpoint may hang, and a stream may turn out too long to replay.
        let has_time = self.time_allowed().is_none_or(|time| time > self.timeouts.read);
        let can_resend = repeat.allows(idempotency, true) && !self.template.is_streamed();
        moves_freely && max_attempts > 1 + self.earlier_retries() && has_time && can_resend
    }

    /// Whether something further out does the retrying.
    pub(crate) fn is_single_attempt(&self) -> bool {
        self.is_nested || self.options.forbids_retries()
    }

    /// An inner `Resilience` hides none, since the outer one would take the change for a redirect.
    pub(crate) fn hides_urls(&self) -> bool {
        !self.is_nested && !self.settings.full_urls_in_errors
    }

    pub(crate) fn labels(&self) -> CallLabels<'_> {
        CallLabels::new(self.request(), self.options)
    }

    pub(crate) fn reporter(&self) -> Reporter {
        Reporter::new(&self.shared.telemetry, self.labels())
    }

    pub(crate) fn emit(&self, event: Event<'_>) {
        self.shared.telemetry.emit(&self.labels(), event);
    }

    pub(crate) fn emit_at(&self, endpoint: Option<&Endpoint>, event: Event<'_>) {
        self.shared.telemetry.emit(&self.labels().at(endpoint.map(|at| &*at.name)), event);
    }
}

/// Puts the call's idempotency key in the header that the API reads. Returns false if it has none.
fn attach_key(request: &mut Request, options: &ResolvedOptions, is_nested: bool) -> bool {
    let is_write = key::is_needed(request.method()) && !options.is_read_only();
    let needs_one = is_write && generates_keys(options) && !is_nested;
    let from_options = options.overrides().and_then(|options| options.key.as_ref()?.as_ref());
    let header = &options.settings().idempotency_header;
    let supplied = key::supplied(request.headers(), header, from_options).cloned();
    (supplied.is_some() || needs_one) && insert_key(request, options, supplied, needs_one)
}

#[inline(never)]
fn insert_key(
    request: &mut Request,
    options: &ResolvedOptions,
    supplied: Option<HeaderValue>,
    needs_one: bool,
) -> bool {
    let Some(mut key) = supplied.or_else(key::generate) else { return false };
    if let Some(checkpoint) = options.checkpoint().filter(|_| needs_one) {
        key = checkpoint.keep_key(key);
    }
    request.headers_mut().insert(&options.settings().idempotency_header, key);
    true
}

/// An API's promise to honour keys does not cover its token endpoint. A key would make a
/// refresher's POST look safe to resend, and a refresh token may work only once.
fn generates_keys(options: &ResolvedOptions) -> bool {
    let asked = options.given().and_then(|layer| layer.idempotency_keys);
    asked.unwrap_or_else(|| options.settings().idempotency_keys && !hook::in_refresher())
}
