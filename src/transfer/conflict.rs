//! Running a read-modify-write step again after a conflict.

use std::time::{Duration, SystemTime};

use reqwest::{Response, StatusCode};
use reqwest_middleware::{Error, RequestBuilder};
use tokio::time::{Instant, sleep_until};

use crate::report::{CallError, Effect, History, StopReason, Validate, require};
use crate::retry::{Backoff, MAX_RETRY_AFTER, retry_after};
use crate::scope::{self, Rounds};
use crate::util::jitter;
use crate::util::time::after;

/// Retries a write that met a conflict (409 or 412), by running your whole step again.
///
/// Resending the same request would only cause the same conflict. So your step reads the current
/// state and builds the request from it, and [`run`](Self::run) sends that request.
///
/// Each round is a new call, and so gets a new generated idempotency key. A key of your own is
/// never changed, since a 409 can also mean that a request with that key is still running. Make
/// your key in the step, from the version that you read.
///
/// The last response is returned when the rounds run out, when a wait would pass the
/// [`Scope`](crate::Scope)'s deadline, or when the conflict follows an attempt that [may have been
/// applied](History::may_have_acted), since it could be a conflict with your own write. Any 503 or
/// 408 counts as such an attempt here. As in any [`Operation`](crate::Operation), a write that your
/// step has sent itself also keeps the step from running again.
///
/// ```
/// use reqwest::header::{ETAG, IF_MATCH};
/// use reqwest_resilience::{BoxError, ConflictRetry};
///
/// async fn increment(client: &reqwest_middleware::ClientWithMiddleware, url: &str) -> Result<(), BoxError> {
///     let step = || async {
///         let current = client.get(url).send().await?.error_for_status()?;
///         let etag = current.headers().get(ETAG).ok_or("no ETag")?.clone();
///         let count: u64 = current.text().await?.parse()?;
///         Ok::<_, BoxError>(client.put(url).header(IF_MATCH, etag).body((count + 1).to_string()))
///     };
///     ConflictRetry::default().run(step).await?.error_for_status()?;
///     Ok(())
/// }
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # use reqwest_resilience::testing::{Answer, FakeServer};
/// # let client = FakeServer::script([200, 412, 200].map(|status| Answer::status(status).header("etag", "\"1\"").body("7"))).client(reqwest_resilience::Resilience::default());
/// # increment(&client, "https://api.example.com/counter").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConflictRetry {
    max_rounds: Option<u32>,
    backoff: Option<Backoff>,
}

const MAX_ROUNDS: u32 = 20;
const BACKOFF: Backoff = Backoff::exponential(Duration::from_millis(20), Duration::from_secs(1));

impl ConflictRetry {
    /// How often the step may run, the first time included. The default is 20.
    ///
    /// A writer loses a round only when another one succeeds, so 20 writers that start together all
    /// succeed.
    pub fn max_rounds(self, rounds: u32) -> Self {
        Self { max_rounds: Some(rounds), ..self }
    }

    /// The waits between rounds. The default is exponential, from 20 ms up to 1 s.
    ///
    /// A longer `Retry-After` is obeyed, up to 60 s. A schedule of three waits means four rounds,
    /// unless [`max_rounds`](Self::max_rounds) is set.
    pub fn backoff(self, backoff: Backoff) -> Self {
        Self { backoff: Some(backoff), ..self }
    }

    /// Runs `step` and sends the request that it returns, until the response is not a conflict.
    ///
    /// # Errors
    ///
    /// The first error of `step` or of a call, or one that names a bad setting. A conflict that
    /// remains is a response, and not an error.
    pub async fn run<F, Fut, E>(&self, mut step: F) -> Result<Response, E>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<RequestBuilder, E>>,
        E: From<Error>,
    {
        let backoff = self.backoff.clone().unwrap_or(BACKOFF);
        let max_rounds = self.max_rounds.or(backoff.attempts()).unwrap_or(MAX_ROUNDS);
        let valid =
            require(max_rounds > 0, "max_rounds", 0, "must be at least 1").and(backoff.validate());
        valid.map_err(|error| Error::middleware(CallError::refused(error.into())))?;

        // A conflict means that another writer succeeded, so a round takes no attempt and no credit.
        let (mut rounds, mut round) = (Rounds::default(), 1);
        loop {
            let response = rounds.run(async { Ok::<_, E>(step().await?.send().await?) }).await?;
            let next = next_round(&response, &backoff, round).filter(|_| round < max_rounds);
            let Some(at) = next else { return Ok(response) };
            if rounds.may_have_written() {
                rounds.last_call().inspect(|call| call.report(Err(StopReason::UnsafeToResend)));
                return Ok(response);
            }
            rounds.announce(&response.status().as_u16(), at - Instant::now());
            drop(response);
            sleep_until(at).await;
            round += 1;
        }
    }
}

/// When to run the step again, or `None` if that is unsafe or would not help.
fn next_round(response: &Response, backoff: &Backoff, round: u32) -> Option<Instant> {
    let is_conflict =
        matches!(response.status(), StatusCode::CONFLICT | StatusCode::PRECONDITION_FAILED);
    if !is_conflict || History::of(response).is_some_and(|history| history.effect != Effect::None) {
        return None;
    }
    let asked =
        retry_after::of_failure(response.headers(), false, SystemTime::now()).unwrap_or_default();
    let wait = backoff.wait_after(round - 1, asked, Duration::ZERO, jitter::sample());
    let at = after(Instant::now(), wait.whole());
    (asked <= MAX_RETRY_AFTER && scope::allows_until(at)).then_some(at)
}
