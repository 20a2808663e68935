//! One partition's budgets as its calls share them, the wait for a retry, and the permit for one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::RetryBudget;
use super::credits::Credits;
use super::line::{Line, Rank};
use super::turns::{Contender, Trouble, Turn, Turns};
use crate::report::Assessment;
use crate::retry::{Backoff, HedgeBudget};
use crate::util::jitter;
use crate::util::sync::Lock;
use crate::util::time::after;

/// With the default backoff, a call waits this long from its first failure. That outlasts most
/// restarts, and is under the read timeout of a caller that waits for this call.
pub(crate) const PATIENCE: Duration = Duration::from_secs(6);

/// A server that answers, and has not failed for this long, is worth a call's last attempt.
const SEEMS_HEALTHY_AFTER: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct SharedBudget {
    state: Lock<Account>,
    /// Until an attempt has failed there is nothing to earn back, so an answer needs no lock.
    has_failed: AtomicBool,
    pub(crate) hedges: Lock<HedgeBudget>,
}

#[derive(Debug)]
struct Account {
    credits: Credits,
    turns: Turns,
    line: Line,
    answers: u64,
}

/// How one call waits for its next retry.
#[derive(Debug)]
pub(crate) struct Patience<'a> {
    /// Why the call has failed. While that lasts, the retry takes turns with others.
    pub(crate) trouble: Option<Trouble>,
    pub(crate) backoff: &'a Backoff,
    pub(crate) is_background: bool,
    /// Set if the retry is the call's last attempt, which is saved until the span's end. If other
    /// calls get answers, it is saved only until the span starts or the server seems healthy.
    pub(crate) saves_last: Option<Range<Instant>>,
    /// If the partition throttles, the call may wait until then for a moment when it has room.
    pub(crate) waits_for_room_until: Option<Instant>,
    /// From this time the call waits for no turn. It goes if there is a credit, or else gives up.
    pub(crate) until: Instant,
    /// While the line moves, [`Self::until`] is put off to this long after each retry that works.
    pub(crate) renewal: Duration,
}

impl SharedBudget {
    pub(crate) fn new(now: Instant) -> Self {
        Self::with(Credits::new(now))
    }

    /// A copy without the calls. `None` if nothing is spent.
    pub(crate) fn fork(&self) -> Option<Self> {
        let Account { credits, line, .. } = &*self.state.lock();
        let credits = credits.fork(line.retries_in_flight())?;
        Some(Self { has_failed: true.into(), ..Self::with(credits) })
    }

    fn with(credits: Credits) -> Self {
        let account =
            Account { credits, turns: Turns::default(), line: Line::default(), answers: 0 };
        let hedges = Lock::new(HedgeBudget::new());
        Self { state: Lock::new(account), has_failed: false.into(), hedges }
    }

    /// Records the result of any attempt.
    #[inline]
    pub(crate) fn record(&self, budget: &RetryBudget, assessment: &Assessment, now: Instant) {
        if !assessment.is_answer() || self.has_failed.load(Relaxed) {
            self.record_in_full(budget, assessment, now);
        }
    }

    #[inline(never)]
    fn record_in_full(&self, budget: &RetryBudget, assessment: &Assessment, now: Instant) {
        let Account { credits, turns, line, answers } = &mut *self.state.lock();
        if assessment.is_answer() {
            credits.answered(budget, now);
            line.answered(now);
            *answers += 1;
        } else if assessment.class.is_transient() {
            self.has_failed.store(true, Relaxed);
            credits.failed();
            if line.is_idle() {
                // A call that is alone goes by its own backoff.
                (*turns, *line) = Default::default();
            }
        }
        match Trouble::of(assessment) {
            Some(trouble) => turns.failed(trouble, now),
            None if assessment.status.is_some() => turns.responded(now),
            None => {}
        }
        line.wake_first();
    }

    pub(crate) fn is_spent(&self, budget: &RetryBudget, now: Instant) -> bool {
        let Account { credits, line, .. } = &mut *self.state.lock();
        credits.left(budget, now) + (line.retries_in_flight() as f64) < 1.0
    }

    /// Counts a call among those that wait, from its failure on. `None` if there are too many.
    pub(crate) fn join<'a>(
        &'a self,
        budget: &'a RetryBudget,
        is_first: bool,
        now: Instant,
    ) -> Option<Waiting<'a>> {
        let Account { line, answers, .. } = &mut *self.state.lock();
        let (crowded_since, number) = (line.crowded_since, line.join(is_first, now)?);
        let (answers, wake) = (*answers, Arc::default());
        Some(Waiting { shared: self, budget, crowded_since, number, answers, rank: None, wake })
    }
}

/// A call's place among those that wait. Dropping it leaves the line.
pub(crate) struct Waiting<'a> {
    shared: &'a SharedBudget,
    budget: &'a RetryBudget,
    /// When the line became crowded, if it was crowded when the call joined it.
    pub(crate) crowded_since: Option<Instant>,
    number: u64,
    /// The partition's count of answers when the call joined.
    answers: u64,
    rank: Option<Rank>,
    wake: Arc<Notify>,
}

/// What a call finds when it looks.
pub(crate) enum Look<'a> {
    Go(RetryPermit<'a>),
    /// [Sleep](Waiting::sleep_until) until then, and look again.
    Again(Instant),
    GiveUp,
}

impl<'a> Waiting<'a> {
    /// Looks whether the retry may go. The call's own backoff is over, and it cannot wait beyond
    /// `limit`.
    pub(crate) fn look(&mut self, call: &Patience<'_>, limit: Instant, now: Instant) -> Look<'a> {
        let Account { credits, turns, line, answers } = &mut *self.shared.state.lock();
        // A server that comes back often throttles the calls that have waited for it. They then
        // count as throttled too, or they would spend their attempts on 429s.
        let is_throttled = call.trouble == Some(Trouble::Throttled)
            || (call.waits_for_room_until.is_some() && turns.is_throttling(now));
        let trouble = if is_throttled { Some(Trouble::Throttled) } else { call.trouble };

        // A throttled call's last attempt may wait for room in the quota. Its earlier ones do so
        // only while the line expects room. A call that is alone never does.
        let mut for_room = call.waits_for_room_until.filter(|&at| is_throttled && now < at);
        let is_last_attempt = for_room.is_some() && call.saves_last.is_some();
        if !is_last_attempt {
            for_room = for_room.min(line.expects_room_until);
        }
        let extended = line.moves_until(call.renewal).max(for_room.filter(|_| line.waiting > 1));
        let until = extended.map_or(call.until, |at| at.max(call.until)).min(limit);
        let next_look = line.next_look(now).min(if now < until { until } else { limit });

        let saves_until = call.saves_last.as_ref().map(|span| match credits.healthy_since {
            _ if *answers == self.answers => span.end,
            Some(since) => span.start.min(after(since, SEEMS_HEALTHY_AFTER)),
            None => span.start,
        });
        if let Some(at) = saves_until.filter(|&at| now < at.min(until)) {
            return Look::Again(at.min(next_look));
        }

        let Patience { backoff, is_background, .. } = *call;
        let trouble = trouble.filter(|_| self.budget.is_limited());
        let contender = trouble.map(|trouble| Contender { trouble, backoff, is_last_attempt });
        let turn_due = contender.and_then(|contender| turns.due(contender)).unwrap_or(now);
        let due = credits.due(self.budget, now).max(turn_due.min(until));
        if due <= now {
            return Look::Go(RetryPermit {
                shared: self.shared,
                budget: self.budget,
                number: line.send(now),
                holds_credit: credits.take(self.budget),
                turn: contender.and_then(|retry| turns.take(retry, now, jitter::sample())),
            });
        }
        if now >= limit || (now >= until && !line.awaits_retry_from(until)) {
            return Look::GiveUp;
        }
        let rank = Rank { is_background, is_last_attempt, number: self.number };
        line.place(self.rank.replace(rank), Some(rank), &self.wake);
        Look::Again(if line.is_first(rank) { due.min(next_look) } else { next_look })
    }

    /// Sleeps until `time`, or until there is news for the first in the line.
    pub(crate) async fn sleep_until(&self, time: Instant) {
        let _ = timeout_at(time, self.wake.notified()).await;
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let line = &mut self.shared.state.lock().line;
        line.leave();
        line.place(self.rank, None, &self.wake);
    }
}

/// What lets one retry go. Dropping it gives back the credit, unless the retry has failed.
#[derive(Debug)]
pub(crate) struct RetryPermit<'a> {
    shared: &'a SharedBudget,
    budget: &'a RetryBudget,
    number: u64,
    holds_credit: bool,
    turn: Option<Turn>,
}

impl RetryPermit<'_> {
    pub(crate) fn settle(&mut self, assessment: &Assessment, now: Instant) {
        let Account { credits, turns, line, .. } = &mut *self.shared.state.lock();
        if assessment.class.is_transient() {
            self.holds_credit = false;
            line.retry_failed(self.number);
            if let (Some(turn), Some(Trouble::Throttled)) = (self.turn, Trouble::of(assessment)) {
                turns.turn_was_throttled(turn, now);
            }
        } else if assessment.is_answer() {
            credits.retry_worked(self.budget);
            // A retry that went out of turn was only lucky. If that counted as movement, a quota
            // that stays full would keep every call waiting until its deadline.
            if !self.turn.is_some_and(|turn| turn.is_early) {
                line.retry_worked(now);
            }
            if let Some(turn) = self.turn {
                turns.turn_worked(turn);
            }
        }
    }
}

impl Drop for RetryPermit<'_> {
    fn drop(&mut self) {
        let Account { credits, line, .. } = &mut *self.shared.state.lock();
        if self.holds_credit {
            credits.give_back();
        }
        line.retry_ended(self.number);
        line.wake_first();
    }
}
