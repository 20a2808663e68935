//! An API whose answer to every request can be changed, to begin and end an outage.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use reqwest::Request;
use reqwest_resilience::outbox::Message;
use tokio::net::TcpListener;

use super::until;

/// A path that starts with `/bad` always gets a 500.
pub(crate) struct Switch {
    pub(crate) origin: String,
    shared: Arc<Mutex<Shared>>,
}

struct Shared {
    status: StatusCode,
    headers: HeaderMap,
    seen: Vec<(String, Instant)>,
}

impl Switch {
    pub(crate) async fn start(status: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let (status, headers, seen) = (status.try_into().unwrap(), HeaderMap::new(), Vec::new());
        let shared = Arc::new(Mutex::new(Shared { status, headers, seen }));
        let app = axum::Router::new().fallback(answer).with_state(shared.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { origin, shared }
    }

    pub(crate) fn set(&self, status: u16, retry_after: Option<u32>) {
        let mut shared = self.shared.lock().unwrap();
        shared.status = status.try_into().unwrap();
        shared.headers.clear();
        shared.headers.extend(retry_after.map(|wait| (http::header::RETRY_AFTER, wait.into())));
    }

    pub(crate) fn post(&self, path: &str) -> Message {
        Message::new(Request::new(Method::POST, format!("{}{path}", self.origin).parse().unwrap()))
    }

    pub(crate) fn posts(&self, count: usize) -> Vec<Message> {
        (0..count).map(|n| self.post(&format!("/{n}"))).collect()
    }

    /// The path of each request, and when it came.
    pub(crate) fn seen(&self) -> Vec<(String, Instant)> {
        self.shared.lock().unwrap().seen.clone()
    }

    pub(crate) fn count(&self) -> usize {
        self.shared.lock().unwrap().seen.len()
    }

    pub(crate) async fn receives(&self, count: usize) {
        until(&format!("the API has had {count} requests"), async || self.count() >= count).await;
    }
}

async fn answer(State(shared): State<Arc<Mutex<Shared>>>, uri: Uri) -> (StatusCode, HeaderMap) {
    let mut shared = shared.lock().unwrap();
    shared.seen.push((uri.path().into(), Instant::now()));
    match uri.path().starts_with("/bad") {
        true => (StatusCode::INTERNAL_SERVER_ERROR, HeaderMap::new()),
        false => (shared.status, shared.headers.clone()),
    }
}
