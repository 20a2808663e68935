//! What the server does with one request.

use std::time::Duration;

use super::page::{CDN, Page};
use super::random::Random;

/// The waits that a server or a hook asks for.
pub(super) const WAITS: [u64; 6] = [0, 300, 1000, 1500, 5000, 3_600_000];

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    /// If not, it acts after the upload's first chunk.
    pub(super) reads_all: bool,
    /// The handler runs once the request is read, whatever the client is told afterwards.
    pub(super) applies: bool,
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
    /// A later middleware fails with a `NotSent` that asks for this wait.
    Postpone(Duration),
    Answer(Answer),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Answer {
    pub(super) status: u16,
    pub(super) page: Page,
    pub(super) code: Option<Code>,
    pub(super) retry_after: Option<Duration>,
    pub(super) should_retry: Option<bool>,
    /// The request was applied, and this is the answer of the page that it was redirected to.
    pub(super) redirected: bool,
    pub(super) flow: Flow,
    pub(super) states_length: bool,
}

/// The API's own word for a refusal, in a header that only the user's classifier knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Code {
    Busy,
    TokenLapsed,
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
        let act = Act::Answer(Answer::plain(status));
        Self { reads_all: true, applies: status == 200, delay, act }
    }

    pub(super) fn postponed(wait: Duration) -> Self {
        Self { reads_all: true, applies: false, delay: Duration::ZERO, act: Act::Postpone(wait) }
    }

    /// A quick 503 that says not to retry.
    pub(super) fn declined() -> Self {
        let act = Act::Answer(Answer { should_retry: Some(false), ..Answer::plain(503) });
        Self { act, ..Self::answer(503, Duration::ZERO) }
    }

    pub(super) fn draw(random: &mut Random, percent_faulty: u32) -> Self {
        use Act::*;
        let delay = random.millis(&[0, 0, 10, 50, 100, 400, 2000]);
        if !random.chance(percent_faulty) {
            return Self::answer(200, delay);
        }
        if random.chance(20) {
            return Self::draw_unavailable(random);
        }
        let act = if random.chance(35) {
            let postpone = Postpone(random.millis(&WAITS));
            random.pick(&[
                FailToConnect,
                NeverConnect,
                Reset,
                Reset,
                NeverAnswer,
                FailForGood,
                postpone,
            ])
        } else {
            Answer(self::Answer::draw(random))
        };
        Self::with(random, delay, act)
    }

    /// A 503 or one of its kin, which may be a refusal or a proxy's word for a lost answer.
    pub(super) fn draw_unavailable(random: &mut Random) -> Self {
        let mut answer = Answer::plain(random.pick(&[503, 503, 408, 529]));
        answer.retry_after = random.maybe(40, |random| random.millis(&[0, 300, 1000]));
        let mut delay = random.millis(&[0, 0, 10, 2000, 8000]);
        if random.chance(45) {
            (answer.status, answer.page) = (503, Page::draw_envoy(random));
            // Nothing but the body would outweigh it, and that may not arrive.
            answer.retry_after.take_if(|_| answer.page.server() == Some(CDN));
            delay = random.millis(&[0, 0, 10, 50, 2000]);
            if random.chance(30) {
                answer.flow = random.pick(&[Flow::Trickle, Flow::Cut, Flow::Stall]);
            }
        }
        Self::with(random, delay, Act::Answer(answer))
    }

    fn with(random: &mut Random, delay: Duration, act: Act) -> Self {
        let percent_applied = match act {
            Act::FailToConnect | Act::NeverConnect | Act::Postpone(_) => 0,
            Act::Reset | Act::NeverAnswer | Act::FailForGood => 70,
            Act::Answer(answer) => answer.percent_applied(),
        };
        Self { reads_all: random.chance(75), applies: random.chance(percent_applied), delay, act }
    }

    pub(super) fn reaches_the_server(self) -> bool {
        !matches!(self.act, Act::FailToConnect | Act::NeverConnect | Act::Postpone(_))
    }
}

impl Answer {
    fn plain(status: u16) -> Self {
        Self {
            status,
            page: Page::Document,
            code: None,
            retry_after: None,
            should_retry: None,
            redirected: false,
            flow: Flow::AtOnce,
            states_length: true,
        }
    }

    fn draw(random: &mut Random) -> Self {
        let (status, code) = if random.chance(14) {
            let busy = (random.pick(&[400, 500, 503]), Some(Code::Busy));
            random.pick(&[busy, (403, Some(Code::TokenLapsed))])
        } else if random.chance(60) {
            let of_cdn = random.pick(&[520, 521, 522, 524, 527, 530]);
            let unregistered = random.pick(&[509, 512, 519, 531, 599]);
            (random.pick(&[408, 429, 429, 500, 500, 502, 503, 504, of_cdn, unregistered]), None)
        } else {
            let lasting = random.pick(&[499, 499, 501, 505, 507, 511]);
            (random.pick(&[200, 200, 400, 401, 401, 401, 401, 409, 409, lasting]), None)
        };
        let advises = !matches!(status, 200 | 401) && code.is_none();
        Self {
            code,
            retry_after: random.maybe(30, |random| random.millis(&WAITS)).filter(|_| advises),
            should_retry: random.maybe(25, |random| random.chance(60)).filter(|_| advises),
            redirected: random.chance(10),
            flow: if status == 200 || random.chance(20) {
                random.pick(&[Flow::Trickle, Flow::Cut, Flow::Stall])
            } else {
                Flow::AtOnce
            },
            states_length: random.chance(70),
            ..Self::plain(status)
        }
    }

    /// How often a server that answers like this has run the handler.
    fn percent_applied(self) -> u32 {
        match self {
            Self { redirected: true, .. } | Self { status: 200, .. } => 100,
            Self { code: Some(_), .. }
            | Self { page: Page::Envoy { forwarded: false, .. }, .. } => 0,
            Self { page: Page::Envoy { .. }, .. } => 85,
            Self { status: 408 | 499.., .. } => 70,
            _ => 0,
        }
    }

    /// Whether it is a 503 or a 408 with a sign that it is a refusal, and none against that.
    pub(super) fn shows_refusal(self) -> bool {
        let has_sign = match self.page {
            Page::Document => self.retry_after.is_some(),
            Page::Envoy { forwarded, .. } => !forwarded,
        };
        matches!(self.status, 408 | 503 | 529) && has_sign && !self.redirected
    }

    pub(super) fn breaks_off(self) -> bool {
        matches!(self.flow, Flow::Cut | Flow::Stall)
    }
}

impl Code {
    pub(super) const HEADER: &str = "x-error-code";

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Busy => "busy",
            Self::TokenLapsed => "token-lapsed",
        }
    }
}
