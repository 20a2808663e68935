//! A server that follows a script, and a client for it.

use std::collections::VecDeque;
use std::error::Error;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{Backoff, ResilienceBuilder};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

/// Not the default, and not what any of the SDKs would make alone.
pub const MAX_ATTEMPTS: usize = 5;

type Body = BoxBody<Bytes, io::Error>;

pub fn http(settings: ResilienceBuilder) -> ClientWithMiddleware {
    let backoff = Backoff::exponential(Duration::from_millis(1), Duration::from_millis(2));
    let resilience = settings.max_attempts(MAX_ATTEMPTS as u32).backoff(backoff).build().unwrap();
    let http = resilience.client_builder().no_proxy().build().unwrap();
    ClientBuilder::new(http).with(resilience).build()
}

/// The text of an error and of all its sources.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let errors = std::iter::successors(Some(error), |&error| error.source());
    errors.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

pub enum Reply {
    Send(Response<Body>),
    /// Reads the request, and closes the connection.
    Lost,
    /// Reads the request, and never answers.
    Silence,
}

pub fn reply(status: u16, body: impl ToString) -> Reply {
    let body = Full::from(body.to_string()).map_err(io::Error::other).boxed();
    Reply::Send(Response::builder().status(status).body(body).unwrap())
}

/// A 200 whose body is what the test sends. It ends when the sender is dropped.
pub fn streamed() -> (mpsc::UnboundedSender<String>, Reply) {
    let (sender, mut receiver) = mpsc::unbounded_channel::<String>();
    let frames = futures_util::stream::poll_fn(move |cx| {
        receiver.poll_recv(cx).map(|text| text.map(|text| Ok(Frame::data(text.into()))))
    });
    (sender, Reply::Send(Response::new(StreamBody::new(frames).boxed())))
}

/// More replies than two layers of retries would use.
pub fn lasting(make: impl Fn() -> Reply) -> impl Iterator<Item = Reply> {
    std::iter::repeat_with(make).take(100)
}

impl Reply {
    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        if let Self::Send(response) = &mut self {
            response.headers_mut().insert(name, value.to_string().parse().unwrap());
        }
        self
    }
}

#[derive(Clone)]
pub struct Server {
    pub url: String,
    script: Arc<Mutex<VecDeque<Reply>>>,
    requests: Arc<Mutex<Vec<Request<Bytes>>>>,
}

impl Server {
    /// Answers with `script`, in order. After its end, every reply is lost.
    pub async fn start(script: impl IntoIterator<Item = Reply>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            script: Arc::new(Mutex::new(script.into_iter().collect())),
            requests: Arc::default(),
        };
        tokio::spawn(server.clone().accept(listener));
        server
    }

    pub fn requests(&self) -> Vec<Request<Bytes>> {
        self.requests.lock().unwrap().clone()
    }

    async fn accept(self, listener: TcpListener) {
        while let Ok((socket, _)) = listener.accept().await {
            let server = self.clone();
            let service = service_fn(move |request| server.clone().answer(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        }
    }

    async fn answer(self, request: Request<Incoming>) -> io::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        self.requests.lock().unwrap().push(Request::from_parts(head, body));
        let reply = self.script.lock().unwrap().pop_front();
        match reply {
            Some(Reply::Send(response)) => Ok(response),
            Some(Reply::Silence) => std::future::pending().await,
            Some(Reply::Lost) | None => Err(io::Error::other("the reply is lost")),
        }
    }
}
