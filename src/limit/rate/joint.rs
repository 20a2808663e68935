//! Learning one adaptive rate in several replicas.
//!
//! Each replica learns as if it sent all requests: it counts the others' turns among its own. With
//! each round trip it tells the store how it has changed the rate, and takes the store's rate.

use tokio::time::Instant;

use super::{Pace, Pacer, Turn};
use crate::state::valkey::quota::{Answer, Bucket, JointRate, Lesson};

#[derive(Debug, Default)]
pub(crate) struct Joint {
    heard: Option<JointRate>,
    /// The last cut that the store knows of, or has been sent.
    told_cut: Option<Instant>,
}

impl Joint {
    /// What to tell the store, if the rate is adaptive.
    pub(crate) fn lesson(&mut self, pace: &Pace, pacer: &Pacer) -> Option<Lesson> {
        let adaptive = &pacer.learned.adaptive;
        let (to, is_cut) = (adaptive.rate(), adaptive.last_cut() > self.told_cut);
        self.told_cut = adaptive.last_cut();
        let from = self.heard.unwrap_or(JointRate { per_second: to, cuts: 0 });
        pace.interval.is_none().then_some(Lesson { from, to, is_cut })
    }

    /// Takes the `answer` to a `lesson`. Other replicas have had `their_turns` since the last one.
    pub(crate) fn hear(
        &mut self,
        pacer: &mut Pacer,
        (lesson, answer): (Lesson, &Answer),
        their_turns: u64,
        now: Instant,
    ) {
        let Some(joint) = answer.joint_rate else { return };
        self.heard = Some(joint);
        pacer.turns_taken = pacer.turns_taken.saturating_add(their_turns);
        let adaptive = &mut pacer.learned.adaptive;
        if adaptive.last_cut() > self.told_cut {
            // It has made a cut during the round trip, and will tell of that next.
            return adaptive.set_rate(adaptive.rate().min(joint.per_second));
        }
        adaptive.set_rate(joint.per_second + (adaptive.rate() - lesson.to).max(0.0));
        if joint.cuts > lesson.from.cuts && !lesson.is_cut {
            adaptive.follow_cut(answer.paused_for, now);
            self.told_cut = Some(now);
        }
    }
}

impl Pacer {
    /// The rate now, as a token bucket.
    pub(crate) fn bucket(&self, pace: &Pace, now: Instant) -> Bucket {
        let interval = self.interval(pace, now).as_secs_f64().max(1e-9);
        Bucket { per_second: interval.recip(), burst: pace.burst.into() }
    }
}

impl Turn {
    /// The call has waited for other replicas' turns, so a faster rate would have helped it.
    pub(crate) fn mark_held_back(&mut self) {
        self.was_held_back = true;
    }
}
