//! The server: a last middleware that plays each call's script and notes what it sees.

use std::future::pending;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use http::Extensions;
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, SERVER};
use http_body::Body;
use http_body_util::BodyExt;
use reqwest::{Request, Response, ResponseBuilderExt, Url};
use reqwest_middleware::{Error, Middleware, Next, Result};
use reqwest_resilience::NotSent;

use super::fault::{Act, Answer, Code, Flow, Step};
use super::run::World;
use super::trace::Exchange;
use super::{SECRET, issuer, ms, pause, signer, wire};

/// The wait before each of the two chunks of a body that does not come at once.
pub(super) const CHUNK_GAP: Duration = ms(60);
pub(super) const REDIRECT_PATH: &str = "/receipt";

#[derive(Clone, Copy)]
pub(super) struct CallId(pub(super) usize);

#[derive(Clone, Copy)]
pub(super) struct ExchangeId(pub(super) usize);

pub(super) struct Server(pub(super) Arc<World>);

#[async_trait::async_trait]
impl Middleware for Server {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let (line, step) = self.accept(*extensions.get().unwrap(), &request);
        if step.reaches_the_server() {
            line.read(request.body_mut().take().unwrap_or_default(), step).await?;
        }
        pause(step.delay).await;
        let error = match step.act {
            Act::NeverConnect | Act::NeverAnswer => pending().await,
            Act::Answer(answer) => return Ok(line.answer(answer, request.url().clone())),
            Act::FailToConnect => next.run(request, extensions).await.unwrap_err(),
            Act::FailForGood => Error::middleware(io::Error::other("a later middleware failed")),
            Act::Postpone(wait) => Error::middleware(NotSent::retry_after(wait).because(SECRET)),
            Act::Reset => wire::error(io::ErrorKind::ConnectionReset, request.url()),
        };
        line.note(|exchange, now| exchange.acted = Some(now));
        Err(error)
    }
}

impl Server {
    fn accept(&self, CallId(call_id): CallId, request: &Request) -> (Line, Step) {
        let Self(world) = self;
        let (settings, reloads) = (&world.scenario.settings, world.seen().reloads.len());
        let ((_, call), exchanges) = (&world.scenario.calls[call_id], &mut world.seen().exchanges);
        let earlier = exchanges.iter().filter(|it| it.call == call_id);
        let waiting = exchanges.iter().filter(|it| it.acted.is_none() && it.closed.is_none());
        let (id, step) = (exchanges.len(), call.step(earlier.clone().count()));
        let exchange = Exchange {
            id,
            call: call_id,
            partition: call.partition,
            step,
            is_hedge: earlier.clone().any(|it| it.closed.is_none()),
            reloads,
            in_flight: 1 + waiting
                .filter(|it| {
                    settings.limiter_of(it.partition) == settings.limiter_of(call.partition)
                })
                .count(),
            key: key_of(request),
            token: token_of(request),
            signature: signer::signature_of(request),
            applied: false,
            upload_is_intact: true,
            arrived: world.now(),
            last_read: world.now(),
            acted: None,
            closed: None,
        };
        exchanges.push(exchange);
        (Line { world: Arc::clone(world), id }, step)
    }
}

pub(super) fn key_of(request: &Request) -> Option<String> {
    let key = request.headers().get("idempotency-key")?.to_str().unwrap();
    (!key.trim().is_empty()).then(|| key.into())
}

/// Which refresh a request's token came from.
pub(super) fn token_of(request: &Request) -> Option<usize> {
    Some(issuer::number_of(request.headers().get(AUTHORIZATION)?.to_str().unwrap()))
}

/// An exchange for as long as it is open: until the client drops it, or has all of the response.
struct Line {
    world: Arc<World>,
    id: usize,
}

impl Line {
    fn note(&self, change: impl FnOnce(&mut Exchange, Duration)) {
        change(&mut self.world.seen().exchanges[self.id], self.world.now());
    }

    async fn read(&self, mut body: reqwest::Body, step: Step) -> reqwest::Result<()> {
        // As hyper does once it has a connection.
        body.is_end_stream();
        let mut upload = Vec::new();
        while let Some(frame) = body.frame().await {
            upload.extend_from_slice(frame?.data_ref().unwrap());
            self.note(|exchange, now| exchange.last_read = now);
            if !step.reads_all {
                break;
            }
        }
        self.note(|exchange, _| {
            let (_, call) = &self.world.scenario.calls[exchange.call];
            let sent = call.payload.map(|payload| payload.bytes()).unwrap_or_default();
            exchange.upload_is_intact =
                if step.reads_all { sent == upload } else { sent.starts_with(&upload) };
            // `strict_rejections` is for a gateway that puts `Retry-After` on every answer.
            let is_refused = matches!(step.act, Act::Answer(it) if it.shows_refusal());
            let is_honest = !self.world.scenario.settings.strict_rejections;
            exchange.applied = step.applies && !(is_refused && is_honest);
        });
        Ok(())
    }

    fn answer(self, answer: Answer, mut url: Url) -> Response {
        self.note(|exchange, now| exchange.acted = Some(now));
        if answer.redirected {
            url.set_path(REDIRECT_PATH);
        }
        let mut head = http::Response::builder()
            .status(answer.status)
            .url(url)
            .extension(ExchangeId(self.id))
            .header(CONTENT_TYPE, answer.page.content_type());
        if let Some(name) = answer.page.server() {
            head = head.header(SERVER, name);
        }
        if let Some(code) = answer.code {
            head = head.header(Code::HEADER, code.as_str());
        }
        if let Some(wait) = answer.retry_after {
            head = head.header(RETRY_AFTER, wait.as_secs_f64().to_string());
        }
        if let Some(word) = answer.should_retry {
            head = head.header("x-should-retry", word.to_string());
        }
        let text = Bytes::from(answer.page.text());
        let length = answer.states_length.then_some(text.len() as u64);
        head.body(wire::body(self.chunks(text, answer.flow), length)).unwrap().into()
    }

    fn chunks(self, text: Bytes, flow: Flow) -> BoxStream<'static, io::Result<Bytes>> {
        let (start, rest) = (text.slice(..10), text.slice(10..));
        let gap = if flow == Flow::AtOnce { ms(0) } else { CHUNK_GAP };
        let first = async move {
            pause(gap).await;
            Ok(start)
        };
        let last = async move {
            let _open_until_now = self;
            pause(gap).await;
            match flow {
                Flow::AtOnce | Flow::Trickle => Ok(rest),
                Flow::Cut => Err(io::ErrorKind::ConnectionReset.into()),
                Flow::Stall => pending().await,
            }
        };
        stream::once(first).chain(stream::once(last)).boxed()
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.note(|exchange, now| exchange.closed = Some(now));
    }
}
