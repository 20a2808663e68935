//! Server-sent events that go on after a break.
//!
//! As a download does, this wraps the client and makes an ordinary call for each connection.
//! `subscription` is the loop. It sends through `source`, parses through `reader`, and asks
//! `position` whether the events go on exactly where they stopped.

mod error;
mod position;
mod reader;
mod source;
mod subscription;

use std::fmt;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, TryFutureExt, stream};
use reqwest::Response;
use reqwest_middleware::RequestBuilder;
use sse_core::MessageEvent;

pub use self::error::EventsError;
use self::subscription::Subscription;
use crate::retry::Backoff;

/// A stream of server-sent events, which never repeats or skips an event without telling you.
///
/// A GET, or another method that only reads, is a *feed*. After a break or an end, it reconnects
/// with `Last-Event-ID`, until the server answers 204. It stays with one endpoint while that works,
/// and moves on after five idle timeouts without an event.
///
/// A POST, such as a request for a model's answer, ends when its response does. It is sent again
/// only if it breaks before its first event, and [`Repeat`](crate::Repeat) and `max_attempts`
/// allow that.
///
/// ```
/// use futures_util::StreamExt;
/// use reqwest_resilience::Events;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # use reqwest_resilience::testing::{Answer, FakeServer};
/// # let client = FakeServer::script([Answer::status(204)]).client(Default::default());
/// let mut events = Events::new(client.get("https://api.example.com/orders/feed")).into_stream();
/// while let Some(event) = events.next().await {
///     match event {
///         Ok(event) => println!("{}", event.data()),
///         Err(error) if error.is_gap() => println!("load all orders again"),
///         Err(error) => return Err(error.into()),
///     }
/// }
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// The stream fails if its first call fails, on a permanent status, and when it may not reconnect:
/// after too many [fruitless reconnects](Self::max_fruitless_reconnects), with `Repeat::Never`, or
/// after a total timeout or a scope's deadline.
#[must_use]
pub struct Events {
    request: RequestBuilder,
    settings: Settings,
}

struct Settings {
    backoff: Backoff,
    max_fruitless: u32,
    max_event_size: usize,
    on_open: Box<dyn FnMut(&Response) + Send>,
}

impl Events {
    /// Reads the events that `request` gets. Its own `Last-Event-ID`, if any, is where they start.
    ///
    /// Every reconnect has its headers and options, and the [`Scope`](crate::Scope) in which the
    /// stream was first polled.
    pub fn new(request: RequestBuilder) -> Self {
        let (backoff, on_open) = (Backoff::default(), Box::new(|_: &Response| ()));
        let settings = Settings { backoff, max_fruitless: 20, max_event_size: 16 << 20, on_open };
        Self { request, settings }
    }

    /// How many reconnects in a row may bring no new event. The default is 20.
    ///
    /// A quiet feed is no failure: a connection that stays open for a second also resets the count.
    /// In an [`Operation`](crate::Operation), each fruitless reconnect takes one of its attempts.
    pub fn max_fruitless_reconnects(mut self, reconnects: u32) -> Self {
        self.settings.max_fruitless = reconnects;
        self
    }

    /// The waits before reconnects, which grow while those are fruitless. The default is
    /// exponential, from 200 ms up to 10 s. A longer `retry` or `Retry-After` is obeyed, up to 5 min.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.settings.backoff = backoff;
        self
    }

    /// The most bytes in one line, and in one event's data. The default is 16 MiB.
    pub fn max_event_size(mut self, bytes: usize) -> Self {
        self.settings.max_event_size = bytes;
        self
    }

    /// Shows `hook` each connection's response before its first event. It can read the headers, the
    /// [`History`](crate::History) or the [`Cost`](crate::Cost).
    pub fn on_open(mut self, hook: impl FnMut(&Response) + Send + 'static) -> Self {
        self.settings.on_open = Box::new(hook);
        self
    }

    /// The events, in order. The stream ends after any error except a [gap](EventsError::is_gap).
    pub fn into_stream(
        self,
    ) -> impl Stream<Item = Result<Event, EventsError>> + Send + Unpin + 'static {
        let events = |subscription| {
            stream::unfold(Some(subscription), |subscription: Option<Box<Subscription>>| async {
                let mut subscription = subscription?;
                let item = subscription.next().await.transpose()?;
                let goes_on = item.as_ref().err().is_none_or(EventsError::is_gap);
                Some((item, goes_on.then_some(subscription)))
            })
        };
        Subscription::open(self).map_ok(events).try_flatten_stream().boxed().fuse()
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

/// One event from [`Events`].
#[derive(Clone, PartialEq, Eq)]
pub struct Event(MessageEvent);

/// An event's id. The parser makes a new one for each `id` line, and shares it after that.
type Id = Arc<str>;

impl Event {
    /// Its `event` field, or `message` if it has none.
    pub fn event_type(&self) -> &str {
        &self.0.event
    }

    /// Its `data` fields, with a line feed between them.
    pub fn data(&self) -> &str {
        &self.0.data
    }

    /// The last id that the server gave, in this event or before it.
    pub fn id(&self) -> Option<&str> {
        self.0.last_event_id.as_deref()
    }
}

/// Shows none of the server's text, which may be secret.
impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("length", &self.data().len()).finish_non_exhaustive()
    }
}
