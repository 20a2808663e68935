//! A scripted API that records what it sees. It runs behind a real socket, or as the last
//! middleware, where time can be paused.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Extensions, HeaderMap, Method};
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use reqwest::{Request, Response, ResponseBuilderExt};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use reqwest_resilience::{Resilience, ResilienceBuilder};
use tokio::time::Instant;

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
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap())
    }
}

#[derive(Clone)]
pub struct Api {
    /// In process, nothing listens here and nothing is sent.
    pub url: String,
    handler: Arc<dyn Fn(&Seen) -> Step + Send + Sync>,
    seen: Arc<Mutex<Vec<Seen>>>,
    connections: Arc<AtomicUsize>,
    start: Instant,
}

impl Api {
    /// Plays the steps in order, and repeats the last.
    pub fn script(steps: impl IntoIterator<Item = Step>) -> Self {
        let steps: Vec<_> = steps.into_iter().collect();
        Self::from_fn(move |seen| steps[seen.index.min(steps.len() - 1)].clone())
    }

    pub fn from_fn(handler: impl Fn(&Seen) -> Step + Send + Sync + 'static) -> Self {
        Self {
            url: "http://127.0.0.1:1".into(),
            handler: Arc::new(handler),
            seen: Arc::default(),
            connections: Arc::default(),
            start: Instant::now(),
        }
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
        let service = service_fn(|request: http::Request<hyper::body::Incoming>| {
            let (head, body) = request.into_parts();
            self.answer(head, reqwest::Body::wrap(body))
        });
        let _ = http1::Builder::new().serve_connection(TokioIo::new(io), service).await;
    }

    pub fn at(&self, path: &str) -> String {
        format!("{}{path}", self.url)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.seen.lock().unwrap().len()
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

    async fn answer(
        &self,
        head: Parts,
        body: reqwest::Body,
    ) -> io::Result<http::Response<reqwest::Body>> {
        // As hyper does once it has a connection.
        http_body::Body::is_end_stream(&body);
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let step = {
            let mut all = self.seen.lock().unwrap();
            let (index, at, path) = (all.len(), self.elapsed(), head.uri.path().to_owned());
            all.push(Seen { index, at, method: head.method, path, headers: head.headers, body });
            (self.handler)(&all[index])
        };
        step.play().await
    }
}

#[async_trait::async_trait]
impl Middleware for Api {
    async fn handle(
        &self,
        request: Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let url = request.url().clone();
        let (head, body) = http::Request::try_from(request)?.into_parts();
        match self.answer(head, body).await {
            Ok(response) => {
                let (head, body) = response.into_parts();
                let mut response =
                    http::Response::builder().status(head.status).url(url).body(body).unwrap();
                *response.headers_mut() = head.headers;
                Ok(response.into())
            }
            Err(error) => {
                // The only way to make a `reqwest::Error` without a socket.
                let failing = futures_util::stream::iter([Err::<Bytes, _>(error)]);
                Err(reqwest::Body::wrap_stream(failing).collect().await.unwrap_err().into())
            }
        }
    }
}
