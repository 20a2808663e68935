//! Leasing units from a token bucket in the store.
//!
//! The bucket may go into debt. A lease then starts in the future, when the debt before it is paid.
//! So busy replicas take turns, and each knows its next turn without asking again.

use std::time::Duration;

use super::store::script;
use super::{Key, Store, StoreError};
use crate::util::jitter;
use crate::util::time::{scale, seconds};

/// A lease holds no more than the units that are free, and those that arrive in this time.
pub(crate) const SLICE: Duration = Duration::from_millis(25);
/// No lease is given while the debt takes longer than this to pay. So every busy replica asks at
/// least this often, and hears of a pause.
pub(crate) const HORIZON: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bucket {
    pub(crate) per_second: f64,
    pub(crate) burst: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ask {
    pub(crate) bucket: Bucket,
    pub(crate) order: Option<Order>,
    /// Units to charge, or to give back if negative.
    pub(crate) correction: f64,
    /// This much of the burst has been used, whatever the store has counted.
    pub(crate) least_debt: f64,
    /// Stops all replicas for this long. They start again without a burst.
    pub(crate) pause: Option<Duration>,
    pub(crate) lesson: Option<Lesson>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Order {
    /// A lease has at least the units of the first call, and at most those that are wanted.
    pub(crate) need: u64,
    pub(crate) want: u64,
    /// A lease that starts later than this is of no use.
    pub(crate) patience: Duration,
}

/// How one replica has changed an adaptive rate since it last heard the joint one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Lesson {
    pub(crate) from: JointRate,
    pub(crate) to: f64,
    /// It got a 429.
    pub(crate) is_cut: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct JointRate {
    pub(crate) per_second: f64,
    /// How many times it has been cut. A change that was made before the last cut is ignored.
    pub(crate) cuts: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Answer {
    pub(crate) units: u64,
    /// When the lease starts, or would have started.
    pub(crate) wait: Duration,
    /// If there is no lease, when to ask again.
    pub(crate) again: Duration,
    pub(crate) paused_for: Duration,
    /// All units that the bucket has leased, to any replica.
    pub(crate) leased: u64,
    pub(crate) joint_rate: Option<JointRate>,
}

impl Store {
    pub(crate) async fn lease(&self, key: &Key, ask: &Ask) -> Result<Answer, StoreError> {
        let millis = |time: Duration| time.as_secs_f64() * 1e3;
        let (order, lesson) = (ask.order.unwrap_or_default(), ask.lesson.unwrap_or_default());
        // The jitter keeps the replica that is closest to the store from winning every turn.
        let horizon = scale(HORIZON, 1.0 - jitter::sample() / 5.0);
        let arguments = [
            ask.bucket.per_second / 1e3,
            ask.bucket.burst,
            order.need as f64,
            order.want as f64,
            millis(SLICE),
            millis(horizon),
            millis(order.patience),
            ask.correction,
            ask.least_debt,
            ask.pause.map_or(-1.0, millis),
            lesson.from.per_second,
            lesson.to,
            f64::from(u8::from(lesson.is_cut)),
            lesson.from.cuts as f64,
        ];
        let answer: [f64; 7] =
            self.run(script!("quota.lua"), (&["quota"], key), &arguments).await?;
        let [units, wait, again, paused_for, leased, learned, cuts] = answer;
        let time = |millis: f64| seconds(millis.max(0.0) / 1e3);
        Ok(Answer {
            // A very large number loses its last digits on the way.
            units: if units > 0.0 { order.need.max(units as u64) } else { 0 },
            wait: time(wait),
            again: time(again),
            paused_for: time(paused_for),
            leased: leased as u64,
            joint_rate: (learned > 0.0)
                .then_some(JointRate { per_second: learned, cuts: cuts as u64 }),
        })
    }
}
