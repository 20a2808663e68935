//! Whose turn it is to retry, while a partition is down or throttles.
//!
//! A call has few attempts. If each call spent them on its own, all would be gone in the first
//! second of a restart. So one call at a time *probes*, and the others keep their attempts.
//!
//! Any answer ends an outage. It does not end throttling, because the first attempts of other calls
//! take each unit of the quota as it comes. So after any 429 the retries pause, then one probes,
//! and then they go at a spacing that their answers have taught, until the next 429.

use std::time::Duration;

use tokio::time::Instant;

use crate::report::{Assessment, ErrorKind, ServerState};
use crate::retry::{Backoff, says_down};
use crate::util::time::{after, scale};

/// The gaps between probes grow as the backoff does, up to this, so a recovery is soon noticed.
const MAX_GAP: Duration = Duration::from_secs(1);

/// With no 429 for this long, even a last attempt probes.
const THROTTLING_IS_OVER: Duration = Duration::from_secs(4);

/// The spacing of throttled retries starts here. It shrinks with each that works, and grows if one
/// does not. The two are in balance if one in nine fails, so a few stray 429s slow nothing down.
const FIRST_SPACING: Duration = Duration::from_millis(40);
const FASTER: f64 = 0.95;
const SLOWER: f64 = 1.5;
/// Last attempts have a spacing of their own, which shrinks far more slowly.
const LAST_ATTEMPTS_FASTER: f64 = 0.995;

/// What a transient failure says about the partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trouble {
    /// The connection failed, or the answer was a 502, a 503 or a 504.
    Down,
    Throttled,
}

impl Trouble {
    pub(crate) fn of(assessment: &Assessment) -> Option<Self> {
        use ErrorKind::{Connect, ConnectTimeout, ConnectionLost, Dns};
        let &Assessment { status, error_kind, .. } = assessment;
        let is_down = status.map_or(
            matches!(error_kind, Some(Dns | Connect | ConnectTimeout | ConnectionLost)),
            says_down,
        );
        match assessment.server() {
            ServerState::Failed if is_down => Some(Self::Down),
            _ if assessment.is_local_fault => Some(Self::Down),
            ServerState::Throttled if assessment.asks_to_slow_down() => Some(Self::Throttled),
            _ => None,
        }
    }
}

/// A retry that takes turns with others.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Contender<'a> {
    pub(crate) trouble: Trouble,
    pub(crate) backoff: &'a Backoff,
    /// This is the call's last attempt, so it leaves the risky turns to others.
    pub(crate) is_last_attempt: bool,
}

/// A turn that a throttled retry has taken.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    at: Instant,
    is_probe: bool,
    is_last_attempt: bool,
    /// The call could wait no longer, so it went before it was due.
    pub(crate) is_early: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Turns {
    outage: Option<Probes>,
    throttling: Option<Probes>,
    last_throttled: Option<Instant>,
    last_response: Option<Instant>,
    last_turn: Option<Instant>,
    /// `None` until an answer has changed it.
    spacing: Option<Duration>,
    slowed_at: Option<Instant>,
    last_attempts_worked: i32,
}

#[derive(Debug, Default)]
struct Probes {
    count: u32,
    next: Option<Instant>,
}

impl Probes {
    /// The gap counts from the probe's start, so that a slow probe does not hold up the next.
    fn send(&mut self, backoff: &Backoff, now: Instant, sample: f64) {
        // Without jitter, every probe could fall in the same part of a quota's window.
        let gap = backoff.wait(self.count, sample).min(scale(MAX_GAP, 0.75 + sample / 4.0));
        (self.count, self.next) = (self.count.saturating_add(1), Some(after(now, gap)));
    }
}

impl Turns {
    /// Records the failure of any attempt.
    pub(crate) fn failed(&mut self, trouble: Trouble, now: Instant) {
        match trouble {
            Trouble::Down => drop(self.outage.get_or_insert_default()),
            Trouble::Throttled => {
                self.outage = None;
                self.throttling.get_or_insert_default();
                self.last_throttled = Some(now);
            }
        }
    }

    /// Records a response that shows no outage.
    pub(crate) fn responded(&mut self, now: Instant) {
        (self.outage, self.last_response) = (None, Some(now));
    }

    pub(crate) fn is_throttling(&self, now: Instant) -> bool {
        self.outage.is_none() && self.last_throttled.is_some_and(|at| now - at < THROTTLING_IS_OVER)
    }

    /// When `retry` may go. `None` means at once, and it compares as less than any `Some`.
    pub(crate) fn due(&self, retry: Contender<'_>) -> Option<Instant> {
        let probe = self.outage.as_ref().and_then(|probes| probes.next);
        if retry.trouble == Trouble::Down {
            return probe;
        }
        let quiet_for = |time| self.last_throttled.map(|at| after(at, time));
        let after_last_turn = |time| self.last_turn.map(|at| after(at, time));
        let turn = match &self.throttling {
            None if retry.is_last_attempt => after_last_turn(self.last_attempt_spacing()),
            None => after_last_turn(self.spacing()),
            // While other calls are served, they may be taking all of the quota.
            Some(probes) if retry.is_last_attempt => {
                let silence = self.last_response.map(|at| after(at, MAX_GAP));
                silence.min(quiet_for(THROTTLING_IS_OVER)).max(probes.next)
            }
            Some(probes) => {
                // The 429s of another tenant may never stop, so they put a probe off only so far.
                let pause = quiet_for(retry.backoff.wait(0, 0.0).min(MAX_GAP));
                pause.min(after_last_turn(MAX_GAP)).max(probes.next)
            }
        };
        turn.max(probe).max(quiet_for(MAX_GAP).filter(|_| retry.is_last_attempt))
    }

    /// Records that `retry` goes now. `sample`, between 0 and 1, is the jitter.
    pub(crate) fn take(&mut self, retry: Contender<'_>, now: Instant, sample: f64) -> Option<Turn> {
        let is_early = self.due(retry) > Some(now);
        if let Some(probes) = &mut self.outage {
            probes.send(retry.backoff, now, sample);
        }
        if retry.trouble == Trouble::Down {
            return None;
        }
        if let Some(probes) = &mut self.throttling {
            probes.send(retry.backoff, now, sample);
        }
        self.last_turn = Some(now);
        let is_probe = self.throttling.is_some();
        Some(Turn { at: now, is_probe, is_last_attempt: retry.is_last_attempt, is_early })
    }

    pub(crate) fn turn_worked(&mut self, turn: Turn) {
        if turn.is_probe {
            self.throttling = None;
        }
        if turn.is_last_attempt {
            self.last_attempts_worked = self.last_attempts_worked.saturating_add(1);
        } else {
            self.spacing = Some(scale(self.spacing(), FASTER));
        }
    }

    pub(crate) fn turn_was_throttled(&mut self, turn: Turn, now: Instant) {
        // A retry that left before the spacing last grew says nothing about the new one.
        if !turn.is_probe && Some(turn.at) >= self.slowed_at {
            let slower = scale(self.spacing(), SLOWER).clamp(Duration::from_micros(100), MAX_GAP);
            (self.spacing, self.slowed_at) = (Some(slower), Some(now));
        }
    }

    fn last_attempt_spacing(&self) -> Duration {
        let factor = LAST_ATTEMPTS_FASTER.powi(self.last_attempts_worked);
        scale(FIRST_SPACING, factor).max(self.spacing() * 2)
    }

    fn spacing(&self) -> Duration {
        self.spacing.unwrap_or(FIRST_SPACING)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;
    static BACKOFF: Backoff = Backoff::exponential(Backoff::BASE, Backoff::CAP);
    static DOWN: Contender<'_> =
        Contender { trouble: Trouble::Down, backoff: &BACKOFF, is_last_attempt: false };
    static THROTTLED: Contender<'_> = Contender { trouble: Trouble::Throttled, ..DOWN };

    #[test]
    fn probes_go_at_growing_gaps_until_a_response_comes() {
        let (mut turns, start) = (Turns::default(), Instant::now());
        turns.failed(Trouble::Down, start);
        let times = [(); 6].map(|()| {
            let at = turns.due(DOWN).unwrap_or(start);
            turns.take(DOWN, at, 1.0);
            (at - start).as_millis()
        });
        assert_eq!(times, [0, 400, 1200, 2200, 3200, 4200]);
        turns.responded(start);
        assert_eq!(turns.due(DOWN), None);
    }

    #[test]
    fn throttled_retries_are_spaced_after_a_probe_and_pause_at_the_next_429() {
        let (mut turns, start) = (Turns::default(), Instant::now());
        let due = |turns: &Turns, retry| (turns.due(retry).unwrap() - start).as_millis();
        turns.failed(Trouble::Throttled, start);
        let probe = turns.take(THROTTLED, start, 0.0).unwrap();
        turns.responded(start);
        assert_eq!((due(&turns, THROTTLED), turns.due(DOWN)), (200, None));

        turns.turn_worked(probe);
        assert_eq!(due(&turns, THROTTLED), 38);
        assert_eq!(due(&turns, Contender { is_last_attempt: true, ..THROTTLED }), 1000);

        let in_flight = [40, 80].map(|at| turns.take(THROTTLED, start + MS(at), 0.0).unwrap());
        turns.failed(Trouble::Throttled, start + MS(100));
        in_flight.into_iter().for_each(|turn| turns.turn_was_throttled(turn, start + MS(100)));
        assert_eq!((due(&turns, THROTTLED), turns.spacing().as_millis()), (300, 57));

        turns.failed(Trouble::Throttled, start + MS(1000));
        assert_eq!(due(&turns, THROTTLED), 1080, "429s that never stop");
    }
}
