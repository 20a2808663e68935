//! An attempt, and a hedge against it if it is slow.

use std::pin::pin;

use futures_util::future::select;
use http::Extensions;
use tokio::time::{Instant, timeout};

use super::admission::Ticket;
use super::attempt::Context;
use super::plan::Plan;
use super::recorder::Journal;
use super::result::Tried;
use crate::retry::classify::Class;
use crate::retry::hedge::Hedge;

impl Plan<'_> {
    /// Gives the attempt that counts: the first answer that is no transient failure, or else the
    /// most telling failure. The other is dropped.
    pub(super) async fn race(
        &self,
        hedge: &Hedge,
        ticket: Ticket<'_>,
        context: Context,
        journal: &mut Journal<'_>,
        extensions: &mut Extensions,
    ) -> Tried {
        if context.index == 0 {
            self.health.hedges.lock().earn(hedge);
        }
        let mut spare_extensions = extensions.clone();
        let mut original = pin!(self.attempt(ticket, context, extensions));
        if let Ok(tried) = timeout(hedge.delay, &mut original).await {
            return tried;
        }
        let now = Instant::now();
        let Some(ticket) = self.admit_hedge(now) else {
            return original.await;
        };
        let context = journal.begin(context.after_refresh, now);
        let rival = pin!(self.attempt(ticket, context, &mut spare_extensions));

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
        journal.end_outrun(&loser);
        winner
    }
}
