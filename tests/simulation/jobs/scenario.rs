//! One job, drawn from a seed.

use std::time::Duration;

use crate::ms;
use crate::random::Random;

pub(super) const CALLS: usize = 500;

#[derive(Debug)]
pub(super) struct Scenario {
    pub(super) at_a_time: usize,
    /// Every second call is made in the body of a loop over the others, which are not polled then.
    pub(super) calls_in_body: bool,
    pub(super) round_trip: Duration,
    pub(super) trouble: Trouble,
    pub(super) max_attempts: u32,
    /// The user's own wait before each retry.
    pub(super) backoff: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Trouble {
    Restart {
        fault: Fault,
        begins: Duration,
        lasts: Duration,
    },
    Outage(Fault),
    /// 50 a second: in fixed windows, or evenly with a burst of 20.
    Quota {
        has_windows: bool,
        has_retry_after: bool,
    },
    /// Every third call always gets this status.
    BadUrl(u16),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    /// The calls are POSTs without a key then.
    Refused,
    Closed,
    Status(u16),
}

impl Scenario {
    pub(super) fn draw(seed: u64) -> Self {
        use Fault::{Closed, Refused, Status};
        let random = &mut Random::new(seed);
        let fault = random.pick(&[Refused, Closed, Status(502), Status(503), Status(504)]);
        let restart = Trouble::Restart {
            fault,
            begins: random.millis(&[0, 5]),
            lasts: random.millis(&[500, 1000, 2000, 4000, 4900]),
        };
        let quota =
            Trouble::Quota { has_windows: random.chance(50), has_retry_after: random.chance(50) };
        let bad_url = Trouble::BadUrl(random.pick(&[429, 500, 503]));
        Self {
            at_a_time: random.pick(&[1, 2, 3, 10, 50, 200]),
            calls_in_body: random.chance(15),
            round_trip: random.millis(&[2, 20, 35, 100]),
            trouble: random.pick(&[
                restart,
                restart,
                quota,
                quota,
                Trouble::Outage(fault),
                bad_url,
            ]),
            max_attempts: random.pick(&[3, 3, 3, 4]),
            backoff: random.maybe(25, |random| random.pick(&[ms(10), ms(1000), ms(3000)])),
        }
    }
}
