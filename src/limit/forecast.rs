//! How long a call will wait, as far as that can be known.

use std::time::Duration;

use super::Demand;
use crate::util::time::scale;

/// Some waiting calls, and their total cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct QueueLoad {
    pub(crate) calls: u64,
    pub(crate) cost: u128,
}

impl QueueLoad {
    pub(crate) fn add(&mut self, demand: Demand) {
        *self = self.plus(Self { calls: 1, cost: demand.cost.into() });
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, cost: self.cost + other.cost }
    }

    pub(crate) fn without(self, demand: Demand) -> Self {
        Self { calls: self.calls - 1, cost: self.cost - u128::from(demand.cost) }
    }

    /// A load of this many calls, with the same mean cost.
    pub(crate) fn resized(self, calls: u64) -> Self {
        Self { calls, cost: self.cost / u128::from(self.calls.max(1)) * u128::from(calls) }
    }
}

/// The bounds of what will be served before a call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Ahead {
    pub(crate) least: QueueLoad,
    pub(crate) most: QueueLoad,
}

impl Ahead {
    pub(crate) fn max(self, other: Self) -> Self {
        let max = |a: QueueLoad, b: QueueLoad| QueueLoad {
            calls: a.calls.max(b.calls),
            cost: a.cost.max(b.cost),
        };
        Self { least: max(self.least, other.least), most: max(self.most, other.most) }
    }
}

/// The bounds of a wait. They are equal for a fixed rate, and far apart when slots are held for
/// uneven times.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Forecast {
    pub(crate) least: Duration,
    pub(crate) most: Duration,
}

impl Forecast {
    pub(crate) fn exactly(wait: Duration) -> Self {
        Self { least: wait, most: wait }
    }

    /// The wait for two things that are both needed.
    pub(crate) fn max(self, other: Self) -> Self {
        Self { least: self.least.max(other.least), most: self.most.max(other.most) }
    }

    /// The wait to plan for, at a limit that has been holding calls back for `age`.
    ///
    /// A new queue is a burst. To refuse a call then loses work, so a call is refused only if it
    /// surely cannot fit. An old queue is overload: some calls must be refused anyway, and the
    /// limit is fully used either way. So a call joins only if it surely fits.
    pub(crate) fn to_plan_for(self, age: Duration) -> Duration {
        let doubt = self.most.saturating_sub(self.least);
        let caution = if age >= self.most { 1.0 } else { age.div_duration_f64(self.most) };
        self.least.saturating_add(scale(doubt, caution))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn caution_grows_with_the_age_of_the_queue() {
        let forecast = Forecast { least: Duration::from_secs(4), most: Duration::from_secs(8) };
        let waits = [0, 4, 8, 99].map(|age| forecast.to_plan_for(Duration::from_secs(age)));
        assert_eq!(waits.map(|wait| wait.as_secs()), [4, 6, 8, 8]);
    }

    #[test]
    fn a_call_that_needs_two_things_has_the_higher_of_each_bound() {
        let seconds = Duration::from_secs;
        let wide = Forecast { least: seconds(1), most: seconds(9) };
        assert_eq!(wide.max(Forecast::exactly(seconds(4))), Forecast { least: seconds(4), ..wide });

        let loads = [(1, 90), (5, 10), (5, 90)].map(|(calls, cost)| QueueLoad { calls, cost });
        let [costly, many, both] = loads.map(|load| Ahead { least: load, most: load });
        assert_eq!(costly.max(many), both);
    }

    #[test]
    fn a_resized_load_keeps_its_mean_cost() {
        assert_eq!(QueueLoad { calls: 4, cost: 100 }.resized(3), QueueLoad { calls: 3, cost: 75 });
    }
}
