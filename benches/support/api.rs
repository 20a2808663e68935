//! A server's behaviour, and the two ways for a client to reach it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use http::{Extensions, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use reqwest::{Body, Url};
use reqwest_middleware::{Error, Middleware, Next};
use tokio::net::{TcpListener, TcpSocket};

/// An error closes the connection.
pub(crate) type Answer = io::Result<Response<Body>>;

pub(crate) trait Api: Send + Sync + 'static {
    fn answer(&self, request: Request<Body>) -> impl Future<Output = Answer> + Send;
}

pub(crate) fn reply(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(Body::from(r#"{"id":1042,"state":"settled"}"#));
    *response.status_mut() = status;
    response
}

/// Reads a body to its end, keeps none of it, and gives its length.
pub(crate) async fn drain(mut body: Body) -> reqwest::Result<u64> {
    let mut length = 0;
    while let Some(frame) = body.frame().await {
        length += frame?.data_ref().map_or(0, |data| data.len() as u64);
    }
    Ok(length)
}

/// Reads each request and answers 200.
pub(crate) struct Healthy;

impl Api for Healthy {
    async fn answer(&self, request: Request<Body>) -> Answer {
        drain(request.into_body()).await.map_err(io::Error::other)?;
        Ok(reply(StatusCode::OK))
    }
}

/// A loopback port whose backlog holds a burst of connections: a dropped SYN costs a second.
pub(crate) fn bind() -> (TcpListener, Url) {
    let (socket, url) = closed_port();
    (socket.listen(16_384).unwrap(), url)
}

/// A loopback port that refuses connections until its socket listens.
pub(crate) fn closed_port() -> (TcpSocket, Url) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url.parse().unwrap())
}

/// Serves HTTP/1.1 on loopback for as long as the runtime lasts.
pub(crate) fn listen(api: Arc<impl Api>) -> Url {
    let (listener, url) = bind();
    serve(listener, api);
    url
}

pub(crate) fn serve(listener: TcpListener, api: Arc<impl Api>) {
    tokio::spawn(async move {
        loop {
            let (socket, _) = listener.accept().await.expect("`ulimit -n` is high enough");
            socket.set_nodelay(true).unwrap();
            let api = Arc::clone(&api);
            tokio::spawn(async move {
                let service =
                    service_fn(|request: Request<Incoming>| api.answer(request.map(Body::wrap)));
                http1::Builder::new().serve_connection(TokioIo::new(socket), service).await
            });
        }
    });
}

/// The last middleware, which answers without a socket. It works on paused time.
pub(crate) struct InProcess<A>(pub(crate) Arc<A>);

/// A URL for calls that end at [`InProcess`]. Nothing is sent to it.
pub(crate) fn nowhere() -> Url {
    "http://127.0.0.1:1".parse().unwrap()
}

#[async_trait::async_trait]
impl<A: Api> Middleware for InProcess<A> {
    async fn handle(
        &self,
        request: reqwest::Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let request = Request::<Body>::try_from(request)?;
        // hyper asks this once it has a connection, which is how a connect is seen to end.
        http_body::Body::is_end_stream(request.body());
        Ok(self.0.answer(request).await.map_err(Error::middleware)?.into())
    }
}
