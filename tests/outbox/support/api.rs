use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, Uri};
use reqwest::Request;
use reqwest_resilience::outbox::Message;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::until;

/// A server on loopback that does what each request's URL tells it to.
///
/// The path's first segment lists the answers to successive requests for that URL, and the last
/// repeats: `/503,200/anything`. `hold` is a 200 that waits for [`Api::release`]. The query becomes
/// the response's headers, and the body is echoed.
pub(crate) struct Api {
    pub(crate) origin: String,
    shared: Arc<Shared>,
}

struct Shared {
    seen: Mutex<Vec<Seen>>,
    visits: Mutex<HashMap<Uri, usize>>,
    gate: Semaphore,
}

#[derive(Clone)]
pub(crate) struct Seen {
    pub(crate) method: Method,
    pub(crate) uri: Uri,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl Seen {
    pub(crate) fn key(&self) -> Option<&str> {
        Some(self.headers.get("idempotency-key")?.to_str().unwrap())
    }
}

impl Api {
    pub(crate) async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let (seen, visits, gate) = (Mutex::default(), Mutex::default(), Semaphore::new(0));
        let shared = Arc::new(Shared { seen, visits, gate });
        let app = axum::Router::new().fallback(answer).with_state(shared.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { origin, shared }
    }

    pub(crate) fn request(&self, method: Method, script: &str, body: &str) -> Request {
        let mut request = Request::new(method, format!("{}{script}", self.origin).parse().unwrap());
        *request.body_mut() = Some(body.to_owned().into());
        request
    }

    pub(crate) fn post(&self, script: &str) -> Message {
        Message::new(self.request(Method::POST, script, "lead"))
    }

    pub(crate) fn seen(&self) -> Vec<Seen> {
        self.shared.seen.lock().unwrap().clone()
    }

    pub(crate) fn paths(&self) -> Vec<String> {
        self.seen().iter().map(|seen| seen.uri.path().to_owned()).collect()
    }

    pub(crate) fn count(&self) -> usize {
        self.shared.seen.lock().unwrap().len()
    }

    pub(crate) async fn receives(&self, count: usize) {
        until(&format!("the API has had {count} requests"), async || self.count() >= count).await;
    }

    /// Lets `count` held requests go, present or future.
    pub(crate) fn release(&self, count: usize) {
        self.shared.gate.add_permits(count);
    }
}

async fn answer(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, HeaderMap, Bytes) {
    let visit =
        *shared.visits.lock().unwrap().entry(uri.clone()).and_modify(|n| *n += 1).or_default();
    shared.seen.lock().unwrap().push(Seen {
        method,
        uri: uri.clone(),
        headers,
        body: body.clone(),
    });
    let script = uri.path().split('/').nth(1).unwrap();
    let status = match script.split(',').take(visit + 1).last().unwrap() {
        "hold" => {
            shared.gate.acquire().await.unwrap().forget();
            StatusCode::OK
        }
        code => code.parse().unwrap(),
    };
    let pairs = uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
    let headers =
        pairs.map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap()));
    (status, headers.collect(), body)
}
