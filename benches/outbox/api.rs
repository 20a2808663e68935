//! The loopback server that both sides deliver to, and the client that both use.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::Resilience;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

use crate::Result;

/// A side that loses a message fails the run instead of hanging it.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Api {
    pub(crate) url: String,
    arrivals: Arc<Semaphore>,
    delays: mpsc::UnboundedReceiver<Duration>,
}

impl Api {
    pub(crate) async fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}/leads", listener.local_addr()?);
        let (arrivals, (delay, delays)) = (Arc::new(Semaphore::new(0)), mpsc::unbounded_channel());
        let arrived = arrivals.clone();
        let accept = async move |uri: http::Uri, _body: bytes::Bytes| {
            if let Some(stamp) = uri.query().and_then(|stamp| stamp.parse().ok()) {
                let _ = delay.send(now().saturating_sub(Duration::from_micros(stamp)));
            }
            arrived.add_permits(1);
            r#"{"id":1}"#
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(accept)).into_future());
        Ok(Self { url, arrivals, delays })
    }

    /// Waits for `count` more requests.
    pub(crate) async fn receive(&self, count: usize) -> Result<()> {
        let all = timeout(PATIENCE, self.arrivals.acquire_many(count.try_into()?)).await;
        all.map_err(|_| format!("fewer than {count} requests arrived"))??.forget();
        Ok(())
    }

    /// How long each [`stamped`] request since the last call took to arrive.
    pub(crate) fn take_delays(&mut self) -> Vec<Duration> {
        std::iter::from_fn(|| self.delays.try_recv().ok()).collect()
    }
}

/// Adds the present time to the server's URL.
pub(crate) fn stamped(url: &str) -> String {
    format!("{url}?{}", now().as_micros())
}

/// By the wall clock, since processes cannot compare their `Instant`s.
fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub(crate) fn client() -> Result<ClientWithMiddleware> {
    let resilience = Resilience::default();
    let http = resilience.client_builder().no_proxy().build()?;
    Ok(ClientBuilder::new(http).with(resilience).build())
}
