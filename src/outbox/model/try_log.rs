//! The log of a message's tries.
//!
//! It is one column of the message's row, with a line for each try. So it costs no statement of its
//! own, and a purge deletes it with the message.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::StatusCode;

use crate::report::Effect;

const MAX_LOGGED: usize = 100;

const EFFECTS: [(Effect, &str); 3] =
    [(Effect::None, "no"), (Effect::Unlikely, "unlikely"), (Effect::Possible, "maybe")];

/// One try of a message, from [`Record::try_log`](crate::outbox::Record::try_log).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Try {
    pub(crate) number: u32,
    pub(crate) started_at: SystemTime,
    pub(crate) duration: Duration,
    pub(crate) effect: Effect,
    pub(crate) result: Result<StatusCode, String>,
}

impl Try {
    /// Its place among the message's tries, from 1. The count starts again after a requeue.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// When the request was sent, by the database's clock.
    pub fn started_at(&self) -> SystemTime {
        self.started_at
    }

    /// How long it took. If its worker died, this is the time until the lease expired.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// The response's status, if a response came.
    pub fn status(&self) -> Option<StatusCode> {
        self.result.as_ref().ok().copied()
    }

    /// What went wrong if none came, as in
    /// [`Record::last_error`](crate::outbox::Record::last_error).
    pub fn error(&self) -> Option<&str> {
        self.result.as_ref().err().map(String::as_str)
    }

    /// Whether the server may have acted on this try.
    pub fn may_have_acted(&self) -> bool {
        self.effect == Effect::Possible
    }

    fn parse(line: &str) -> Option<Self> {
        let [number, started_at, duration, effect, result] =
            Vec::from_iter(line.split(' ')).try_into().ok()?;
        let millis = |text: &str| text.parse().ok().map(Duration::from_millis);
        Some(Self {
            number: number.parse().ok()?,
            started_at: UNIX_EPOCH.checked_add(millis(started_at)?)?,
            duration: millis(duration)?,
            effect: EFFECTS.into_iter().find(|(_, name)| *name == effect)?.0,
            result: result.parse().map_err(|_| result.to_owned()),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct TryLog(pub(crate) Vec<Try>);

impl TryLog {
    pub(crate) fn push(&mut self, tried: Try) {
        self.0.push(tried);
        self.0.drain(..self.0.len().saturating_sub(MAX_LOGGED));
    }

    /// Returns the strongest effect among the latest `tries`. Returns `None` if the log lacks some
    /// of them, as it does for tries that were made under format 1.
    pub(crate) fn effect_of_last(&self, tries: u32) -> Option<Effect> {
        let (mut logged, mut effect) = (self.0.iter().rev(), Effect::None);
        for number in (1..=tries).rev() {
            effect = effect.max(logged.next().filter(|tried| tried.number == number)?.effect);
        }
        Some(effect)
    }

    /// A line that cannot be read is left out, so that it does not fail its message.
    pub(crate) fn parse(text: &str) -> Self {
        let mut log = Self::default();
        text.lines().filter_map(Try::parse).for_each(|tried| log.push(tried));
        log
    }
}

impl fmt::Display for TryLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Try { number, started_at, duration, effect, result } in &self.0 {
            let started_at = started_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
            let result = result.as_ref().map_or_else(String::as_str, StatusCode::as_str);
            let duration = duration.as_millis();
            let (_, effect) = EFFECTS[*effect as usize];
            writeln!(f, "{number} {started_at} {duration} {effect} {result}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "1 1700000000000 35 unlikely 503\n2 1700000001000 9 no connect\n";

    #[test]
    fn the_text_comes_back_as_it_was_and_damaged_lines_are_left_out() {
        assert_eq!(TryLog::parse(&format!("1 2\n{TEXT}3 x 0 no 200\n")).to_string(), TEXT);
    }

    #[test]
    fn only_the_latest_tries_are_kept() {
        let log = TryLog::parse(&format!("9 0 0 no 404\n{}", TEXT.repeat(MAX_LOGGED / 2)));
        assert_eq!(log.to_string(), TEXT.repeat(MAX_LOGGED / 2));
    }

    #[test]
    fn the_effect_is_known_only_if_every_try_is_logged() {
        let effects = [0, 2, 3].map(|tries| TryLog::parse(TEXT).effect_of_last(tries));
        assert_eq!(effects, [Some(Effect::None), Some(Effect::Unlikely), None]);
    }
}
