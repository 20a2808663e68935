//! Values that are tables: a breaker, a budget, a backoff and a hedge.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::scalars::Scalar;
use super::value::{Field, Form, Value, set, table};
use crate::breaker::CircuitBreaker;
use crate::budget::RetryBudget;
use crate::retry::{Backoff, Hedge, HedgeDelay, Shape};

table!(BreakerTable {
    failure_rate: f64,
    min_attempts: u32,
    min_duration: Duration,
    open_for: Duration,
    across_partitions: bool,
});

impl Value for Option<CircuitBreaker> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let table = match Form::deserialize(deserializer)? {
            Form::Table(table) => table,
            form if form.is_off() => return Ok(None),
            form if form.is(&["on", "true", "yes"]) => BreakerTable::default(),
            form => {
                return Err(form.mismatch(r#"a table such as { open_for = "5s" }, "on" or "off""#));
            }
        };
        let default = CircuitBreaker::default();
        Ok(Some(CircuitBreaker {
            failure_rate: table.failure_rate.0.unwrap_or(default.failure_rate),
            min_attempts: table.min_attempts.0.unwrap_or(default.min_attempts),
            min_duration: table.min_duration.0.unwrap_or(default.min_duration),
            open_for: table.open_for.0.unwrap_or(default.open_for),
            across_partitions: table.across_partitions.0,
            ..default
        }))
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(breaker) = self else { return serializer.serialize_str("off") };
        let table = BreakerTable {
            failure_rate: set(breaker.failure_rate),
            min_attempts: set(breaker.min_attempts),
            min_duration: set(breaker.min_duration),
            open_for: set(breaker.open_for),
            across_partitions: Field(breaker.across_partitions),
        };
        table.serialize(serializer)
    }
}

table!(BudgetTable { capacity: u32, earned_per_answer: f64 });

impl Value for RetryBudget {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Form::deserialize(deserializer)? {
            Form::Table(BudgetTable { capacity, earned_per_answer }) => Ok(Self::new(
                capacity.0.unwrap_or(RetryBudget::CAPACITY),
                earned_per_answer.0.unwrap_or(RetryBudget::EARNED_PER_ANSWER),
            )),
            form if form.is(&["unlimited"]) => Ok(Self::unlimited()),
            form => Err(form.mismatch(r#"a table such as { capacity = 30 }, or "unlimited""#)),
        }
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.capacity.is_infinite() {
            return serializer.serialize_str("unlimited");
        }
        let capacity = set(self.capacity as u32);
        let earned_per_answer = set(self.earned_per_answer);
        BudgetTable { capacity, earned_per_answer }.serialize(serializer)
    }
}

table!(BackoffTable { base: Duration, cap: Duration });

impl Value for Backoff {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Form::deserialize(deserializer)? {
            Form::Table(BackoffTable { base, cap }) => Ok(Self::exponential(
                base.0.unwrap_or(Backoff::BASE),
                cap.0.unwrap_or(Backoff::CAP),
            )),
            Form::List(waits) => Duration::from_list(waits).map(Self::schedule),
            form => Err(form.mismatch(r#"{ base = "200ms", cap = "10s" }, or a list of waits"#)),
        }
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            &Shape::Exponential { base, cap } => {
                BackoffTable { base: set(base), cap: set(cap) }.serialize(serializer)
            }
            Shape::Schedule(waits) => waits.to_vec().write(serializer),
        }
    }
}

table!(HedgeTable { after: Duration, percentile: f64, budget: f64 });

impl Value for Option<Hedge> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Form::deserialize(deserializer)? {
            Form::Table(HedgeTable { after, percentile, budget }) => {
                let hedge = match (after.0, percentile.0) {
                    (Some(delay), None) => Hedge::after(delay),
                    (None, Some(percentile)) => Hedge::percentile(percentile),
                    _ => return Err(D::Error::custom("give either `after` or `percentile`")),
                };
                Ok(Some(hedge.budget(budget.0.unwrap_or(Hedge::BUDGET))))
            }
            form if form.is_off() => Ok(None),
            form => Err(form.mismatch(r#"a table such as { after = "50ms" }, or "off""#)),
        }
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(hedge) = self else { return serializer.serialize_str("off") };
        let mut table = HedgeTable { budget: set(hedge.share), ..HedgeTable::default() };
        match hedge.delay {
            HedgeDelay::Fixed(delay) => table.after = set(delay),
            HedgeDelay::Percentile(percentile) => table.percentile = set(percentile),
        }
        table.serialize(serializer)
    }
}
