//! A server whose port may be closed at first, and a job's run against it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next, Result};
use tokio::net::TcpSocket;
use tokio::time::{Instant, sleep_until};

use crate::contender::Client;
use crate::support::api::{self, InProcess};
use crate::support::load;
use crate::support::server::{Caller, Link, Server};
use crate::table::Run;

pub(crate) const ROUND_TRIP: Duration = Duration::from_millis(20);

pub(crate) struct Site {
    pub(crate) caller: Caller,
    port: Arc<Port>,
    start: Instant,
}

/// The last middleware. It counts the requests, since the server does not see a refused one.
struct Port {
    requests: AtomicU32,
    opens_at: Instant,
    /// On paused time, the server and the real socket that refuses until it opens.
    in_process: Option<(InProcess<Server>, TcpSocket)>,
}

impl Site {
    pub(crate) fn new(client: Client, server: &Arc<Server>, link: Link) -> Self {
        Self::closed_for(Duration::ZERO, client, server, link)
    }

    pub(crate) fn closed_for(
        time: Duration,
        client: Client,
        server: &Arc<Server>,
        link: Link,
    ) -> Self {
        let ((socket, url), server, start) = (api::closed_port(), server.clone(), Instant::now());
        let in_process = match link {
            Link::InProcess => Some((InProcess(server), socket)),
            Link::Loopback => {
                let open = || api::serve(socket.listen(1024).unwrap(), server);
                if time.is_zero() {
                    open();
                } else {
                    tokio::spawn(async move {
                        sleep_until(start + time).await;
                        open();
                    });
                }
                None
            }
        };
        let port = Arc::new(Port { requests: 0.into(), opens_at: start + time, in_process });
        let client = match (client, link) {
            (Client::Fetch(fetch), Link::Loopback) => {
                let port = port.clone();
                fetch.on_sockets(move || port.count_request())
            }
            (client, _) => client.ending_in(port.clone()),
        };
        Self { caller: Caller { client, url }, port, start }
    }

    /// Makes so many `calls`, so many at a time.
    pub(crate) async fn batch<F>(
        &self,
        calls: u32,
        at_a_time: u32,
        call: impl Fn(&Caller, u32) -> F + Send + Sync + 'static,
    ) -> Run
    where
        F: Future<Output = bool> + Send,
    {
        let caller = self.caller.clone();
        self.run(
            calls,
            load::from_tasks(at_a_time, calls, move |number| call(&caller, number)).await,
        )
    }

    /// The run that ends now.
    pub(crate) fn run(&self, calls: u32, successes: u32) -> Run {
        Run {
            calls: calls.into(),
            successes: successes.into(),
            requests: self.port.requests.load(Relaxed).into(),
            seconds: self.start.elapsed().as_secs_f64(),
        }
    }
}

impl Port {
    fn count_request(&self) {
        self.requests.fetch_add(1, Relaxed);
    }
}

#[async_trait::async_trait]
impl Middleware for Port {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        self.count_request();
        match &self.in_process {
            Some((server, _)) if Instant::now() >= self.opens_at => {
                server.handle(request, extensions, next).await
            }
            _ => next.run(request, extensions).await,
        }
    }
}
