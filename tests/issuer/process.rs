//! A stand-in for a process: a runtime of its own, whose tasks are all dropped when it exits.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use futures_util::future::select_all;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::ResilienceBuilder;
use tokio::sync::oneshot;

use crate::issuer::Issuer;
use crate::support::ms;

const CALLERS: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Exit {
    /// It awaits `Resilience::shutdown`.
    Orderly,
    Abrupt,
}

pub struct Process {
    exit: oneshot::Sender<Exit>,
    thread: JoinHandle<Result<u64, String>>,
}

impl Process {
    /// It calls the API until it is stopped, or a call fails.
    pub fn start(builder: ResilienceBuilder, issuer: &Issuer) -> Self {
        let ((exit, told), url) = (oneshot::channel(), issuer.at("/api"));
        Self { exit, thread: thread::spawn(move || run(builder, &url, told)) }
    }

    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    /// Gives the number of its calls, or the failure of one.
    pub async fn stop(self, how: Exit) -> Result<u64, String> {
        let _ = self.exit.send(how);
        tokio::task::spawn_blocking(|| self.thread.join().unwrap()).await.unwrap()
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run(
    builder: ResilienceBuilder,
    url: &str,
    told: oneshot::Receiver<Exit>,
) -> Result<u64, String> {
    let (resilience, calls) = (builder.build().unwrap(), AtomicU64::new(0));
    let http = resilience.client_builder().no_proxy().tls_certs_only([]).build().unwrap();
    let client = ClientBuilder::new(http).with(resilience.clone()).build();
    let callers = (0..CALLERS).map(|_| Box::pin(keep_calling(&client, url, &calls)));
    let exit = tokio::select! {
        (Err(failure), ..) = select_all(callers) => return Err(failure),
        exit = told => exit,
    };
    if exit == Ok(Exit::Orderly) {
        resilience.shutdown().await;
    }
    Ok(calls.into_inner())
}

async fn keep_calling(
    client: &ClientWithMiddleware,
    url: &str,
    calls: &AtomicU64,
) -> Result<Infallible, String> {
    loop {
        let response = client.get(url).send().await.map_err(|error| error.to_string())?;
        response.error_for_status().map_err(|error| error.to_string())?;
        calls.fetch_add(1, Relaxed);
        tokio::time::sleep(ms(25)).await;
    }
}
