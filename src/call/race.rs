//! An attempt, and a hedge against it if it is slow.

use std::pin::pin;

use futures_util::future::select;
use http::Extensions;
use tokio::time::{Instant, timeout};

use super::admission::Admission;
use super::attempt::Context;
use super::plan::Plan;
use super::recorder::Recorder;
use super::result::AttemptResult;
use crate::retry::classify::Class;
use crate::retry::hedge::Hedge;

impl Plan<'_> {
    /// Gives the attempt that counts: the first answer that is no transient failure, or else the
    /// most telling failure. The other is dropped.
    pub(super) async fn race(
        &self,
        hedge: &Hedge,
        admission: Admission<'_>,
        context: Context,
        recorder: &mut Recorder<'_>,
        extensions: &mut Extensions,
    ) -> AttemptResult {
        if context.index == 0 {
            self.health.hedges.lock().earn(hedge);
        }
        let mut spare_extensions = extensions.clone();
        let mut original = pin!(self.attempt(admission, context, extensions));
        if let Ok(tried) = timeout(hedge.delay, &mut original).await {
            return tried;
        }
        let now = Instant::now();
        let Some(admission) = self.admit_hedge(now) else {
            return original.await;
        };
        let context = recorder.begin(context.after_refresh, now);
        let rival = pin!(self.attempt(admission, context, &mut spare_extensions));

        let (first, slower) = select(original, rival).await.factor_first();
        if first.is_answer() {
            return first;
        }
        let second = slower.await;
        let first_tells_more =
            !second.is_answer() && first.result.is_ok() && second.result.is_err();
        let (mut winner, loser) = if first_tells_more { (first, second) } else { (second, first) };
        if winner.class.is_transient() {
            winner.retry_after = winner.retry_after.max(loser.retry_after);
            if loser.class == Class::Declined {
                winner.class = Class::Declined;
            }
        }
        recorder.end_outrun(&loser);
        winner
    }
}
