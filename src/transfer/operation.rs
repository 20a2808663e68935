//! Running a whole operation again: its requests, together with what it does with their answers.

use std::fmt::Display;
use std::time::Duration;

use reqwest_middleware::Error;
use tokio::time::{Instant, sleep_until};

use crate::budget::{Look, PATIENCE, Patience, RetryPermit};
use crate::report::{Assessment, CallError, Class, ErrorKind, StopReason, Timeout};
use crate::retry::Backoff;
use crate::scope::{self, LastCall, Rounds};
use crate::transport::{Deadline, MAX_LOCAL_WAIT, MIN_ATTEMPT_TIME, as_reqwest_error};
use crate::util::jitter;
use crate::util::time::after;

/// The waits between polls, if neither the user nor the server names one.
const POLL_BACKOFF: Backoff =
    Backoff::exponential(Duration::from_millis(250), Duration::from_secs(5));
/// How long polling goes on without a deadline.
const POLL_FOR: Duration = Duration::from_secs(60 * 60);
/// The last poll starts this long before the deadline.
const LAST_POLL: Duration = Duration::from_secs(1);

/// Retries a request together with what follows it, such as reading, parsing or unpacking its body.
/// It can also [`poll`](Self::poll) until a job is done.
///
/// The calls inside share its attempts, so retries never multiply: with the default of three, no
/// request has more than three attempts. A new run waits for the client's backoff and retry budget,
/// and starts at another [endpoint](crate::Api::endpoints) if one has not failed.
///
/// The step never runs again after it has used an outbox, or after a write that may have acted. That
/// includes a PUT or a write with a key, unless it has [`Repeat::Always`](crate::Repeat::Always).
/// Mark a POST that changes nothing as [`read_only`](crate::CallOptions::read_only).
///
/// The operation sees only calls through a [`Resilience`](crate::Resilience). It sees those of a
/// spawned task only if the task runs in [`Scope::current`](crate::Scope::current). Anything else
/// that the step does must be safe to repeat.
///
/// ```
/// use reqwest_resilience::{BoxError, Operation};
///
/// async fn price(client: &reqwest_middleware::ClientWithMiddleware) -> Result<u32, BoxError> {
///     let step = || async {
///         let response = client.get("https://api.example.com/price").send().await?;
///         Ok(response.error_for_status()?.text().await?.parse()?)
///     };
///     Operation::new().run(step).await
/// }
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// # use reqwest_resilience::testing::{Answer, FakeServer};
/// # let server = FakeServer::script(["<html>", "7"].map(|body| Answer::status(200).body(body)));
/// # assert_eq!(price(&server.client(Default::default())).await.unwrap(), 7);
/// # }
/// ```
///
/// # Errors
///
/// It gives the error of the last run. If another run might have helped, a warning in the log says
/// why there was none.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Operation {
    max_attempts: Option<u32>,
    deadline: Option<Duration>,
    poll_interval: Option<Duration>,
}

impl Operation {
    /// An operation with the attempts that its calls have.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most attempts that any of its requests has, over all runs. Each poll has this many.
    ///
    /// Each run, each retry of a call and each resume of a download takes one. A hedge, the resend
    /// after a 401 and a round of [`ConflictRetry`](crate::ConflictRetry) take none.
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { max_attempts: Some(attempts), ..self }
    }

    /// One limit on all its calls, their bodies and its waits. It does not interrupt your own code.
    ///
    /// By default each call has only its own deadline, and polling ends after an hour.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// The wait between polls, unless `Retry-After` asks for more. By default it follows
    /// `Retry-After`, or else grows from 250 ms to 5 s.
    pub fn poll_interval(self, interval: Duration) -> Self {
        Self { poll_interval: Some(interval), ..self }
    }

    /// Runs `step` until it succeeds.
    ///
    /// It is run again if it fails although its last call had succeeded, as when the body breaks or
    /// cannot be parsed. A call that failed, as with a 404, has had all the retries that could help.
    pub async fn run<T, E, Fut>(&self, step: impl FnMut() -> Fut) -> Result<T, E>
    where
        Fut: Future<Output = Result<T, E>>,
        E: Display,
    {
        retry(&mut self.rounds(self.deadline_from_now()), step, follows_success).await
    }

    /// As [`run`](Self::run), but `is_transient` says which errors are worth another run. It is not
    /// asked after a call that has given up on a transient failure.
    pub async fn run_if<T, E, Fut>(
        &self,
        step: impl FnMut() -> Fut,
        mut is_transient: impl FnMut(&E) -> bool,
    ) -> Result<T, E>
    where
        Fut: Future<Output = Result<T, E>>,
        E: Display,
    {
        retry(&mut self.rounds(self.deadline_from_now()), step, |error, _| is_transient(error))
            .await
    }

    /// Runs `step` until it gives `Some`. An error is retried as in [`run`](Self::run).
    ///
    /// `None` is no failure: it costs no attempt and no credit, and logs no warning. Send the write
    /// that starts the job before the operation.
    ///
    /// # Errors
    ///
    /// The error of `step`, or one for which `is_timeout()` holds if the job is not done in time.
    pub async fn poll<T, E, Fut>(&self, mut step: impl FnMut() -> Fut) -> Result<T, E>
    where
        Fut: Future<Output = Result<Option<T>, E>>,
        E: Display + From<Error>,
    {
        let deadline = self.deadline_from_now();
        let limit = Deadline::earlier(deadline, scope::current().and_then(|scope| scope.deadline))
            .unwrap_or_else(|| Deadline::new(Instant::now(), POLL_FOR, Timeout::Operation));
        let mut polls = 0;
        loop {
            let mut rounds = self.rounds(deadline);
            if let Some(value) = retry(&mut rounds, &mut step, follows_success).await? {
                return Ok(value);
            }
            sleep_until(self.next_poll(&rounds, polls, limit)?).await;
            polls = polls.saturating_add(1);
        }
    }

    fn next_poll(&self, rounds: &Rounds, polls: u32, limit: Deadline) -> Result<Instant, Error> {
        if rounds.may_have_written() {
            let text = "the poll has sent a write, which another poll would repeat; send it before \
                        the operation, or mark it as `read_only`";
            return Err(Error::middleware(CallError::worded(ErrorKind::InvalidRequest, text)));
        }
        let asked = rounds.last_call().and_then(|call| call.poll_after);
        let least = asked.max(self.poll_interval).filter(|wait| !wait.is_zero());
        let now = Instant::now();
        let time_left = (limit.at - now).saturating_sub(LAST_POLL);
        let wait = least.unwrap_or_else(|| {
            POLL_BACKOFF.wait(polls, jitter::sample()).min(time_left.max(POLL_BACKOFF.wait(0, 0.0)))
        });
        let at = after(now, wait);
        if after(at, MIN_ATTEMPT_TIME) >= limit.at {
            return Err(as_reqwest_error(CallError::timeout(limit.timeout).into()).into());
        }
        Ok(at)
    }

    fn deadline_from_now(&self) -> Option<Deadline> {
        self.deadline.map(|limit| Deadline::new(Instant::now(), limit, Timeout::Operation))
    }

    fn rounds(&self, deadline: Option<Deadline>) -> Rounds {
        Rounds::of_operation(self.max_attempts, deadline)
    }
}

/// The default rule for another run: the step has failed although its last call succeeded.
fn follows_success<E>(_: &E, last_call: &LastCall) -> bool {
    last_call.history.stop_reason == StopReason::Success
}

async fn retry<T, E: Display, Fut: Future<Output = Result<T, E>>>(
    rounds: &mut Rounds,
    mut step: impl FnMut() -> Fut,
    mut is_transient: impl FnMut(&E, &LastCall) -> bool,
) -> Result<T, E> {
    // The step is called inside the round, since it may start work before its future is polled.
    let mut result = rounds.run(async { step().await }).await;
    // A step that made no call does not run again, since nothing shows what it has done.
    while let Some(call) = rounds.last_call() {
        let next = match &result {
            Err(error) if !rounds.has_given_up() && is_transient(error, &call) => {
                plan_retry(rounds, &call).inspect(|&wait| rounds.announce_users_error(error, wait))
            }
            _ => break,
        };
        call.report(next);
        let Ok(wait) = next else { break };
        let Some(mut permit) = wait_for_credit(&call, wait, rounds.deadline()).await else {
            call.report(Err(StopReason::BudgetSpent));
            break;
        };
        // A task that the step has spawned may have sent a write meanwhile.
        if rounds.may_have_written() {
            break;
        }
        result = rounds.run(async { step().await }).await;
        let class = if result.is_ok() { Class::Success } else { Class::Transient };
        let status = Some(http::StatusCode::OK);
        permit.settle(&Assessment { status, ..Assessment::new(class) }, Instant::now());
    }
    result
}

/// Takes an attempt for another run, and gives the wait before it.
fn plan_retry(rounds: &mut Rounds, call: &LastCall) -> Result<Duration, StopReason> {
    if rounds.may_have_written() {
        return Err(StopReason::UnsafeToResend);
    } else if !rounds.take_attempt() {
        return Err(StopReason::AttemptsExhausted);
    }
    match call.history.stop_reason() {
        StopReason::Success => rounds.doubt_endpoint(),
        _ => rounds.avoid_endpoints(),
    }
    let asked = call.history.retry_after.unwrap_or_default();
    let wait = match rounds.has_fresh_endpoint() {
        true => Duration::ZERO,
        false if asked > call.settings.max_retry_after => {
            return Err(StopReason::RetryAfterTooLong);
        }
        false => call.settings.backoff.wait(rounds.retries(), jitter::sample()).max(asked),
    };
    let end = after(Instant::now(), wait.saturating_add(MIN_ATTEMPT_TIME));
    let is_in_time = rounds.deadline().is_none_or(|deadline| end < deadline);
    is_in_time.then_some(wait).ok_or(StopReason::Deadline)
}

/// Waits for the backoff and then for the retry budget, so that a server whose answers are all bad
/// gets no storm of retries.
async fn wait_for_credit(
    call: &LastCall,
    wait: Duration,
    deadline: Option<Instant>,
) -> Option<RetryPermit<'_>> {
    let (budget, settings, now) = (&call.cell.budget, &call.settings, Instant::now());
    budget.record(&settings.retry_budget, &Assessment::new(Class::Transient), now);
    let mut waiting = budget.join(&settings.retry_budget, true, now)?;
    let due = after(now, wait);
    sleep_until(due).await;

    let is_serving = scope::current().is_some_and(|scope| scope.is_serving());
    let renewal = if is_serving { Duration::ZERO } else { PATIENCE };
    let patience = Patience {
        trouble: None,
        backoff: &settings.backoff,
        is_background: settings.background,
        saves_last: None,
        waits_for_room_until: None,
        until: after(due, renewal),
        renewal,
    };
    let limit = deadline.unwrap_or(after(due, MAX_LOCAL_WAIT));
    loop {
        match waiting.look(&patience, limit, Instant::now()) {
            Look::Go(permit) => return Some(permit),
            Look::Again(time) => waiting.sleep_until(time).await,
            Look::GiveUp => return None,
        }
    }
}
