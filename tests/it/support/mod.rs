//! Servers and shorthands that the tests share.

mod api;
mod between;
pub mod daemon;
pub mod issuer;
mod load;
pub mod logs;
pub mod net;
pub mod nginx;
pub mod regions;
mod step;

use std::time::Duration;

pub use api::{Api, Seen};
pub use between::Between;
use futures_util::StreamExt;
pub use load::offer;
use reqwest::Response;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    Backoff, History, HistoryHandle, Resilience, ResilienceBuilder, StopReason,
};
pub use step::{Step, StepExt, closed, ok, silence, status};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The defaults, but with waits too short to slow a test in real time.
pub fn quick() -> ResilienceBuilder {
    Resilience::builder().backoff(Backoff::exponential(ms(1), ms(4)))
}

/// A builder that ignores the machine's proxies and certificates. Loading those is slow.
pub fn http() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy().tls_certs_only([])
}

pub fn plain(builder: ResilienceBuilder) -> ClientWithMiddleware {
    ClientBuilder::new(http().build().unwrap()).with(builder.build().unwrap()).build()
}

/// A client from `client_builder`, which ignores what [`http`] ignores.
pub fn from_client_builder(
    builder: ResilienceBuilder,
    change: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
) -> ClientWithMiddleware {
    let resilience = builder.build().unwrap();
    let http = change(resilience.client_builder().no_proxy().tls_certs_only([]));
    ClientBuilder::new(http.build().unwrap()).with(resilience).build()
}

pub fn ours(builder: ResilienceBuilder) -> ClientWithMiddleware {
    from_client_builder(builder, |http| http)
}

pub fn trusting(root: reqwest::Certificate, builder: ResilienceBuilder) -> ClientWithMiddleware {
    from_client_builder(builder, |http| http.tls_certs_only([root]))
}

/// The start of a stack on either kind of client, to which `resilience` has yet to be added.
pub fn stack(is_ours: bool, resilience: &Resilience) -> ClientBuilder {
    let builder = if is_ours { resilience.client_builder() } else { reqwest::Client::builder() };
    ClientBuilder::new(builder.no_proxy().tls_certs_only([]).build().unwrap())
}

pub fn both(builder: ResilienceBuilder) -> [ClientWithMiddleware; 2] {
    [plain(builder.clone()), ours(builder)]
}

pub fn history(response: &Response) -> &History {
    History::of(response).expect("every response has a history")
}

/// The history of a call, however it ends.
pub async fn history_of(request: RequestBuilder) -> History {
    let handle = HistoryHandle::new();
    let _ = request.with_extension(handle.clone()).send().await;
    handle.get().unwrap()
}

/// The status of a response, and why the call stopped at it.
pub fn ending(response: &Response) -> (u16, StopReason) {
    (response.status().as_u16(), history(response).stop_reason())
}

/// An error and all its sources, as a log would show them.
pub fn full_text(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .map(|error| format!("{error} {error:?}\n"))
        .collect()
}

/// A body that cannot be cloned.
pub fn stream(
    chunks: impl IntoIterator<Item = Vec<u8>, IntoIter: Send + 'static>,
) -> reqwest::Body {
    reqwest::Body::wrap_stream(futures_util::stream::iter(
        chunks.into_iter().map(Ok::<_, std::io::Error>),
    ))
}

/// Bytes in which any splice or shift shows.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|n| (n % 251) as u8).collect()
}

/// Starts `count` GETs at once, and gives each one's result.
pub async fn at_once(
    client: &ClientWithMiddleware,
    url: &str,
    count: usize,
) -> Vec<reqwest_middleware::Result<Response>> {
    let tasks: Vec<_> = (0..count).map(|_| tokio::spawn(client.get(url).send())).collect();
    futures_util::future::try_join_all(tasks).await.unwrap()
}

/// Makes `count` GETs from `tasks` tasks, and gives how many ended in a 200.
pub async fn successes(
    client: &ClientWithMiddleware,
    url: &str,
    count: usize,
    tasks: usize,
) -> usize {
    let calls = futures_util::stream::iter(0..count).map(|_| tokio::spawn(client.get(url).send()));
    let results = calls.buffer_unordered(tasks).map(Result::unwrap);
    results
        .filter(|result| std::future::ready(result.as_ref().is_ok_and(|it| it.status() == 200)))
        .count()
        .await
}
