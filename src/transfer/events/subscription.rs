//! The state of one event stream, and what it does when a connection ends.

use std::sync::Arc;
use std::time::Duration;

use reqwest::Response;
use tokio::time::{Instant, sleep_until};

use super::error::{Cause, EventsError, Gap, Stop};
use super::position::{Arrival, Position};
use super::reader::{Item, Reader};
use super::source::{LAST_EVENT_ID, Source, endpoint_of};
use super::{Event, Events, Settings};
use crate::report::{Class, EndpointName, ErrorKind, History, Validate, require};
use crate::retry::Ending;
use crate::scope::{self, Scope};
use crate::util::jitter;
use crate::util::time::after;

/// The longest wait that a server can ask for.
const MAX_WAIT: Duration = Duration::from_secs(5 * 60);
/// A feed that has no event for this long is quiet, and not broken.
const QUIET: Duration = Duration::from_secs(1);
/// After this many idle timeouts without an event, the endpoint may hang, so the feed moves on.
const MAX_STALLS: u32 = 5;

pub(super) struct Subscription {
    settings: Settings,
    source: Source,
    scope: Scope,
    position: Position,
    /// `None` while it reconnects, and after a 204.
    connection: Option<Connection>,
    /// The endpoint that gave the last event or id.
    home: Option<Arc<EndpointName>>,
    /// An event that waits until the caller has seen the gap before it.
    held: Option<Event>,
    /// The server's last `retry`.
    retry: Duration,
    fruitless: u32,
    /// The idle timeouts since the last event.
    stalls: u32,
}

struct Connection {
    reader: Reader,
    history: History,
    endpoint: Option<Arc<EndpointName>>,
    opened: Instant,
    has_delivered: bool,
    went_back: bool,
}

/// How the last connection has ended.
#[derive(Clone, Copy, Default)]
struct Closed {
    /// The next call is no retry, so it takes none of an operation's attempts.
    has_worked: bool,
    /// The next call goes to an endpoint that has not failed, so it needs no wait.
    is_moving: bool,
}

impl Subscription {
    /// Makes the first call. If that fails, the client's own retries were enough.
    pub(super) async fn open(events: Events) -> Result<Box<Self>, EventsError> {
        let Events { request, settings } = events;
        let size = settings.max_event_size;
        let has_room = require(size > 0, "max_event_size", size, "must be above zero");
        has_room.and(settings.backoff.validate()).map_err(Cause::Setting)?;
        let (mut source, request) = Source::new(request)?;
        let position = Position::at(request.headers().get(LAST_EVENT_ID));
        let (result, history) = source.send(request).await;
        let mut subscription = Box::new(Self {
            settings,
            source,
            scope: Scope::current(),
            position,
            connection: None,
            home: None,
            held: None,
            retry: Duration::ZERO,
            fruitless: 0,
            stalls: 0,
        });
        subscription.accept(result?, history);
        Ok(subscription)
    }

    fn accept(&mut self, response: Response, history: History) {
        if response.status() != 204 {
            (self.settings.on_open)(&response);
            let id = self.position.id.clone();
            self.connection = Some(Connection {
                reader: Reader::new(response, self.settings.max_event_size, id),
                endpoint: endpoint_of(&history),
                history,
                opened: Instant::now(),
                has_delivered: false,
                went_back: false,
            });
        }
    }

    pub(super) async fn next(&mut self) -> Result<Option<Event>, EventsError> {
        while let (None, Some(connection)) = (&self.held, &mut self.connection) {
            let is_feed = self.source.is_feed;
            let cause = match connection.reader.next().await {
                Ok(Some(item)) => {
                    self.take(item)?;
                    continue;
                }
                Ok(None) if is_feed && self.source.request.is_some() => Cause::Ended,
                Ok(None) => return Ok(None),
                Err(cause) => cause,
            };
            Box::pin(scope::outside(self.scope.clone().run(self.reconnect(cause)))).await?;
        }
        Ok(self.held.take())
    }

    /// Puts the item's event in `held`, unless it is a copy. Fails if there is a gap before it.
    fn take(&mut self, item: Item) -> Result<(), Cause> {
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let mut result = Ok(());
        match item {
            Item::Retry(wait) => self.retry = wait.min(MAX_WAIT),
            Item::WithoutId(event) => (self.held, self.position.is_past_id) = (Some(event), true),
            Item::NewId(_, event) if !self.source.is_feed => self.held = event,
            Item::NewId(id, event) => {
                match self.position.move_to(id, event.as_ref()) {
                    Arrival::Copy => return Ok(()),
                    Arrival::New => {}
                    Arrival::WentBack => result = Err(Cause::Gap(Gap::WentBack)),
                }
                self.held = event;
                self.home.clone_from(&connection.endpoint);
            }
        }
        connection.has_delivered |= self.held.is_some();
        connection.went_back |= result.is_err();
        result
    }

    /// Replaces the connection. Fails with a gap if events may be missing or repeated.
    async fn reconnect(&mut self, mut cause: Cause) -> Result<(), EventsError> {
        let mut closed = match self.close(&cause) {
            Ok(closed) => closed,
            Err(stop) => return Err(EventsError { cause, stop }),
        };
        let mut asked = Duration::ZERO;
        loop {
            let (request, until) = match self.plan(&cause, asked, closed) {
                Ok(next) => next,
                Err(stop) => return Err(EventsError { cause, stop: Some(stop) }),
            };
            // The cause may hold a response, whose connection and permits must not outlast the wait.
            drop(cause);
            sleep_until(until).await;
            let (result, history) = self.source.send(request).await;
            let is_transient = matches!(history.ending(), Ending::Transient | Ending::NotSent);
            (asked, closed) = (history.retry_after().unwrap_or_default(), Closed::default());
            cause = match result {
                Ok(response) => {
                    let gap = self.gap_before(&history);
                    self.accept(response, history);
                    return gap.map_or(Ok(()), |gap| Err(Cause::Gap(gap).into()));
                }
                Err(cause) if is_transient && self.source.is_feed => cause,
                Err(cause) => return Err(cause.into()),
            };
        }
    }

    /// Judges the connection that has ended. Fails if no reconnect is allowed.
    fn close(&mut self, cause: &Cause) -> Result<Closed, Option<Stop>> {
        let Connection { reader, history, endpoint, opened, has_delivered, went_back } =
            self.connection.take().ok_or(None)?;
        let kind = match cause {
            Cause::Transport(error) => ErrorKind::of(error),
            Cause::TooLarge(_) => ErrorKind::InvalidResponse,
            _ => ErrorKind::ConnectionLost,
        };
        if !self.source.is_feed && has_delivered {
            return Err(Some(Stop::Delivered));
        }
        // After a total timeout, a reconnect would bypass the user's limit.
        if kind == ErrorKind::Deadline || !Class::of_error(kind).is_transient() {
            return Err(None);
        }
        // The call has seen this break while it read ahead, and has already decided not to retry.
        if !self.source.is_feed && history.stop_reason.is_give_up() {
            return Err(None);
        }
        if history.is_write {
            self.source.bind_to(&history);
        }
        // A server may end each response at once, and use `retry` to have itself polled.
        let pause = if matches!(cause, Cause::Ended) { self.retry } else { Duration::ZERO };
        let was_quiet = opened.elapsed() + pause >= QUIET && !reader.is_in_event();
        let has_worked = self.source.is_feed && (was_quiet || (has_delivered && !went_back));
        if has_worked {
            self.fruitless = 0;
            self.source.rounds.forget_failures();
        }
        let stalls = self.stalls.saturating_add((kind == ErrorKind::ReadTimeout).into());
        self.stalls = if has_delivered { 0 } else { stalls };
        // Ids may be local to an endpoint, so stay with the one that gave them while it works.
        let is_at_home = is_same_endpoint(&endpoint, &self.home) && self.stalls < MAX_STALLS;
        let stays = has_worked && (has_delivered || is_at_home);
        self.source.start_next_at(endpoint.filter(|_| stays));
        let is_moving = !stays && !history.is_write && self.source.rounds.has_fresh_endpoint();
        Ok(Closed { has_worked, is_moving })
    }

    /// The next request and when to send it, if one is allowed. `asked` is the server's
    /// `Retry-After`, or zero.
    fn plan(
        &mut self,
        cause: &Cause,
        asked: Duration,
        Closed { has_worked, is_moving }: Closed,
    ) -> Result<(reqwest::Request, Instant), Stop> {
        let mut request = self.source.request.take().ok_or(Stop::NotAllowed)?;
        let (least, backoff) = (asked.max(self.retry), &self.settings.backoff);
        let wait = backoff.wait_after(self.fruitless, least, Duration::MAX, jitter::sample());
        let wait = if is_moving { Duration::ZERO } else { wait.whole() };
        let until = after(Instant::now(), wait);
        if self.fruitless >= self.settings.max_fruitless {
            return Err(Stop::Fruitless);
        } else if asked > MAX_WAIT {
            return Err(Stop::WaitTooLong);
        } else if !scope::allows_until(until) {
            return Err(Stop::Deadline);
        } else if !has_worked && !self.source.rounds.take_attempt() {
            return Err(Stop::Attempts);
        }
        self.fruitless += 1;
        self.source.rounds.announce(cause, wait);
        match self.position.header() {
            Some(id) => request.headers_mut().insert(LAST_EVENT_ID, id),
            None => request.headers_mut().remove(LAST_EVENT_ID),
        };
        Ok((request, until))
    }

    /// Notes a reconnect, and gives the gap if the new connection may not start at the right event.
    fn gap_before(&mut self, history: &History) -> Option<Gap> {
        if !self.source.is_feed {
            return None;
        }
        let has_moved = self.home.is_some() && !is_same_endpoint(&self.home, &endpoint_of(history));
        let gap = match self.position.resume() {
            false => Gap::NoId,
            true if has_moved => Gap::OtherEndpoint,
            true => return None,
        };
        self.position.resumed_at = None;
        Some(gap)
    }
}

fn is_same_endpoint(a: &Option<Arc<EndpointName>>, b: &Option<Arc<EndpointName>>) -> bool {
    a.as_ref().map(|a| &a.url) == b.as_ref().map(|b| &b.url)
}
