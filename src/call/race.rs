//! An attempt, and a hedge against it if it is slow.

use std::pin::{Pin, pin};

use futures_util::future::{Either, select};
use http::Extensions;
use tokio::time::{Instant, timeout};

use super::attempt::{AttemptContext, Sender};
use super::recorder::Recorder;
use super::result::AttemptResult;
use crate::retry::{Class, Hedge};

/// Gives the result that counts. The other attempt, if there was one, is dropped.
///
/// `extensions` is a copy for the hedge, since the `original` has borrowed the call's.
pub(super) async fn run(
    sender: &Sender<'_>,
    mut original: Pin<&mut impl Future<Output = AttemptResult>>,
    context: AttemptContext,
    hedge: &Hedge,
    mut extensions: Extensions,
    recorder: &mut Recorder<'_>,
) -> AttemptResult {
    let index = recorder.next_index();
    if index == 1 {
        sender.gates.budget.hedges.lock().earn(hedge);
    }
    if let Ok(result) = timeout(hedge.delay, &mut original).await {
        return result;
    }
    Box::pin(async {
        let admitting = pin!(sender.gates.admit_hedge(index, Instant::now()));
        // The original comes first, so that no hedge starts once it has ended.
        let mut admission = match select(&mut original, admitting).await {
            Either::Left((result, _)) => return result,
            Either::Right((Some(admission), _)) => admission,
            Either::Right((None, original)) => return original.await,
        };
        let progress = sender.track(&admission, &extensions);
        recorder.begin(&progress, admission.at);
        let rival = pin!(sender.attempt(&mut admission, &progress, context, &mut extensions));
        let (first, slower) = match select(original, rival).await {
            Either::Left((first, _)) | Either::Right((first, _)) if first.is_answer() => {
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

/// Chooses between two results, of which the `first` to arrive was a failure. A response is
/// preferred to an error, and any result to a request that was put off. Otherwise the second counts.
fn choose(first: AttemptResult, second: AttemptResult) -> (AttemptResult, AttemptResult) {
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
