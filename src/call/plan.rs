//! Everything about a call that is fixed before its first attempt: settings, deadline and key.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::{Extensions, HeaderValue, Method};
use reqwest::Request;
use tokio::time::Instant;

use crate::auth;
use crate::balance::Endpoint;
use crate::client::Shared;
use crate::config::{CallOptions, ResolvedOptions, Settings, Target};
use crate::retry::{Hedge, Idempotency, Repeat, RetryRules, key};
use crate::scope;
use crate::telemetry::{CallLabels, Event};
use crate::transport::{OuterAttempt, Template, Timeouts, missing_from};

pub(super) struct Plan<'a> {
    pub(super) shared: &'a Shared,
    pub(super) start: Instant,
    pub(super) options: ResolvedOptions,
    pub(super) template: Template<'a>,
    pub(super) timeouts: Timeouts,
    pub(super) key: Option<HeaderValue>,
    pub(super) idempotency: Idempotency,
    pub(super) repeat: Repeat,
    /// Another `Resilience`, earlier in the stack, does the retrying and the reporting.
    pub(super) is_nested: bool,
}

impl<'a> Plan<'a> {
    #[inline]
    pub(super) fn new(
        shared: &'a Shared,
        request: &'a mut Request,
        extensions: &Extensions,
    ) -> Self {
        let start = Instant::now();
        let outer = OuterAttempt::of(extensions);
        let target = shared.target(request);
        let mut carried = missing_from(extensions, request).unwrap_or_default();
        let built_with = carried.remove::<CallOptions>().map(|it| it.over(extensions.get()));
        let own = built_with.as_ref().or_else(|| extensions.get());
        let factory = extensions.get().or_else(|| carried.get());
        let options = ResolvedOptions::new(target, scope::current(), own);
        let key = attach_key(request, &options, outer.is_some());
        Self {
            shared,
            start,
            timeouts: options.timeouts(request.timeout().copied(), start),
            idempotency: Idempotency::of(request.method(), key.is_some(), options.is_read_only()),
            repeat: options.repeat().capped(outer.map(|outer| outer.repeat)),
            is_nested: outer.is_some(),
            template: Template::new(request, factory, options.settings().replay_limit),
            options,
            key,
        }
    }

    #[inline]
    pub(super) fn request(&self) -> &Request {
        self.template.request
    }

    #[inline]
    pub(super) fn settings(&self) -> &Settings {
        self.options.settings()
    }

    /// The request's target under the settings that are in force now.
    ///
    /// A call keeps the settings that it started with, except for its limits and the kill switch.
    /// Operators change those to protect a server, so they must apply to every request not yet
    /// sent.
    #[inline]
    pub(super) fn current_target(&self) -> Cow<'_, Arc<Target>> {
        if self.shared.is_current(&self.options.target) {
            Cow::Borrowed(&self.options.target)
        } else {
            Cow::Owned(self.shared.target(self.request()))
        }
    }

    /// The time from the call's start to its deadline, if it has one.
    #[inline]
    pub(super) fn time_allowed(&self) -> Option<Duration> {
        Some(self.timeouts.deadline?.at - self.start)
    }

    pub(super) fn retry_rules(&self) -> RetryRules<'_> {
        RetryRules {
            repeat: self.repeat,
            idempotency: self.idempotency,
            backoff: self.options.backoff(),
            max_attempts: if self.is_single_attempt() { 1 } else { self.options.max_attempts() },
            max_retries_on_500: self.settings().max_retries_on_500,
            max_retry_after: self.settings().max_retry_after,
        }
    }

    /// The hedge settings, if this request may be hedged.
    #[inline]
    pub(super) fn hedge(&self) -> Option<&Hedge> {
        let hedge = self.options.hedge()?;
        let is_read =
            self.idempotency == Idempotency::Read && self.request().method() != Method::TRACE;
        let can_race = self.repeat.allows(self.idempotency, true) && !self.template.is_streamed();
        (is_read && can_race && !self.is_single_attempt()).then_some(hedge)
    }

    /// Whether the call would get another attempt at another endpoint, if its first one failed.
    pub(super) fn can_fail_over(&self, moves_freely: bool) -> bool {
        let RetryRules { repeat, idempotency, max_attempts, .. } = self.retry_rules();
        // An endpoint may hang, and a stream may turn out too long to replay.
        let has_time = self.time_allowed().is_none_or(|time| time > self.timeouts.read);
        let can_resend = repeat.allows(idempotency, true) && !self.template.is_streamed();
        moves_freely && max_attempts > 1 && has_time && can_resend
    }

    /// Whether something further out does the retrying.
    fn is_single_attempt(&self) -> bool {
        self.is_nested || self.options.scope.as_ref().is_some_and(|scope| scope.no_retries)
    }

    /// An inner `Resilience` leaves URLs to the outer one, to which a change would look like a
    /// redirect.
    #[inline]
    pub(super) fn hides_urls(&self) -> bool {
        !self.is_nested && !self.settings().full_urls_in_errors
    }

    #[inline]
    pub(super) fn labels(&self) -> CallLabels<'_> {
        CallLabels::new(self.request(), &self.options)
    }

    #[inline]
    pub(super) fn emit(&self, event: Event<'_>) {
        self.shared.telemetry.emit(&self.labels(), event);
    }

    pub(super) fn emit_at(&self, endpoint: Option<&Endpoint>, event: Event<'_>) {
        self.shared.telemetry.emit(&self.labels().at(endpoint.map(|it| &*it.name)), event);
    }
}

/// Puts the call's idempotency key, if it has one, in the header that the API reads.
#[inline]
fn attach_key(
    request: &mut Request,
    options: &ResolvedOptions,
    is_nested: bool,
) -> Option<HeaderValue> {
    let header = &options.settings().idempotency_header;
    let from_options = options.overrides().and_then(|it| it.key.as_ref()?.as_ref());
    let is_write = key::is_needed(request.method()) && !options.is_read_only();
    let needs_one = is_write && generates_keys(options) && !is_nested;
    let mut key = match key::supplied(request.headers(), header, from_options) {
        Some(key) => key.clone(),
        None if needs_one => key::generate()?,
        None => return None,
    };
    if let Some(checkpoint) = options.checkpoint().filter(|_| needs_one) {
        key = checkpoint.keep_key(key);
    }
    request.headers_mut().insert(header, key.clone());
    Some(key)
}

/// An API's promise to honour keys does not cover its token endpoint. A key would make a
/// refresher's POST look safe to resend, and a refresh token may work only once.
fn generates_keys(options: &ResolvedOptions) -> bool {
    let asked = options.overrides().and_then(|it| it.generate_key);
    asked.unwrap_or_else(|| options.settings().idempotency_keys && !auth::in_refresher())
}
