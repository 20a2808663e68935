//! What follows an interruption: which endpoint is next, and whether to resume or to start over.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use super::{Sink, Transfer};
use crate::report::ErrorKind;
use crate::scope;
use crate::transfer::download::error::{DownloadCause, DownloadError, Interruption};
use crate::transfer::download::pace::Pace;
use crate::transfer::download::source::{self, Requester};
use crate::util::jitter;
use crate::util::time::{after, pause};

/// A new start at another endpoint may throw away this many bytes, if they are at most half.
const CHEAP_TO_LOSE: u64 = 1 << 20;

impl Transfer {
    /// Gets ready for the next request after an interruption, or fails if none is allowed.
    pub(super) async fn recover(
        &mut self,
        interruption: Interruption,
    ) -> Result<(), DownloadCause> {
        let has_kept_up = self.pace.as_mut().is_none_or(Pace::end_response);
        if mem::take(&mut self.is_fruitful) && has_kept_up {
            self.resumes.advanced_to(self.offset);
        }
        let (is_away, keeps_bytes) = (self.source.is_away(), self.keeps_bytes());
        let (cause, asked) = match interruption {
            Interruption::Final(cause) if !is_away && source::is_garbled(&cause) => {
                if !self.source.leave_for_good() {
                    return Err(cause);
                }
                (cause, None)
            }
            Interruption::Final(cause) => {
                let may_move = is_away || source::may_be_elsewhere(&cause);
                let moves = may_move && self.source.leave_for_good();
                return if moves { self.pause(cause, None).await } else { Err(cause) };
            }
            Interruption::Transient(cause, asked) => {
                // Before the first response there is nothing to resume, and the client's own
                // retries are enough.
                let Some(version) = &self.version else { return Err(cause) };
                self.source.leave();
                if self.offset == 0 || version.validator.is_some() {
                    self.source.goes_home = self.is_bound && keeps_bytes;
                    return self.pause(cause, asked).await;
                }
                match cause {
                    DownloadCause::TooSlow(_) => (cause, asked),
                    _ => (DownloadCause::NoValidator(Box::new(cause)), asked),
                }
            }
            Interruption::CannotResume(cause) if is_away && keeps_bytes => {
                (self.is_bound, self.source.goes_home) = (true, true);
                return self.pause(cause, None).await;
            }
            Interruption::CannotResume(cause) => {
                if is_away {
                    self.source.stay()
                } else {
                    self.source.leave()
                }
                (cause, None)
            }
            Interruption::WrongBytes(cause) => {
                // Of two endpoints, the one that broke is the likelier to be wrong.
                if self.is_mixed {
                    self.source.stay()
                } else {
                    self.source.leave()
                }
                if self.has_mismatched && !self.source.leave_for_good() {
                    return Err(cause);
                }
                (self.has_mismatched, self.is_bound) = (true, true);
                (cause, None)
            }
        };
        if self.destination == Sink::Stream {
            return Err(cause);
        }
        self.pause(cause, asked).await?;
        self.start_over();
        Ok(())
    }

    /// Whether to go back to the endpoint of the bytes so far, if another cannot continue them.
    ///
    /// A file starts over at the other one if the resumes keep failing. It also does that if it
    /// loses little, but only once, or two endpoints that both cut would take turns for ever.
    pub(super) fn keeps_bytes(&self) -> bool {
        let little = self.length().map_or(CHEAP_TO_LOSE, |length| CHEAP_TO_LOSE.min(length / 2));
        let loses_little = self.offset <= if self.resumes.restarts == 0 { little } else { 0 };
        self.destination == Sink::Stream || !(loses_little || self.resumes.are_half_spent())
    }

    /// Waits before the next request, or fails with `cause` if no more requests are allowed.
    async fn pause(
        &mut self,
        cause: DownloadCause,
        asked: Option<Duration>,
    ) -> Result<(), DownloadCause> {
        let Requester { rounds, goes_home, may_resend, .. } = &mut self.source;
        let is_move = !*goes_home && rounds.has_fresh_endpoint();
        let wait = is_move.then(|| self.resumes.next_move()).flatten();
        let wait = wait.or_else(|| self.resumes.next(asked.unwrap_or_default(), jitter::sample()));
        let is_in_time = |&wait: &Duration| scope::allows_until(after(Instant::now(), wait));
        let wait = wait.filter(|wait| *may_resend && is_in_time(wait) && rounds.take_attempt());
        let Some(wait) = wait else { return Err(cause) };
        match cause {
            DownloadCause::Transport(error) => rounds.announce(&ErrorKind::of(&error), wait),
            other => rounds.announce(&DownloadError(other), wait),
        }
        pause(wait).await;
        Ok(())
    }
}
