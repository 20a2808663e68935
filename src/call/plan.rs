//! Everything about a call that is fixed before its first attempt: options, deadline, key.

use std::borrow::Cow;
use std::sync::Arc;

use http::{Extensions, HeaderValue, Method};
use reqwest::Request;
use reqwest_middleware::Next;
use tokio::time::Instant;
use uuid::Uuid;

use crate::auth::TokenCache;
use crate::config::options::CallOptions;
use crate::config::resolved::ResolvedOptions;
use crate::config::settings::{Settings, Shared};
use crate::limit::limiter::Limiter;
use crate::report::{ConfigError, HistoryHandle};
use crate::retry::budgets::Health;
use crate::retry::hedge::Hedge;
use crate::retry::key::{self, IDEMPOTENCY_KEY};
use crate::retry::repeat::{Idempotency, Repeat};
use crate::retry::rules::{RetryRules, Used};
use crate::scope;
use crate::state::PartitionName;
use crate::telemetry::{CallLabels, Event};
use crate::transport::timeouts::{Deadline, Timeouts};
use crate::transport::{OuterAttempt, Template};
use crate::util::origin;

const MAX_ATTEMPTS: u32 = 3;

pub(super) struct Plan<'a> {
    pub(super) start: Instant,
    pub(super) shared: &'a Shared,
    pub(super) next: Next<'a>,
    /// Boxed, so that a call that borrows them does not carry their room around.
    pub(super) terms: Cow<'a, Box<ResolvedOptions>>,
    pub(super) template: Template<'a>,
    pub(super) timeouts: Timeouts,
    pub(super) key: Option<HeaderValue>,
    pub(super) handle: Option<HistoryHandle>,
    pub(super) idempotency: Idempotency,
    pub(super) repeat: Repeat,
    /// Another `Resilience`, earlier in the stack, does the retrying and the reporting.
    pub(super) is_nested: bool,
    pub(super) is_to_peer: bool,
    pub(super) health: Arc<Health>,
    pub(super) limiter: Option<Arc<Limiter>>,
    pub(super) tokens: Option<Arc<TokenCache>>,
}

impl<'a> Plan<'a> {
    #[inline]
    pub(super) fn new(
        shared: &'a Shared,
        request: &'a mut Request,
        extensions: &Extensions,
        next: Next<'a>,
    ) -> Self {
        let (start, settings) = (Instant::now(), &shared.settings);
        let terms = match (scope::current(), extensions.get(), request.timeout().copied()) {
            (None, None, None) => Cow::Borrowed(&shared.terms),
            (scope, call, own) => {
                Cow::Owned(ResolvedOptions::new(&settings.options, scope, call, own))
            }
        };
        let (options, outer) = (&terms.options, OuterAttempt::of(extensions));
        let key = attach_key(request, settings, options, outer.is_some());
        let template = Template::new(request, extensions.get(), settings.replay_limit);

        let (request, name) = (template.request, options.partition.as_ref());
        let origin = origin::of(request.url());
        let partition = name.map_or(&*origin, PartitionName::key);
        let mut keyrings = shared.keyrings.iter().filter(|_| !options.skip_auth);
        Self {
            timeouts: terms.timeouts(start),
            handle: extensions.get().cloned(),
            idempotency: Idempotency::of(request.method(), key.is_some(), options.read_only),
            repeat: terms.repeat.capped(outer.map(|outer| outer.repeat)),
            is_nested: outer.is_some(),
            is_to_peer: settings.peers.iter().any(|peer| peer.is(&origin)),
            health: shared.health(partition, start),
            limiter: shared.limiter(&origin, partition, start),
            tokens: keyrings.find_map(|it| it.slot(&origin, request.headers(), name, start)),
            start,
            shared,
            next,
            terms,
            template,
            key,
        }
    }

    /// Checks what the call or its scope has set. The client's settings were checked by `build()`.
    #[inline]
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        match &self.terms {
            Cow::Borrowed(_) => Ok(()),
            Cow::Owned(terms) => terms.options.validate(),
        }
    }

    pub(super) fn request(&self) -> &Request {
        self.template.request
    }

    /// When a wait for something local that starts now must end.
    pub(super) fn wait_limit(&self) -> Deadline {
        self.timeouts.deadline.unwrap_or_else(|| self.timeouts.wait_limit(Instant::now()))
    }

    pub(super) fn retries(&self) -> RetryRules {
        let options = &self.terms.options;
        let backoff = options.backoff.clone().unwrap_or_default();
        let attempts = options.max_attempts.or(backoff.attempts()).unwrap_or(MAX_ATTEMPTS);
        RetryRules {
            repeat: self.repeat,
            idempotency: self.idempotency,
            max_attempts: if self.may_multiply() { attempts } else { 1 },
            max_retries_on_500: self.shared.settings.max_retries_on_500,
            max_retry_after: self.shared.settings.max_retry_after,
            backoff,
            used: Used::default(),
        }
    }

    pub(super) fn hedge(&self) -> Option<&Hedge> {
        let hedge = self.terms.options.hedge.as_ref()?.as_ref()?;
        let is_read =
            self.idempotency == Idempotency::Read && self.request().method() != Method::TRACE;
        let can_race = self.repeat.allows(self.idempotency, true) && !self.template.is_streamed();
        (is_read && can_race && self.may_multiply()).then_some(hedge)
    }

    fn may_multiply(&self) -> bool {
        !self.is_nested && !self.terms.scope.as_ref().is_some_and(|scope| scope.no_retries)
    }

    pub(super) fn emit(&self, event: Event<'_>) {
        self.shared.telemetry.emit(&self.call(), event);
    }

    pub(super) fn call(&self) -> CallLabels<'_> {
        CallLabels::new(self.request(), &self.terms.options)
    }
}

/// Puts the call's idempotency key, if it has one, in the header that the API reads.
fn attach_key(
    request: &mut Request,
    settings: &Settings,
    options: &CallOptions,
    is_nested: bool,
) -> Option<HeaderValue> {
    let for_origin = settings.key_headers.iter().find(|(it, _)| it.is(&origin::of(request.url())));
    let header = for_origin.map_or(IDEMPOTENCY_KEY, |(_, header)| header.clone());
    let honoured =
        options.generate_key.unwrap_or(for_origin.is_some() || settings.idempotency_keys);
    let is_write = key::is_needed(request.method()) && !options.read_only;

    let given = options.key.as_ref().and_then(Option::as_ref);
    let key = match key::supplied(request.headers(), &header, given) {
        Some(key) => key.clone(),
        None if honoured && is_write && !is_nested => Uuid::new_v4().to_string().try_into().ok()?,
        None => return None,
    };
    request.headers_mut().insert(header, key.clone());
    Some(key)
}
