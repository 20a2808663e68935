//! A message before it is stored, and its validation.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use reqwest::Request;
use uuid::Uuid;

use super::call_options::CallSettings;
use super::destination::{Backlog, DEFAULT_QUEUE, Destination, QUEUE_RULE, is_queue_name};
use super::record::{Labels, MessageId};
use super::request::{StoredRequest, refuse_credentials};
use crate::idempotency::{Repeat, key};
use crate::outbox::error::Error;
use crate::state::PartitionName;
use crate::util::origin;

/// The default is below the shortest time that a large API documents: 3 hours in PayPal's Vault.
const KEY_LIFETIME: Duration = Duration::from_secs(2 * 60 * 60);

/// The most bytes in a label. PostgreSQL cannot index much more.
pub(crate) const MAX_LABEL: usize = 1024;
/// This stands before and after the queue's name in a stored dedupe key.
const QUEUE_MARK: char = '\u{1f}';

/// A request to be delivered, and the rules for delivering it.
///
/// The request's method, URL, headers, body and timeout are stored. Credentials are not: the
/// worker's client adds them through [`Auth`](crate::Auth). A secret in the path or the body cannot
/// be recognised, and is stored.
///
/// It keeps the partition, the idempotency key, the labels and the `Repeat` of the request's
/// [options](crate::RequestBuilderExt::options), and of the [`Scope`](crate::Scope) that it is made
/// or enqueued in. Its own methods replace those. Timeouts, limits and waits are the worker's.
/// reqwest-middleware's `build()` drops what `with_extension` has added, so never use that for a
/// partition.
///
/// ```
/// use reqwest_resilience::outbox::Message;
///
/// let request = reqwest::Client::new().post("https://crm.example.com/leads").body("{}").build()?;
/// let message = Message::new(request)
///     .service("crm")
///     .operation("create_lead")
///     .entity("lead-123")
///     .keyed();
/// # Ok::<(), reqwest::Error>(())
/// ```
///
/// # Errors
///
/// An enqueue refuses it as [`InvalidMessage`](crate::outbox::ErrorKind::InvalidMessage) if it has:
///
/// - a [well-known credential](Self::allow_credential), or a user name or password in its URL;
/// - a streamed or multipart body, or one over the [limit](crate::outbox::Outbox::body_limit);
/// - more than 64 KiB of URL and headers;
/// - an entity, a label, a partition or a key with more than 1,024 bytes, or with a NUL character;
/// - a call option that cannot be stored: a body factory, `skip_auth`, `endpoint`,
///   `after_unknown_outcome` or `strict_rejections(true)`.
#[must_use = "a message does nothing until it is enqueued"]
pub struct Message {
    request: Request,
    call: CallSettings,
    keyed: bool,
    key: Option<String>,
    allowed_credentials: Vec<String>,
    options: MessageOptions,
}

/// Everything in a message except its request.
#[derive(Default)]
pub(crate) struct MessageOptions {
    pub(crate) labels: Labels,
    /// `None` for the default queue.
    pub(crate) queue: Option<String>,
    pub(crate) expire_after: Option<Duration>,
    pub(crate) dedupe_key: Option<String>,
    pub(crate) key_lifetime: Duration,
    repeat: Option<Repeat>,
    pub(crate) delay: Duration,
    pub(crate) ordered: bool,
    pub(crate) is_webhook: bool,
}

impl MessageOptions {
    pub(crate) fn repeat(&self) -> Repeat {
        // A webhook's receiver recognises a duplicate by its id.
        self.repeat.unwrap_or(if self.is_webhook { Repeat::Always } else { Repeat::IfRejected })
    }

    fn check(&self, idempotency_key: Option<&str>) -> Result<(), Error> {
        for (name, text) in [
            ("entity id", self.labels.entity.as_deref()),
            ("service", self.labels.service.as_deref()),
            ("operation", self.labels.operation.as_deref()),
            ("partition", self.labels.partition.as_deref()),
            ("dedupe key", self.dedupe_key.as_deref()),
            ("idempotency key", idempotency_key),
        ] {
            check_label(name, text.unwrap_or_default())?;
        }
        let problem = if self.dedupe_key.as_deref() == Some("") {
            "its dedupe key is empty, which would make unrelated messages count as one"
        } else if self.dedupe_key.as_ref().is_some_and(|key| key.starts_with(QUEUE_MARK)) {
            "its dedupe key starts with U+001F, which is reserved for the keys of named queues"
        } else if self.ordered && self.labels.entity.is_none() {
            "`ordered` needs an `entity` to order by"
        } else if !self.queue.as_deref().is_none_or(is_queue_name) {
            &format!("the name of its queue {QUEUE_RULE}")
        } else if self.expire_after.is_some_and(|time| time <= self.delay) {
            "it would expire before it is due (`expire_after`, `delay`)"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}

/// A message that has passed every check.
pub(crate) struct Accepted {
    pub(crate) request: StoredRequest,
    pub(crate) options: MessageOptions,
}

impl Message {
    /// A message that is due at once, in no particular order.
    pub fn new(mut request: Request) -> Self {
        let options = MessageOptions { key_lifetime: KEY_LIFETIME, ..MessageOptions::default() };
        let call = CallSettings::of(&mut request);
        Self { request, call, keyed: false, key: None, allowed_credentials: Vec::new(), options }
    }

    /// The queue that it waits in, with a name of up to 64 bytes. The default is `default`.
    ///
    /// Only a worker that [names the queue](crate::outbox::Worker::queues) delivers it.
    /// Applications that share a database need queues of their own, since a worker sends each
    /// message with its own credentials. Each queue also has its own dedupe keys and its own order.
    pub fn queue(mut self, name: impl Into<String>) -> Self {
        self.options.queue = Some(name.into()).filter(|name| name != DEFAULT_QUEUE);
        self
    }

    /// What the message is about, such as `lead-123`. It is logged, and finds the message in
    /// [`Outbox::by_entity`](crate::outbox::Outbox::by_entity).
    pub fn entity(mut self, id: impl Into<String>) -> Self {
        self.options.labels.entity = Some(id.into());
        self
    }

    /// A label for the API, such as `crm`.
    pub fn service(mut self, name: impl Into<String>) -> Self {
        self.options.labels.service = Some(name.into());
        self
    }

    /// A label for the action, such as `create_lead`.
    pub fn operation(mut self, name: impl Into<String>) -> Self {
        self.options.labels.operation = Some(name.into());
        self
    }

    /// The partition whose token and limits the deliveries use, as in
    /// [`CallOptions::partition`](crate::CallOptions::partition). It is stored, so name a tenant
    /// here and never its secret.
    pub fn partition(mut self, name: impl Into<String>) -> Self {
        self.options.labels.partition = Some(name.into());
        self
    }

    /// States that the API honours idempotency keys. One is made at enqueue and sent with every
    /// delivery, which makes it safe to deliver a POST again after an unknown outcome.
    ///
    /// You need not call this if the worker's client has
    /// [`idempotency_keys`](crate::ResilienceBuilder::idempotency_keys) for the API.
    pub fn keyed(mut self) -> Self {
        self.keyed = true;
        self
    }

    /// As [`keyed`](Self::keyed), with a key of your own. A blank key is ignored.
    ///
    /// If the request has an `Idempotency-Key` header, that is its key, with or without this call.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// How long the API remembers a key, counted from the first try that may have acted. The
    /// default is 2 hours.
    ///
    /// A longer time lets a message in doubt outlast a longer outage, but it must stay below what
    /// the API promises. Stripe keeps a key for at least 24 hours, and Adyen for 7 days. PayPal
    /// keeps one for 6 hours in Orders, and for 3 hours in Vault.
    pub fn key_lifetime(mut self, lifetime: Duration) -> Self {
        self.options.key_lifetime = lifetime;
        self
    }

    /// When it may be delivered again. The default is [`Repeat::IfRejected`]. [`Repeat::Always`]
    /// prefers a duplicate to a failure, and is a webhook's default.
    ///
    /// If the worker's client has [`Repeat::Never`] for the API, a message that may have acted is
    /// not sent again, unless it has `Always`.
    pub fn repeat(mut self, repeat: Repeat) -> Self {
        self.options.repeat = Some(repeat);
        self
    }

    /// If its queue already has a message with this key, enqueueing stores nothing and returns
    /// that message's id. The key stays in use until that message is purged, and is never sent.
    ///
    /// If that message has failed, nothing will be delivered, so the enqueue fails as
    /// [`DuplicateOfFailed`](crate::outbox::ErrorKind::DuplicateOfFailed).
    pub fn dedupe_key(mut self, key: impl Into<String>) -> Self {
        self.options.dedupe_key = Some(key.into());
        self
    }

    /// Lets the header or the query parameter with this `name` be stored, although it looks like a
    /// credential. The case of its letters makes no difference.
    ///
    /// Without this, an enqueue refuses a header that is marked sensitive, and well-known names
    /// such as `Authorization`, `Cookie`, `X-Api-Key`, `Private-Token` and `access_token`. The URL
    /// of a webhook is the customer's own, and may hold any parameter.
    pub fn allow_credential(mut self, name: impl Into<String>) -> Self {
        self.allowed_credentials.push(name.into());
        self
    }

    /// Delays the first try until this long after the enqueue.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.options.delay = delay;
        self
    }

    /// Fails it as [`Expired`](crate::outbox::Failure::Expired) if it is still waiting this long
    /// after the enqueue, even behind a rest or a pause. The time must be longer than its delay. A
    /// try that is under way goes on. By default a message never expires.
    pub fn expire_after(mut self, time: Duration) -> Self {
        self.options.expire_after = Some(time);
        self
    }

    /// Holds the message until every earlier ordered message of its [`entity`](Self::entity) has
    /// succeeded or been [settled](crate::outbox::Outbox::settle).
    ///
    /// A failed message therefore blocks the later ones until a person requeues or settles it.
    /// Messages without this have no guaranteed order.
    pub fn ordered(mut self) -> Self {
        self.options.ordered = true;
        self
    }

    /// Delivers it by the rules of [Standard Webhooks](crate::webhooks), through a worker that has
    /// a [webhook client](crate::ResilienceBuilder::webhook_client). Give webhooks a
    /// [`queue`](Self::queue) that only this worker serves. Any other worker leaves them waiting,
    /// and this one does the same with other messages.
    ///
    /// - It must name a [`partition`](Self::partition): the customer, or one of their endpoints.
    /// - It gets a `webhook-id` for all its tries, unless it has one. Its `Content-Type` is JSON,
    ///   unless it has another. Its body must be UTF-8.
    /// - Only a 2xx delivers it. Otherwise it gets ten tries, with waits of three to four days in
    ///   all, unless the worker sets `backoff` or `max_tries`. While its destination rests it
    ///   spends no tries, so set [`expire_after`](Self::expire_after) to limit a dead endpoint's
    ///   backlog.
    /// - A 410 fails it, and [pauses](crate::outbox::Outbox::pause) its origin for that partition.
    /// - A 429, a 502 or a 504 makes its destination [rest](crate::outbox::RestingDestination).
    ///
    /// ```
    /// use reqwest_resilience::outbox::Message;
    ///
    /// let request = reqwest::Client::new().post("https://acme.example.com/hooks").body("{}").build()?;
    /// let message = Message::new(request).webhook().partition("acme").queue("hooks");
    /// # Ok::<(), reqwest::Error>(())
    /// ```
    ///
    /// Needs the feature `webhooks`.
    #[cfg(feature = "webhooks")]
    pub fn webhook(mut self) -> Self {
        self.options.is_webhook = true;
        self
    }

    /// Fills what the message leaves unset from its call.
    fn with_call_settings(mut self) -> Result<Self, Error> {
        self.call = self.call.in_current_scope();
        self.call.check(self.options.is_webhook)?;
        let (call, labels) = (&self.call.options, &mut self.options.labels);
        for (label, of_call) in [
            (&mut labels.entity, call.entity_id.as_deref()),
            (&mut labels.service, call.service.as_deref()),
            (&mut labels.operation, call.operation.as_deref()),
            (&mut labels.partition, call.partition.as_ref().map(PartitionName::as_str)),
        ] {
            *label = label.take().or(of_call.map(Into::into));
        }
        let key = call.key.as_ref().and_then(Option::as_ref);
        let key = key.map(|key| String::from_utf8_lossy(key.as_bytes()).into());
        self.key = self.key.into_iter().chain(key).find(|key| !key.trim().is_empty());
        let wants_keys = call.given().and_then(|given| given.idempotency_keys);
        self.keyed |= wants_keys == Some(true) && key::is_needed(self.request.method());
        self.options.repeat = self.options.repeat.or(call.given().and_then(|given| given.repeat));
        self.options.repeat = Some(self.options.repeat().capped(self.call.max_repeat));
        Ok(self)
    }

    #[cfg(feature = "webhooks")]
    fn with_webhook_headers(mut self) -> Result<Self, Error> {
        if self.options.is_webhook {
            if self.options.labels.partition.as_deref().is_none_or(str::is_empty) {
                return Err(Error::invalid(
                    "a webhook must name a `partition`, since otherwise one customer's 410 would \
                     pause all others at that origin",
                ));
            }
            // reqwest moves a URL's user name and password to this header.
            if self.request.headers().contains_key(http::header::AUTHORIZATION) {
                return Err(Error::invalid(
                    "a webhook can have no password in its URL and no `Authorization`, since \
                     credentials are never stored; its signature takes their place",
                ));
            }
            crate::webhooks::prepare(&mut self.request).map_err(Error::invalid)?;
        }
        Ok(self)
    }

    pub(crate) fn accept(self, body_limit: usize) -> Result<Accepted, Error> {
        // An enqueue counts as a write, since another run of an `Operation` would repeat it.
        crate::scope::note_write();
        let message = self.with_call_settings()?;
        #[cfg(feature = "webhooks")]
        let message = message.with_webhook_headers()?;
        let Self { request, call, keyed, key, allowed_credentials, mut options } = message;
        refuse_credentials(&request, &allowed_credentials, options.is_webhook)?;
        let mut request = StoredRequest::new(request, body_limit)?;
        if let Some(key) = key.filter(|_| request.key.is_none()) {
            HeaderValue::from_bytes(key.as_bytes())
                .map_err(|_| Error::invalid("its idempotency key holds a control character"))?;
            request.key = Some(key);
        }
        if keyed {
            request.key.get_or_insert_with(|| Uuid::new_v4().to_string());
        }
        let wants_keys = call.options.given().and_then(|given| given.idempotency_keys);
        if request.key.is_none() && wants_keys == Some(false) {
            // A lifetime of zero stops the worker's client from adding a key.
            options.key_lifetime = Duration::ZERO;
        }
        options.check(request.key.as_deref())?;
        Ok(Accepted { request, options })
    }
}

/// Identifies the ordered messages of one entity in one queue. It is bytes, so that even a damaged
/// value can be read and then used in a query.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OrderingKey(pub(crate) Bytes);

impl Accepted {
    pub(crate) fn ordering_key(&self) -> Option<OrderingKey> {
        let entity = self.options.labels.entity.as_ref().filter(|_| self.options.ordered)?;
        Some(OrderingKey(match &self.options.queue {
            Some(queue) => format!("{queue}\0{entity}").into(),
            None => entity.clone().into(),
        }))
    }

    pub(crate) fn backlog(&self) -> Backlog {
        let partition = self.options.labels.partition.as_deref().unwrap_or_default();
        Backlog {
            queue: self.options.queue.as_deref().unwrap_or(DEFAULT_QUEUE).into(),
            destination: Destination::new(origin::of(&self.request.url).as_bytes(), partition),
        }
    }

    /// All queues share one unique index, so a named queue's keys start with its name.
    pub(crate) fn stored_dedupe_key(&self) -> Option<String> {
        let key = self.options.dedupe_key.as_ref()?;
        Some(match &self.options.queue {
            Some(queue) => format!("{QUEUE_MARK}{queue}{QUEUE_MARK}{key}"),
            None => key.clone(),
        })
    }
}

/// The result for one message of [`Outbox::enqueue_all`](crate::outbox::Outbox::enqueue_all).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enqueued {
    pub(crate) id: MessageId,
    pub(crate) is_duplicate: bool,
}

impl Enqueued {
    /// The id of the message, or for a duplicate, that of the earlier one.
    pub fn id(&self) -> MessageId {
        self.id
    }

    /// Whether it was left out because its [`dedupe_key`](Message::dedupe_key) is in use.
    pub fn is_duplicate(&self) -> bool {
        self.is_duplicate
    }
}

fn check_label(name: &str, text: &str) -> Result<(), Error> {
    let problem = if text.len() > MAX_LABEL {
        format!("has {} bytes, and the limit is {MAX_LABEL}", text.len())
    } else if text.contains('\0') {
        // SQLite could store it, but both databases should accept the same messages.
        "contains a NUL character, which SQL text cannot hold".into()
    } else {
        return Ok(());
    };
    Err(Error::invalid(format_args!("its {name} {problem}")))
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("method", self.request.method())
            .field("origin", &origin::of(self.request.url()))
            .field("queue", &self.options.queue)
            .field("entity", &self.options.labels.entity)
            .field("service", &self.options.labels.service)
            .field("operation", &self.options.labels.operation)
            .field("keyed", &self.keyed)
            .field("ordered", &self.options.ordered)
            .finish_non_exhaustive()
    }
}
