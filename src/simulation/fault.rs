//! What the server does with one request.

use std::time::Duration;

use super::dice::Dice;

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    /// If not, it acts after the upload's first chunk.
    pub(super) reads_all: bool,
    pub(super) delay: Duration,
    pub(super) act: Act,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Act {
    FailToConnect,
    NeverConnect,
    Reset,
    NeverAnswer,
    /// The error of a later middleware.
    FailForGood,
    Answer(Answer),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Answer {
    pub(super) status: u16,
    pub(super) retry_after: Option<Duration>,
    pub(super) should_retry: Option<bool>,
    /// The request was applied, and this is the answer of the page that it was redirected to.
    pub(super) redirected: bool,
    pub(super) flow: Flow,
    pub(super) states_length: bool,
}

/// How a response's body arrives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flow {
    AtOnce,
    /// Longer in all than the shortest read timeout, but never silent for that long.
    Trickle,
    Cut,
    Stall,
}

impl Step {
    pub(super) fn answer(status: u16, delay: Duration) -> Self {
        let answer = Answer {
            status,
            retry_after: None,
            should_retry: None,
            redirected: false,
            flow: Flow::AtOnce,
            states_length: true,
        };
        Self { reads_all: true, delay, act: Act::Answer(answer) }
    }

    pub(super) fn draw(dice: &mut Dice, percent_faulty: u32) -> Self {
        use Act::*;
        let delay = dice.millis(&[0, 0, 10, 50, 100, 400, 2000]);
        if !dice.chance(percent_faulty) {
            return Self::answer(200, delay);
        }
        let act = if dice.chance(30) {
            dice.pick(&[FailToConnect, NeverConnect, Reset, Reset, NeverAnswer, FailForGood])
        } else {
            Answer(self::Answer::draw(dice))
        };
        Self { reads_all: dice.chance(75), delay, act }
    }
}

impl Answer {
    fn draw(dice: &mut Dice) -> Self {
        let status = if dice.chance(65) {
            dice.pick(&[408, 429, 429, 500, 500, 502, 503, 503, 504])
        } else {
            dice.pick(&[200, 200, 400, 401, 401, 401, 401, 409, 409, 501])
        };
        let advises = !matches!(status, 200 | 401);
        let waits = [0, 300, 1000, 1500, 5000, 3_600_000];
        Self {
            status,
            retry_after: dice.maybe(30, |dice| dice.millis(&waits)).filter(|_| advises),
            should_retry: dice.maybe(25, |dice| dice.chance(60)).filter(|_| advises),
            redirected: dice.chance(10),
            flow: if status == 200 || dice.chance(20) {
                dice.pick(&[Flow::Trickle, Flow::Cut, Flow::Stall])
            } else {
                Flow::AtOnce
            },
            states_length: dice.chance(70),
        }
    }

    pub(super) fn breaks_off(self) -> bool {
        matches!(self.flow, Flow::Cut | Flow::Stall)
    }
}
