//! An API that writes down every request that reaches it, even one whose sender is killed at once.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use reqwest::Method;
use reqwest_resilience::outbox::Message;
use tokio::net::TcpListener;
use tokio::time::sleep;

/// Answers every request with a 200, after a pause.
pub(crate) struct Ledger {
    pub(crate) origin: String,
    book: Arc<Mutex<Book>>,
}

#[derive(Default)]
struct Book {
    arrivals: Vec<Arrival>,
    stalled: BTreeSet<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Arrival {
    pub(crate) path: String,
    pub(crate) key: Option<String>,
    /// Its `User-Agent`, or empty.
    pub(crate) sender: String,
    pub(crate) is_stalled: bool,
}

impl Ledger {
    pub(crate) async fn start(pause: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let book = Arc::<Mutex<Book>>::default();
        let ledger = Self { origin, book: book.clone() };
        let service = service_fn(move |request| {
            let is_stalled = book.lock().unwrap().note(&request);
            async move {
                if is_stalled {
                    pending::<()>().await;
                }
                sleep(pause).await;
                Ok::<_, Infallible>(Response::new(String::new()))
            }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (stream, service) = (TokioIo::new(stream), service.clone());
                tokio::spawn(http1::Builder::new().serve_connection(stream, service));
            }
        });
        ledger
    }

    pub(crate) fn post(&self, path: &str) -> Message {
        let url = format!("{}{path}", self.origin).parse().unwrap();
        Message::new(reqwest::Request::new(Method::POST, url))
    }

    /// From now on, the requests of this sender are never answered.
    pub(crate) fn stall(&self, sender: &str) {
        self.book.lock().unwrap().stalled.insert(sender.to_owned());
    }

    pub(crate) fn arrivals(&self) -> Vec<Arrival> {
        self.book.lock().unwrap().arrivals.clone()
    }

    pub(crate) fn count(&self, which: impl Fn(&Arrival) -> bool) -> usize {
        self.book.lock().unwrap().arrivals.iter().filter(|arrival| which(arrival)).count()
    }

    pub(crate) fn paths(&self, which: impl Fn(&Arrival) -> bool) -> BTreeSet<String> {
        self.arrivals().into_iter().filter(which).map(|arrival| arrival.path).collect()
    }

    /// The paths whose write an API that honours keys would have applied more than once.
    pub(crate) fn applied_twice(&self) -> Vec<String> {
        let (mut keys, mut applied) = (BTreeSet::new(), BTreeMap::<_, u32>::new());
        for Arrival { path, key, .. } in self.arrivals() {
            if key.is_none_or(|key| keys.insert(key)) {
                *applied.entry(path).or_default() += 1;
            }
        }
        applied.into_iter().filter(|(_, times)| *times > 1).map(|(path, _)| path).collect()
    }
}

impl Book {
    /// Returns whether the request is to be stalled.
    fn note(&mut self, request: &Request<Incoming>) -> bool {
        let header = |name| Some(request.headers().get(name)?.to_str().unwrap().to_owned());
        let (key, sender) = (header("idempotency-key"), header("user-agent").unwrap_or_default());
        let (path, is_stalled) = (request.uri().path().to_owned(), self.stalled.contains(&sender));
        self.arrivals.push(Arrival { path, key, sender, is_stalled });
        is_stalled
    }
}
