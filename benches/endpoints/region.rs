//! One endpoint on loopback, whose health can be changed. It keeps its own idempotency keys.

use std::collections::HashSet;
use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use reqwest::{Body, Url};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::support::api::{self, Answer};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Health {
    Answers(Duration),
    /// It closes its connections and its port.
    Dead,
    Hangs,
    Sheds,
    /// It applies each request, and loses this share of the replies.
    LosesReplies(f64),
}

pub(crate) struct Region {
    pub(crate) url: Url,
    /// Bound but not listening, so that nothing else gets the port while the region is dead.
    port: TcpSocket,
    state: Arc<Mutex<State>>,
    listening: JoinSet<()>,
}

struct State {
    health: Health,
    applied: HashSet<HeaderValue>,
}

impl Region {
    pub(crate) fn new(health: Health) -> Self {
        let port = bound(([127, 0, 0, 1], 0).into());
        let url = format!("http://{}", port.local_addr().unwrap()).parse().unwrap();
        let state = Arc::new(Mutex::new(State { health, applied: HashSet::new() }));
        let mut region = Self { url, port, state, listening: JoinSet::new() };
        region.set(health);
        region
    }

    pub(crate) fn set(&mut self, health: Health) {
        self.state.lock().unwrap().health = health;
        if health == Health::Dead {
            self.listening = JoinSet::new();
        } else if self.listening.is_empty() {
            let listener = bound(self.port.local_addr().unwrap()).listen(4096).unwrap();
            self.listening.spawn(serve(listener, Arc::clone(&self.state)));
        }
    }

    pub(crate) fn applied(&self) -> HashSet<HeaderValue> {
        self.state.lock().unwrap().applied.clone()
    }
}

fn bound(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

async fn serve(listener: TcpListener, state: Arc<Mutex<State>>) {
    let mut connections = JoinSet::new();
    loop {
        let (socket, _) = listener.accept().await.expect("`ulimit -n` is high enough");
        socket.set_nodelay(true).unwrap();
        let state = Arc::clone(&state);
        let service = service_fn(move |request| answer(Arc::clone(&state), request));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        while connections.try_join_next().is_some() {}
    }
}

async fn answer(state: Arc<Mutex<State>>, request: Request<Incoming>) -> Answer {
    let health = state.lock().unwrap().health;
    if health == Health::Sheds {
        return Ok(api::reply(StatusCode::SERVICE_UNAVAILABLE));
    }
    state.lock().unwrap().applied.extend(request.headers().get("idempotency-key").cloned());
    api::drain(Body::wrap(request.into_body())).await.map_err(io::Error::other)?;
    match health {
        Health::Answers(latency) => sleep(latency).await,
        Health::LosesReplies(share) if !rand::random_bool(share) => {
            sleep(Duration::from_millis(20)).await
        }
        Health::Hangs => pending().await,
        _ => return Err(io::ErrorKind::ConnectionReset.into()),
    }
    Ok(api::reply(StatusCode::OK))
}
