//! The crate's `FakeServer`, with shorthands. It runs as the last middleware, where time can be
//! paused, or behind a real socket.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use http::{Extensions, HeaderMap, Method};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use reqwest_resilience::testing::{FakeServer, Received};
use reqwest_resilience::{ClientService, Resilience, ResilienceBuilder};
use tokio::time::Instant;
use tower::ServiceExt;

use super::{Step, net};

#[derive(Clone, Debug)]
pub struct Seen {
    /// How many requests came before it.
    pub index: usize,
    /// Since the API was made.
    pub at: Duration,
    pub method: Method,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Seen {
    fn new(request: &Received) -> Self {
        Self {
            index: request.index(),
            at: request.at(),
            method: request.method().clone(),
            path: request.url().path().to_owned(),
            headers: request.headers().clone(),
            body: request.body().clone(),
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap())
    }
}

#[derive(Clone)]
pub struct Api {
    /// In process, nothing listens here and nothing is sent.
    pub url: String,
    server: FakeServer,
    connections: Arc<AtomicUsize>,
    start: Instant,
}

impl Api {
    /// Plays the steps in order, and repeats the last.
    pub fn script(steps: impl IntoIterator<Item = Step>) -> Self {
        Self::new(FakeServer::script(steps))
    }

    pub fn from_fn(handler: impl Fn(&Seen) -> Step + Send + Sync + 'static) -> Self {
        Self::new(FakeServer::from_fn(move |request| handler(&Seen::new(request))))
    }

    fn new(server: FakeServer) -> Self {
        let url = "http://127.0.0.1:1".into();
        Self { url, server, connections: Arc::default(), start: Instant::now() }
    }

    /// A client that reaches this API in process, whatever the URL.
    pub fn client(&self, builder: ResilienceBuilder) -> ClientWithMiddleware {
        self.client_with(&builder.build().unwrap())
    }

    pub fn client_with(&self, resilience: &Resilience) -> ClientWithMiddleware {
        ClientBuilder::new(super::http().build().unwrap())
            .with(resilience.clone())
            .with(self.clone())
            .build()
    }

    /// Serves HTTP/1.1 on loopback.
    pub async fn listen(self) -> Self {
        let api = self.clone();
        let address = net::serve(move |_, socket| api.clone().serve(socket)).await.address;
        Self { url: format!("http://{address}"), ..self }
    }

    pub async fn serve(self, io: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin) {
        self.connections.fetch_add(1, SeqCst);
        let client = ClientBuilder::new(super::http().build().unwrap()).with(self.server).build();
        let service = service_fn(|mut request: http::Request<Incoming>| {
            *request.uri_mut() = format!("{}{}", self.url, request.uri().path()).parse().unwrap();
            ClientService::new(client.clone()).oneshot(request)
        });
        let _ = http1::Builder::new().serve_connection(TokioIo::new(io), service).await;
    }

    pub fn at(&self, path: &str) -> String {
        format!("{}{path}", self.url)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.server.received().iter().map(Seen::new).collect()
    }

    pub fn count(&self) -> usize {
        self.server.received().len()
    }

    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// When each request came, in milliseconds.
    pub fn times(&self) -> Vec<u128> {
        self.seen().iter().map(|seen| seen.at.as_millis()).collect()
    }

    /// One header of each request, or `-`.
    pub fn headers(&self, name: &str) -> Vec<String> {
        self.seen().iter().map(|seen| seen.header(name).unwrap_or("-").to_owned()).collect()
    }
}

#[async_trait::async_trait]
impl Middleware for Api {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        self.server.handle(request, extensions, next).await
    }
}
