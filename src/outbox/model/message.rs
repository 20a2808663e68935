//! A message before it is stored, and its validation.

use std::fmt;
use std::time::Duration;

use http::HeaderValue;
use reqwest::Request;
use uuid::Uuid;

use crate::Repeat;
use crate::outbox::error::Error;
use crate::outbox::model::destination::{
    Backlog, DEFAULT_QUEUE, Destination, QUEUE_RULE, is_queue_name,
};
use crate::outbox::model::record::MessageId;
use crate::outbox::model::request::StoredRequest;
use crate::util::origin;

/// In bytes. PostgreSQL cannot index much more.
pub(in crate::outbox) const MAX_LABEL: usize = 1024;

/// A request to be delivered, and the rules for delivering it.
///
/// The request's method, URL, headers, body and timeout are stored. Credentials are not: a message
/// that carries one is refused, and the worker's client adds them through [`Auth`](crate::Auth).
///
/// **[`CallOptions`](crate::CallOptions) are lost when a request is built.** Give the
/// [`partition`](Self::partition), the [`idempotency_key`](Self::idempotency_key), the labels and
/// `Repeat` here.
///
/// Each label may be any text of up to 1,024 bytes without a NUL character.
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
/// An enqueue refuses it as [`InvalidMessage`](crate::outbox::ErrorKind::InvalidMessage) if it has
/// a credential, a streamed body, a body over the [limit](crate::outbox::Outbox::body_limit), or a
/// label that is not valid.
#[must_use = "a message does nothing until it is enqueued"]
pub struct Message {
    request: Request,
    keyed: bool,
    key: Option<String>,
    options: MessageOptions,
}

/// Everything in a message except its request.
pub(in crate::outbox) struct MessageOptions {
    pub(in crate::outbox) labels: Labels,
    /// `None` for the default queue.
    pub(in crate::outbox) queue: Option<String>,
    pub(in crate::outbox) expire_after: Option<Duration>,
    pub(in crate::outbox) dedupe_key: Option<String>,
    pub(in crate::outbox) key_lifetime: Duration,
    repeat: Option<Repeat>,
    pub(in crate::outbox) delay: Duration,
    pub(in crate::outbox) ordered: bool,
    pub(in crate::outbox) is_webhook: bool,
}

impl MessageOptions {
    pub(in crate::outbox) fn repeat(&self) -> Repeat {
        // A webhook's receiver knows a repeat by its id.
        self.repeat.unwrap_or(if self.is_webhook { Repeat::Always } else { Repeat::IfRejected })
    }
}

#[derive(Default)]
pub(in crate::outbox) struct Labels {
    pub(in crate::outbox) entity: Option<String>,
    pub(in crate::outbox) service: Option<String>,
    pub(in crate::outbox) operation: Option<String>,
    pub(in crate::outbox) partition: Option<String>,
}

/// A message that has passed every check.
pub(in crate::outbox) struct Accepted {
    pub(in crate::outbox) request: StoredRequest,
    pub(in crate::outbox) options: MessageOptions,
}

impl Message {
    /// A message that is due at once, in no particular order.
    pub fn new(request: Request) -> Self {
        let options = MessageOptions {
            labels: Labels::default(),
            queue: None,
            expire_after: None,
            dedupe_key: None,
            key_lifetime: Duration::from_secs(23 * 60 * 60),
            repeat: None,
            delay: Duration::ZERO,
            ordered: false,
            is_webhook: false,
        };
        Self { request, keyed: false, key: None, options }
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
    /// The client's [`idempotency_keys`](crate::ResilienceBuilder::idempotency_keys) does not do
    /// this, since a key must be stored with the message.
    pub fn keyed(mut self) -> Self {
        self.keyed = true;
        self
    }

    /// As [`keyed`](Self::keyed), with a key of your own. A blank key is none.
    ///
    /// An `Idempotency-Key` header that the request already has is kept, and counts without either
    /// method.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// How long the API remembers a key, counted from the first try. The default is 23 hours.
    ///
    /// Stay below what the API promises. If it has forgotten the key, it applies the request again.
    /// Stripe keeps a key for at least 24 hours and Adyen for 31 days. **PayPal keeps one for only
    /// 6 hours** in Orders and 3 hours in Vault, so the default is too long there.
    pub fn key_lifetime(mut self, lifetime: Duration) -> Self {
        self.options.key_lifetime = lifetime;
        self
    }

    /// When it may be delivered again. The default is [`Repeat::IfRejected`], whatever the client's
    /// own setting. [`Repeat::Always`] prefers a duplicate to a failure, and is a webhook's
    /// default.
    pub fn repeat(mut self, repeat: Repeat) -> Self {
        self.options.repeat = Some(repeat);
        self
    }

    /// If its queue already has a message with this key, enqueueing stores nothing and returns
    /// that message's id. The key stays in use until that message is purged, and is never sent.
    pub fn dedupe_key(mut self, key: impl Into<String>) -> Self {
        self.options.dedupe_key = Some(key.into());
        self
    }

    /// Delays the first try until this long after the enqueue.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.options.delay = delay;
        self
    }

    /// Fails it as [`Expired`](crate::outbox::Failure::Expired) if it is still waiting this long
    /// after the enqueue. A try that is under way goes on, and nothing is deleted.
    pub fn expire_after(mut self, time: Duration) -> Self {
        self.options.expire_after = Some(time);
        self
    }

    /// Holds the message until every earlier ordered message of its [`entity`](Self::entity) has
    /// succeeded or been [settled](crate::outbox::Outbox::settle).
    ///
    /// A failed message therefore blocks the later ones until a person requeues or settles it.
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
    ///   unless it has another.
    /// - Only a 2xx delivers it. Otherwise it gets ten tries, with waits of three to four days in
    ///   all, unless the worker sets `backoff` or `max_tries`. While its destination rests it
    ///   spends no tries, so set [`expire_after`](Self::expire_after) to limit a dead endpoint's
    ///   backlog.
    /// - A 410 fails it, and [pauses](crate::outbox::Outbox::pause) its origin for that partition.
    /// - A 429, a 502 or a 504 makes its destination rest.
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

    pub(in crate::outbox) fn accept(self, body_limit: usize) -> Result<Accepted, Error> {
        #[cfg(feature = "webhooks")]
        let Self { request, keyed, key, options } = self.with_webhook_headers()?;
        #[cfg(not(feature = "webhooks"))]
        let Self { request, keyed, key, options } = self;
        let mut request = StoredRequest::new(request, body_limit)?;
        if let Some(key) = key.filter(|key| request.key.is_none() && !key.trim().is_empty()) {
            HeaderValue::from_bytes(key.as_bytes())
                .map_err(|_| Error::invalid("its idempotency key holds a control character"))?;
            request.key = Some(key);
        }
        if keyed {
            request.key.get_or_insert_with(|| Uuid::new_v4().to_string());
        }
        for (name, text) in [
            ("entity id", &options.labels.entity),
            ("service", &options.labels.service),
            ("operation", &options.labels.operation),
            ("partition", &options.labels.partition),
            ("dedupe key", &options.dedupe_key),
            ("idempotency key", &request.key),
        ] {
            check_label(name, text.as_deref().unwrap_or_default())?;
        }
        if options.dedupe_key.as_deref() == Some("") {
            return Err(Error::invalid(
                "its dedupe key is empty, which would make unrelated messages count as one",
            ));
        }
        if options.ordered && options.labels.entity.is_none() {
            return Err(Error::invalid("`ordered` needs an `entity` to order by"));
        }
        if !options.queue.as_deref().is_none_or(is_queue_name) {
            return Err(Error::invalid(format_args!("the name of its queue {QUEUE_RULE}")));
        }
        if options.expire_after.is_some_and(|time| time <= options.delay) {
            return Err(Error::invalid(
                "it would expire before it is due (`expire_after`, `delay`)",
            ));
        }
        Ok(Accepted { request, options })
    }
}

impl Accepted {
    pub(in crate::outbox) fn backlog(&self) -> Backlog {
        let partition = self.options.labels.partition.as_deref().unwrap_or_default();
        Backlog {
            queue: self.options.queue.as_deref().unwrap_or(DEFAULT_QUEUE).into(),
            destination: Destination::new(origin::of(&self.request.url).as_bytes(), partition),
        }
    }

    /// All queues share one unique index, so a named queue's keys start with its name, between two
    /// unit separators.
    pub(in crate::outbox) fn stored_dedupe_key(&self) -> Option<String> {
        let key = self.options.dedupe_key.as_ref()?;
        Some(match &self.options.queue {
            Some(queue) => format!("\u{1f}{queue}\u{1f}{key}"),
            None => key.clone(),
        })
    }

    /// What it uses that the first release would ignore.
    pub(in crate::outbox) fn feature_of_format_2(&self) -> Option<&'static str> {
        let queue = self.options.queue.as_ref().map(|_| "a named queue");
        let webhook = self.options.is_webhook.then_some("a webhook");
        webhook.or(queue).or(self.options.expire_after.map(|_| "an expiry"))
    }
}

/// What became of one message of [`Outbox::enqueue_all`](crate::outbox::Outbox::enqueue_all).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enqueued {
    pub(in crate::outbox) id: MessageId,
    pub(in crate::outbox) is_duplicate: bool,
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
    match text.len() {
        length if length > MAX_LABEL => Err(Error::invalid(format_args!(
            "its {name} has {length} bytes, and the limit is {MAX_LABEL}"
        ))),
        // SQLite could store it, but both databases should accept the same messages.
        _ if text.contains('\0') => Err(Error::invalid(format_args!(
            "its {name} contains a NUL character, which SQL text cannot hold"
        ))),
        _ => Ok(()),
    }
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
