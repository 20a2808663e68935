//! A token bucket whose charges can be corrected afterwards.
//!
//! It counts the units that are owed, not those that are left. Time pays the debt off, and a call
//! may go if the debt stays within the burst. A correction can push the debt beyond the burst.
//! Later calls then wait longer, so the mean rate is right however wrong the estimates are.

use std::time::Duration;

use tokio::time::Instant;

use super::Refill;
use crate::limit::forecast::Forecast;
use crate::util::time::{after, seconds};

/// How many recent calls show how far the estimates are off.
const MEMORY: f64 = 50.0;

#[derive(Clone, Debug)]
pub(crate) struct Units {
    /// The debt at the time `at`. During a pause, `at` is the end of the pause.
    debt: f64,
    at: Instant,
    /// When the debt will be zero, at the rate of the last charge.
    paid_off: Instant,
    pub(crate) paused_until: Option<Instant>,
    /// The sums of the estimated and the true costs of settled calls. Older calls weigh less.
    estimated: f64,
    actual: f64,
}

impl Units {
    pub(crate) fn new(now: Instant) -> Self {
        Self { debt: 0.0, at: now, paid_off: now, paused_until: None, estimated: 0.0, actual: 0.0 }
    }

    /// When a call of this `cost` may go, if it must wait at all.
    pub(crate) fn due(&self, refill: &Refill, cost: u64) -> Option<Instant> {
        self.due_after(refill, 0.0, cost)
    }

    pub(crate) fn take(&mut self, refill: &Refill, cost: u64, now: Instant) -> Option<u64> {
        if self.due(refill, cost) > Some(now) {
            return None;
        }
        self.correct(refill, 0, cost, now);
        Some(cost)
    }

    /// Replaces a charge of `old` units with one of `new`.
    pub(crate) fn correct(&mut self, refill: &Refill, old: u64, new: u64, now: Instant) {
        let debt = self.debt - (now - self.at).as_secs_f64() * refill.per_second;
        let debt = (debt.max(0.0) + new as f64 - old as f64).max(0.0);
        self.set(refill, debt, self.at.max(now));
    }

    /// Notes what a call really cost, for forecasts.
    pub(crate) fn record_settlement(&mut self, estimate: u64, actual: u64) {
        self.estimated += estimate as f64 - self.estimated / MEMORY;
        self.actual += actual as f64 - self.actual / MEMORY;
    }

    /// Sends nothing for `wait`, and starts again without a burst.
    pub(crate) fn pause(&mut self, refill: &Refill, wait: Duration, now: Instant) {
        let until = after(now, wait.min(refill.max_pause)).max(self.at);
        self.correct(refill, 0, 0, until);
        self.set(refill, self.debt.max(refill.burst), until);
        self.paused_until = Some(until);
    }

    /// How long a call of this cost will wait. `ahead` is the estimated cost of the calls in front.
    pub(crate) fn forecast(
        &self,
        refill: &Refill,
        ahead: u128,
        cost: u64,
        now: Instant,
    ) -> Forecast {
        let bias = if self.estimated > 0.0 { self.actual / self.estimated } else { 1.0 };
        let wait =
            |factor: f64| self.due_after(refill, ahead as f64 * factor, cost).unwrap_or(now) - now;
        // The calls in front may settle for a third of the usual, or for a quarter more.
        let margin = if self.estimated > 0.0 { 1.25 } else { 1.0 };
        Forecast { least: wait(bias.min(1.0) / 3.0), most: wait(bias * margin) }
    }

    pub(crate) fn is_holding_back(&self, now: Instant) -> bool {
        now < self.paid_off
    }

    fn due_after(&self, refill: &Refill, ahead: f64, cost: u64) -> Option<Instant> {
        let excess = self.debt + ahead + (cost as f64).min(refill.burst) - refill.burst;
        let paid = (excess > 0.0).then(|| after(self.at, seconds(excess / refill.per_second)));
        paid.max(self.paused_until)
    }

    fn set(&mut self, refill: &Refill, debt: f64, at: Instant) {
        self.debt = debt;
        self.at = at;
        self.paid_off = after(at, seconds(debt / refill.per_second));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const REFILL: Refill = Refill {
        per_second: 10.0,
        burst: 100.0,
        max_cost: 1000,
        max_pause: Duration::from_secs(60),
    };

    #[test]
    fn a_refund_saves_up_no_more_than_the_burst() {
        let start = Instant::now();
        let (mut units, now) = (Units::new(start), start + SECOND * 8);
        units.take(&REFILL, 100, start);
        units.correct(&REFILL, 100, 0, now);
        assert_eq!([100, 1].map(|cost| units.take(&REFILL, cost, now)), [Some(100), None]);
    }

    #[test]
    fn a_pause_is_bounded_and_ends_without_a_burst() {
        let now = Instant::now();
        let mut units = Units::new(now);
        units.pause(&REFILL, Duration::MAX, now);
        units.pause(&REFILL, SECOND, now);
        assert_eq!(units.due(&REFILL, 10).unwrap() - now, SECOND * 61);
    }

    #[test]
    fn time_pays_the_debt_off() {
        let now = Instant::now();
        let mut units = Units::new(now);
        assert_eq!(units.due(&REFILL, 100), None);
        units.take(&REFILL, 100, now);
        units.take(&REFILL, 30, now + SECOND * 3);
        assert_eq!([12, 13].map(|secs| units.is_holding_back(now + SECOND * secs)), [true, false]);
    }

    #[test]
    fn a_forecast_allows_for_how_wrong_the_estimates_have_been() {
        let now = Instant::now();
        for (settled, expected) in
            [(None, [100, 300]), (Some(50), [50, 187]), (Some(200), [100, 750])]
        {
            let mut units = Units::new(now);
            settled.into_iter().for_each(|actual| units.record_settlement(100, actual));
            let Forecast { least, most } = units.forecast(&REFILL, 3000, 100, now);
            assert_eq!([least.as_secs(), most.as_secs()], expected, "{settled:?}");
        }
    }

    #[test]
    fn old_settlements_fade() {
        let mut units = Units::new(Instant::now());
        (0..1000).for_each(|_| units.record_settlement(100, 200));
        assert_eq!(
            [units.estimated, units.actual].map(|sum| (sum / MEMORY).round()),
            [100.0, 200.0]
        );
    }
}
