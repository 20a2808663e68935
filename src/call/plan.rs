//! Everything about a call that is fixed before its first attempt: options, deadline, key.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::{Extensions, HeaderValue, Method};
use reqwest::Request;
use reqwest_middleware::Next;
use tokio::time::Instant;
use uuid::Uuid;

use crate::auth::Slot;
use crate::options::CallOptions;
use crate::origin;
use crate::partition::{Health, Limiter, Name};
use crate::policy::hedge::Hedge;
use crate::policy::key::{self, IDEMPOTENCY_KEY};
use crate::policy::resend::{Nature, Repeat};
use crate::policy::retry::{Retries, Used};
use crate::policy::timeouts::{Deadline, Timeouts};
use crate::report::Timeout;
use crate::scope::{self, Scope};
use crate::settings::{Settings, Shared};
use crate::telemetry::{Event, Subject};
use crate::transport::{Enclosing, Template};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(30);
const MAX_ATTEMPTS: u32 = 3;

pub(super) struct Plan<'a> {
    pub(super) shared: &'a Shared,
    pub(super) next: Next<'a>,
    pub(super) options: Cow<'a, CallOptions>,
    pub(super) scope: Option<Arc<Scope>>,
    pub(super) template: Template,
    pub(super) timeouts: Timeouts,
    pub(super) key: Option<HeaderValue>,
    pub(super) nature: Nature,
    pub(super) repeat: Repeat,
    /// Another `Resilience`, earlier in the stack, does the retrying and the reporting.
    pub(super) is_nested: bool,
    pub(super) is_to_peer: bool,
    pub(super) health: Arc<Health>,
    pub(super) limiter: Option<Arc<Limiter>>,
    pub(super) tokens: Option<Arc<Slot>>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(
        shared: &'a Shared,
        mut request: Request,
        extensions: &Extensions,
        next: Next<'a>,
        now: Instant,
    ) -> Self {
        let (settings, scope) = (&shared.settings, scope::current());
        let enclosing = Enclosing::of(extensions);
        let overrides = match (extensions.get::<CallOptions>(), &scope) {
            (Some(call), Some(scope)) => Some(call.clone().or(&scope.options)),
            (call, scope) => call.or(scope.as_ref().map(|scope| &scope.options)).cloned(),
        };
        let timeouts = timeouts(settings, overrides.as_ref(), scope.as_deref(), &request, now);
        let key = attach_key(&mut request, settings, overrides.as_ref(), enclosing.is_some());
        let options = match overrides {
            Some(overrides) => Cow::Owned(overrides.or(&settings.options)),
            None => Cow::Borrowed(&settings.options),
        };
        let repeat = options.repeat.unwrap_or_default();
        let repeat = repeat.capped(scope.as_ref().and_then(|scope| scope.max_repeat));

        let (origin, name) = (origin::of(request.url()), options.partition.as_ref());
        let partition = name.map_or(&*origin, Name::key);
        let mut keyrings = shared.keyrings.iter().filter(|_| !options.skip_auth);
        Self {
            nature: Nature::of(request.method(), key.is_some(), options.read_only),
            repeat: repeat.capped(enclosing.map(|outer| outer.repeat)),
            is_nested: enclosing.is_some(),
            is_to_peer: settings.peers.iter().any(|peer| peer.is(&origin)),
            health: shared.health(partition, now),
            limiter: shared.limiter(&origin, partition, now),
            tokens: keyrings.find_map(|it| it.slot(&origin, request.headers(), name, now)),
            template: Template::new(request, extensions.get().cloned(), settings.replay_limit),
            shared,
            next,
            options,
            scope,
            timeouts,
            key,
        }
    }

    pub(super) fn request(&self) -> &Request {
        &self.template.request
    }

    /// When a wait for something local that starts now must end.
    pub(super) fn wait_limit(&self) -> Deadline {
        self.timeouts.deadline.unwrap_or_else(|| self.timeouts.wait_limit(Instant::now()))
    }

    pub(super) fn retries(&self) -> Retries {
        let backoff = self.options.backoff.clone().unwrap_or_default();
        let attempts = self.options.max_attempts.or(backoff.attempts()).unwrap_or(MAX_ATTEMPTS);
        Retries {
            repeat: self.repeat,
            nature: self.nature,
            max_attempts: if self.may_multiply() { attempts } else { 1 },
            max_retries_on_500: self.shared.settings.max_retries_on_500,
            max_retry_after: self.shared.settings.max_retry_after,
            backoff,
            used: Used::default(),
        }
    }

    pub(super) fn hedge(&self) -> Option<&Hedge> {
        let hedge = self.options.hedge.as_ref()?.as_ref()?;
        let is_read = self.nature == Nature::Read && self.request().method() != Method::TRACE;
        let can_race = self.repeat.allows(self.nature, true) && !self.template.is_streamed();
        (is_read && can_race && self.may_multiply()).then_some(hedge)
    }

    fn may_multiply(&self) -> bool {
        !self.is_nested && !self.scope.as_ref().is_some_and(|scope| scope.no_retries)
    }

    pub(super) fn emit(&self, event: Event<'_>) {
        self.shared.telemetry.emit(&self.subject(), event);
    }

    pub(super) fn subject(&self) -> Subject<'_> {
        let request = self.request();
        Subject {
            method: request.method(),
            host: request.url().host_str().unwrap_or_default(),
            port: request.url().port_or_known_default(),
            service: self.options.service.as_deref(),
            operation: self.options.operation.as_deref(),
            entity_id: self.options.entity_id.as_deref(),
        }
    }
}

fn timeouts(
    settings: &Settings,
    overrides: Option<&CallOptions>,
    scope: Option<&Scope>,
    request: &Request,
    now: Instant,
) -> Timeouts {
    let (client, own) = (&settings.options, request.timeout().copied());
    let layered =
        |get: fn(&CallOptions) -> Option<Duration>| overrides.and_then(get).or(get(client));
    // The request's own timeout replaces the client's limits, as it does in reqwest.
    let (deadline, total, read) = match own {
        Some(_) => (None, None, Duration::MAX),
        None => (client.deadline.unwrap_or(Some(DEADLINE)), client.total_timeout, READ_TIMEOUT),
    };
    let deadline = overrides.and_then(|it| it.deadline).unwrap_or(deadline);
    let total = overrides.and_then(|it| it.total_timeout).or(total);

    let total = Deadline::earliest(
        [total, own].map(|limit| Some(Deadline::new(now, limit?, Timeout::Total))),
    );
    let deadline = deadline.map(|limit| Deadline::new(now, limit, Timeout::Deadline));
    Timeouts {
        connect: layered(|it| it.connect_timeout).unwrap_or(CONNECT_TIMEOUT),
        read: layered(|it| it.read_timeout).unwrap_or(read),
        deadline: Deadline::earliest([total, deadline, scope.and_then(|scope| scope.deadline)]),
        total,
    }
}

/// Puts the call's idempotency key, if it has one, in the header that the API reads.
fn attach_key(
    request: &mut Request,
    settings: &Settings,
    overrides: Option<&CallOptions>,
    is_nested: bool,
) -> Option<HeaderValue> {
    let for_origin = settings.key_headers.iter().find(|(it, _)| it.is(&origin::of(request.url())));
    let header = for_origin.map_or(IDEMPOTENCY_KEY, |(_, header)| header.clone());
    let by_default = for_origin.is_some() || settings.options.generate_key == Some(true);
    let honoured = overrides.and_then(|it| it.generate_key).unwrap_or(by_default);
    let is_write = key::is_needed(request.method()) && !overrides.is_some_and(|it| it.read_only);

    let given = overrides.and_then(|it| it.key.as_ref()?.as_ref());
    let key = match key::supplied(request.headers(), &header, given) {
        Some(key) => key.clone(),
        None if honoured && is_write && !is_nested => Uuid::new_v4().to_string().try_into().ok()?,
        None => return None,
    };
    request.headers_mut().insert(header, key.clone());
    Some(key)
}
