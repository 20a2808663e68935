//! What follows an interruption: a resume, a new start, or the end.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use super::{Sink, Transfer};
use crate::report::ErrorKind;
use crate::retry::{Ending, MAX_RETRY_AFTER};
use crate::scope;
use crate::transfer::download::error::{DownloadCause, Interruption};
use crate::transfer::download::pace::Pace;
use crate::transfer::download::source;
use crate::util::jitter;
use crate::util::time::{after, pause};

/// A new start at another endpoint may throw away this many bytes, if they are at most half.
const CHEAP_TO_LOSE: u64 = 1 << 20;

/// The next request, with any wait that the server has asked for.
enum Next {
    Resume(Duration),
    /// A resume at the home, after another endpoint could not continue. It counts as a free move.
    Return(Duration),
    StartOver(Duration),
    Nothing,
}

impl Transfer {
    /// Gets ready for the next request after an interruption, or fails if none is allowed.
    pub(super) async fn recover(
        &mut self,
        interruption: Interruption,
    ) -> Result<(), DownloadCause> {
        let has_kept_up = self.pace.as_mut().is_none_or(Pace::end_response);
        let has_advanced = mem::take(&mut self.is_fruitful) && has_kept_up;
        if has_advanced {
            self.resumes.advanced_to(self.offset);
        }
        let home_wait = self.wait_to_go_home();
        self.source.mirrors.ended(has_advanced);

        let is_refusal = match &interruption {
            Interruption::Final(DownloadCause::Status(_)) => self.version.is_none(),
            other => matches!(other, Interruption::WrongBytes(_)),
        };
        let (cause, next) = self.choose_next(interruption, home_wait);
        let Some(wait) = self.count_request(&next) else {
            let cause = match self.source.mirrors.rounds.last_call() {
                Some(call) if call.history.ending() == Ending::Transient => {
                    DownloadCause::GaveUp(Box::new(cause), Box::new(call.history.clone()))
                }
                _ => cause,
            };
            return Err(self.refusal.take().unwrap_or(cause));
        };
        if !self.source.mirrors.rounds.take_attempt() {
            return Err(self.refusal.take().unwrap_or_else(|| match cause {
                DownloadCause::Transport(_) | DownloadCause::EndedEarly => {
                    DownloadCause::NoAttempts(Box::new(cause))
                }
                other => other,
            }));
        }
        let rounds = &self.source.mirrors.rounds;
        match &cause {
            DownloadCause::Transport(error) => rounds.announce(&ErrorKind::of(error), wait),
            _ => rounds.announce(&cause, wait),
        }
        if is_refusal {
            self.refusal.get_or_insert(cause);
        }
        pause(wait).await;
        if let Next::StartOver(_) = next {
            self.start_over();
        }
        Ok(())
    }

    /// Chooses the next request, and points the mirrors to its endpoint.
    fn choose_next(
        &mut self,
        interruption: Interruption,
        home_wait: Option<Duration>,
    ) -> (DownloadCause, Next) {
        let mirrors = &mut self.source.mirrors;
        match (interruption, &self.version) {
            (Interruption::Transient(cause, asked), Some(version)) => {
                let has_validator = version.validator.is_some();
                if self.offset > 0 && has_validator {
                    mirrors.leave_unless_bound();
                } else {
                    mirrors.leave();
                }
                match cause {
                    _ if self.offset == 0 || has_validator => (cause, Next::Resume(asked)),
                    DownloadCause::TooSlow(_) => (cause, Next::StartOver(asked)),
                    _ => (DownloadCause::NoValidator(Box::new(cause)), Next::StartOver(asked)),
                }
            }
            // Before the first response there is nothing to resume, and the client's own retries
            // are enough.
            (Interruption::Transient(cause, _), None) => (cause, Next::Nothing),
            (Interruption::Final(cause), version) => {
                let is_garbled = source::is_garbled(&cause) && !mirrors.is_away();
                let may_be_elsewhere = is_garbled
                    || source::may_be_elsewhere(&cause)
                    || mirrors.is_away()
                    || self.refusal.is_some();
                // A standby that is down must not make every 404 slow.
                let is_worth_it = version.is_some() || mirrors.has_other_in_use();
                match may_be_elsewhere && is_worth_it && mirrors.leave_for_good() {
                    true if is_garbled => (cause, Next::StartOver(Duration::ZERO)),
                    true => (cause, Next::Resume(Duration::ZERO)),
                    false => (cause, Next::Nothing),
                }
            }
            (Interruption::CannotResume(cause), _) => match home_wait {
                Some(asked) if mirrors.go_home() => (cause, Next::Return(asked)),
                Some(asked) => (cause, Next::Resume(asked)),
                None => {
                    mirrors.leave_home();
                    (cause, Next::StartOver(Duration::ZERO))
                }
            },
            (Interruption::WrongBytes(cause), _) => match mirrors.leave_wrong_bytes() {
                true => (cause, Next::StartOver(Duration::ZERO)),
                false => (cause, Next::Nothing),
            },
        }
    }

    /// The wait before going home, if the last call went elsewhere and the bytes are worth keeping.
    ///
    /// A file gives its bytes up if the home brings no more. It also does so if it loses little, but
    /// only once, or two endpoints that both cut their responses would take turns for ever.
    pub(super) fn wait_to_go_home(&self) -> Option<Duration> {
        let mirrors = &self.source.mirrors;
        let little = self.length().map_or(CHEAP_TO_LOSE, |length| CHEAP_TO_LOSE.min(length / 2));
        let loses_little = self.resumes.restarts == 0 && self.offset <= little;
        let keeps = self.sink == Sink::Stream || (mirrors.is_home_useful() && !loses_little);
        mirrors.home_cool_down().filter(|&wait| keeps && wait <= MAX_RETRY_AFTER)
    }

    /// Counts the `next` request and gives the wait before it, if it is allowed.
    fn count_request(&mut self, next: &Next) -> Option<Duration> {
        let mirrors = &self.source.mirrors;
        let (asked, is_move) = match *next {
            Next::Return(asked) => (asked, true),
            Next::StartOver(_) if self.sink == Sink::Stream => return None,
            Next::Resume(_) | Next::StartOver(_) if mirrors.is_moving() => (Duration::ZERO, true),
            Next::Resume(asked) | Next::StartOver(asked) => (asked, false),
            Next::Nothing => return None,
        };
        let wait = match is_move && self.resumes.take_move() {
            true => asked,
            false => self.resumes.next(asked, jitter::sample())?,
        };
        let is_in_time = scope::allows_until(after(Instant::now(), wait));
        (self.source.may_resend && is_in_time).then_some(wait)
    }
}
