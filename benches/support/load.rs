//! Making many calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use reqwest_middleware::RequestBuilder;
use tokio::task::JoinSet;

/// Whether the call ends in a 2xx whose body can be read to its end.
pub(crate) async fn succeeds(request: RequestBuilder) -> bool {
    let Ok(response) = request.send().await else { return false };
    response.status().is_success() & response.bytes().await.is_ok()
}

/// Makes the calls numbered `0..calls` from `tasks` tasks, and counts those that give `true`.
pub(crate) async fn from_tasks<F>(
    tasks: u32,
    calls: u32,
    call: impl Fn(u32) -> F + Send + Sync + 'static,
) -> u32
where
    F: Future<Output = bool> + Send,
{
    let shared = Arc::new((AtomicU32::new(0), call));
    let workers = (0..tasks).map(|_| {
        let shared = Arc::clone(&shared);
        async move {
            let (next, call) = &*shared;
            let mut successes = 0;
            while let number = next.fetch_add(1, Relaxed)
                && number < calls
            {
                successes += u32::from(call(number).await);
            }
            successes
        }
    });
    workers.collect::<JoinSet<_>>().join_all().await.into_iter().sum()
}
