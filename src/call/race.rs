//! An attempt, and a hedge against it if it is slow.

use std::pin::{Pin, pin};

use futures_util::future::{Either, select};
use http::Extensions;
use tokio::time::{Instant, timeout};

use super::admit::admit_hedge;
use super::assess::AttemptContext;
use super::attempt;
use super::gates::Gates;
use super::recorder::Recorder;
use super::result::AttemptResult;
use crate::report::Class;
use crate::retry::{Hedge, HedgeDelay};
use crate::state::Sample;
use crate::transport::Downstream;
use crate::util::poll_watch::watched;

/// Gives the result that the call goes on with. The other attempt, if there was one, is dropped.
///
/// `extensions` is a copy for the hedge, since the `original` has borrowed the call's.
pub(crate) async fn run<'a>(
    gates: &'a Gates<'a>,
    next: &impl Downstream,
    mut original: Pin<&mut impl Future<Output = AttemptResult<'a>>>,
    context: AttemptContext,
    hedge: &Hedge,
    mut extensions: Extensions,
    recorder: &mut Recorder<'_>,
) -> AttemptResult<'a> {
    let index = recorder.attempts.len();
    let started = recorder.last_event;
    // Only a call's first attempt earns credit for hedges.
    if index == 1 {
        gates.plan.cells.own.budget.hedges.lock().earn(hedge);
    }
    let delay = match hedge.delay {
        HedgeDelay::Fixed(delay) => Some(delay),
        HedgeDelay::Percentile(percentile) => gates.plan.latency_percentile(percentile, started),
    };
    let Some(delay) = delay else { return original.await };
    if let Ok(result) = timeout(delay, &mut original).await {
        return result;
    }
    Box::pin(async {
        let admitting = pin!(admit_hedge(gates, index, Instant::now()));
        // The original comes first, so that no hedge starts once it has ended.
        let mut admission = match select(&mut original, admitting).await {
            Either::Left((result, _)) => return result,
            Either::Right((Some(admission), _)) => admission,
            Either::Right((None, original)) => return original.await,
        };
        let progress = attempt::track(&admission, &extensions);
        recorder.begin(&progress, &admission);
        let watch = admission.start_watch();
        let hedged = pin!(attempt::run(&mut admission, &progress, context, next, &mut extensions));
        let hedged = watched(watch, hedged);
        let (first, slower) = match select(original, hedged).await {
            Either::Left((first, _)) if first.assessment.is_answer() => return first,
            Either::Right((first, _)) if first.assessment.is_answer() => {
                if let HedgeDelay::Percentile(_) = hedge.delay {
                    // Without the attempts that lose, the percentile would keep falling.
                    gates.plan.record_latency(first.end - started, Sample::Outrun, first.end);
                }
                return first;
            }
            Either::Left((first, slower)) => (first, Either::Left(slower)),
            Either::Right((first, slower)) => (first, Either::Right(slower)),
        };
        // The caller may drop the call while it waits for the slower one.
        recorder.record(&first);
        let (winner, loser) = choose(first, slower.await);
        recorder.end_loser(&loser);
        winner
    })
    .await
}

/// Gives the winner and the loser of a race whose first result was a failure. The second wins,
/// unless it was postponed, or it is an error and the first is a response.
fn choose<'a>(
    first: AttemptResult<'a>,
    second: AttemptResult<'a>,
) -> (AttemptResult<'a>, AttemptResult<'a>) {
    let only_first_responded = first.result.is_ok() && second.result.is_err();
    let first_wins = only_first_responded || second.assessment.class == Class::Postponed;
    let (mut winner, loser) = if first_wins { (first, second) } else { (second, first) };
    // What the server told the loser about retrying applies to the whole call.
    if winner.assessment.class.is_transient() || winner.assessment.class == Class::Postponed {
        let assessment = &mut winner.assessment;
        assessment.retry_after = assessment.retry_after.max(loser.assessment.retry_after);
        if loser.assessment.class == Class::Declined {
            assessment.class = Class::Declined;
        }
    }
    (winner, loser)
}
