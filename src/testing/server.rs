//! A server that is a middleware: it answers each request in place of the network.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::BoxFuture;
use http::{Extensions, HeaderName, HeaderValue};
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next, Result};
use tokio::time::{Instant, sleep_until};

use super::answer::Answer;
use super::received::Received;
use crate::client::Resilience;
use crate::config::Checkpoint;
use crate::idempotency::key::IDEMPOTENCY_KEY;
use crate::idempotency::method;
use crate::transport::fake;
use crate::util::origin;
use crate::util::sync::Lock;
use crate::util::time::after;

/// A scripted stand-in for a server. It opens no socket, so a test can pause tokio's clock.
///
/// It answers every URL. Use its [`client`](Self::client), or add it as the last middleware of your
/// own. A request never reaches reqwest. So no redirect is followed, no default header is added, no
/// name is resolved or guarded, and the only timeouts are those of a `Resilience`.
///
/// Clones are the same server, which keeps every request in memory until the last is dropped.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::Resilience;
/// use reqwest_resilience::testing::{Answer, FakeServer};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// let server = FakeServer::script([Answer::silence(), Answer::status(200).body("sun")]);
/// let client = server.client(Resilience::default());
///
/// assert_eq!(client.get("https://api.example.com/forecast").send().await?.text().await?, "sun");
/// assert!(server.received()[1].at() > Duration::from_secs(10));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct FakeServer {
    handler: Arc<dyn Fn(&Received) -> Answer + Send + Sync>,
    /// `None` if it ignores idempotency keys.
    key_header: Option<HeaderName>,
    start: Instant,
    traffic: Arc<Lock<Traffic>>,
}

#[derive(Default)]
struct Traffic {
    received: Vec<Received>,
    applied: Vec<Received>,
    /// The origin and the key of each write that was applied.
    keys: HashSet<(String, HeaderValue)>,
    outage: Option<(Outage, Instant)>,
}

#[derive(Clone, Copy)]
enum Outage {
    Refusing,
    Hanging,
}

impl FakeServer {
    /// Gives these answers in order, and then repeats the last. A number stands for that status.
    ///
    /// # Panics
    ///
    /// If there is no answer.
    #[track_caller]
    pub fn script(answers: impl IntoIterator<Item: Into<Answer>>) -> Self {
        let answers = Vec::from_iter(answers.into_iter().map(Into::into));
        let last = answers.len().checked_sub(1).expect("a script needs at least one answer");
        Self::from_fn(move |request| answers[request.index.min(last)].clone())
    }

    /// Asks `handler` for the answer to each request.
    pub fn from_fn(handler: impl Fn(&Received) -> Answer + Send + Sync + 'static) -> Self {
        Self {
            handler: Arc::new(handler),
            key_header: Some(IDEMPOTENCY_KEY),
            start: Instant::now(),
            traffic: Arc::default(),
        }
    }

    /// Reads idempotency keys from this header. The default is `Idempotency-Key`.
    #[must_use]
    pub fn idempotency_header(self, name: HeaderName) -> Self {
        Self { key_header: Some(name), ..self }
    }

    /// Applies a write each time it comes, as an API without idempotency keys does.
    #[must_use]
    pub fn ignore_keys(self) -> Self {
        Self { key_header: None, ..self }
    }

    /// A client whose calls go through `resilience` to this server.
    ///
    /// # Panics
    ///
    /// If reqwest cannot build a client, as `reqwest::Client::new` does.
    pub fn client(&self, resilience: Resilience) -> ClientWithMiddleware {
        let http = resilience.client_builder().build().expect("reqwest cannot build a client");
        ClientBuilder::new(http).with(resilience).with(self.clone()).build()
    }

    /// Refuses every connection from now on, for this `time`. That uses up no answer.
    pub fn refuse_connections(&self, time: Duration) {
        self.traffic.lock().outage = Some((Outage::Refusing, after(Instant::now(), time)));
    }

    /// Makes every connect hang from now on, until this `time` has passed.
    pub fn hang_connections(&self, time: Duration) {
        self.traffic.lock().outage = Some((Outage::Hanging, after(Instant::now(), time)));
    }

    /// Every request so far, in the order in which they came.
    pub fn received(&self) -> Vec<Received> {
        self.traffic.lock().received.clone()
    }

    /// The writes that have taken effect: those whose [`Answer`] says so, but only the first with
    /// each idempotency key. Each origin has its own keys.
    ///
    /// A write with a known key still gets the next answer, so script the reply that the real API
    /// would repeat.
    pub fn applied(&self) -> Vec<Received> {
        self.traffic.lock().applied.clone()
    }

    async fn serve(&self, mut request: Request, extensions: &Extensions) -> Result<Response> {
        if let Some(checkpoint) = extensions.get::<Arc<dyn Checkpoint>>() {
            checkpoint.before_fake_send(&request).await;
        }
        let url = request.url().clone();
        let outage = self.traffic.lock().outage.filter(|(_, end)| Instant::now() < *end);
        if let Some((outage, end)) = outage {
            fake::connect(outage.dial(end), &url).await?;
        }
        let body = fake::read_body(request.body_mut().take(), &url).await?;
        let received = {
            let (all, at) = (&mut self.traffic.lock().received, self.start.elapsed());
            let method = request.method().clone();
            let headers = request.headers().clone();
            let received = Received { index: all.len(), at, method, url, headers, body };
            all.push(received.clone());
            received
        };
        let answer = (self.handler)(&received);
        if answer.is_applied && !method::is_safe(&received.method) {
            self.apply(&received);
        }
        answer.play(&received).await.map_err(|error| fake::error(error, request.url()))
    }

    fn apply(&self, write: &Received) {
        let key = self.key_header.as_ref().and_then(|name| write.headers.get(name));
        let traffic = &mut self.traffic.lock();
        if key.is_none_or(|key| traffic.keys.insert((origin::of(&write.url).into(), key.clone()))) {
            traffic.applied.push(write.clone());
        }
    }
}

/// Leaves out the requests, which may hold secrets.
impl fmt::Debug for FakeServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FakeServer").field("key_header", &self.key_header).finish_non_exhaustive()
    }
}

impl Outage {
    async fn dial(self, end: Instant) -> io::Result<()> {
        match self {
            Self::Refusing => return Err(io::ErrorKind::ConnectionRefused.into()),
            Self::Hanging => sleep_until(end).await,
        }
        Ok(())
    }
}

/// It passes no request on, so it must be the last middleware.
impl Middleware for FakeServer {
    fn handle<'this, 'extensions, 'next, 'call>(
        &'this self,
        request: Request,
        extensions: &'extensions mut Extensions,
        _: Next<'next>,
    ) -> BoxFuture<'call, Result<Response>>
    where
        'this: 'call,
        'extensions: 'call,
        'next: 'call,
    {
        Box::pin(self.serve(request, extensions))
    }
}
