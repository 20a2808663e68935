//! Values that are tables: a rate limit, a breaker, a budget, a backoff and a hedge.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::scalars::Scalar;
use super::value::{Field, Form, Value};
use crate::breaker::CircuitBreaker;
use crate::config::defaults;
use crate::limit::{Rate, RateLimit};
use crate::retry::{Backoff, Hedge, RetryBudget, Shape};

/// Declares a table in which every key is optional, and no other key is allowed.
macro_rules! table {
    ($name:ident { $($(#[$attribute:meta])* $key:ident: $type:ty),* $(,)? }) => {
        #[derive(Default, Deserialize, Serialize)]
        #[serde(default, deny_unknown_fields)]
        struct $name {
            $($(#[$attribute])* #[serde(skip_serializing_if = "Field::is_absent")] $key: Field<$type>,)*
        }
    };
}

fn set<T>(value: T) -> Field<T> {
    Field(Some(value))
}

table!(RateLimitTable {
    requests: u32,
    #[serde(alias = "period")]
    per: Duration,
    adaptive: bool,
    burst: u32,
    max_in_flight: u32,
    across_partitions: bool,
});

impl Value for Option<RateLimit> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let table: RateLimitTable = match Form::deserialize(deserializer)? {
            Form::Table(table) => table,
            form if form.is_off() => return Ok(None),
            form if form.is(&["adaptive"]) => return Ok(Some(RateLimit::adaptive())),
            form => {
                return Err(form.mismatch(r#"{ requests = 20, per = "1s" }, "adaptive" or "off""#));
            }
        };
        let limit = match (table.adaptive.0 == Some(true), table.requests.0, table.per.0) {
            (true, None, None) => RateLimit::adaptive(),
            (false, Some(requests), Some(period)) => RateLimit::per_period(requests, period),
            _ => {
                return Err(D::Error::custom(
                    "give either `requests` and `per`, or `adaptive = true`",
                ));
            }
        };
        Ok(Some(RateLimit {
            burst: table.burst.0.unwrap_or(limit.burst),
            max_in_flight: table.max_in_flight.0,
            across_partitions: table.across_partitions.0,
            ..limit
        }))
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(limit) = self else { return serializer.serialize_str("off") };
        let mut table = RateLimitTable {
            burst: set(limit.burst),
            max_in_flight: Field(limit.max_in_flight),
            across_partitions: Field(limit.across_partitions),
            ..RateLimitTable::default()
        };
        match limit.rate {
            Rate::Fixed { requests, period } => {
                (table.requests, table.per) = (set(requests), set(period))
            }
            Rate::Adaptive => table.adaptive = set(true),
        }
        table.serialize(serializer)
    }
}

/// An entry of `rate_limit_for`, which cannot be turned off.
impl Value for RateLimit {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let rule =
            "an origin's limit cannot be off; name an API for the origin, and turn it off there";
        Option::<Self>::read(deserializer)?.ok_or_else(|| D::Error::custom(rule))
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Some(self.clone()).write(serializer)
    }
}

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
                capacity.0.unwrap_or(defaults::BUDGET_CAPACITY),
                earned_per_answer.0.unwrap_or(defaults::BUDGET_EARNED_PER_ANSWER),
            )),
            form if form.is(&["unlimited"]) => Ok(Self::unlimited()),
            form => Err(form.mismatch(r#"a table such as { capacity = 30 }, or "unlimited""#)),
        }
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.capacity.is_infinite() {
            return serializer.serialize_str("unlimited");
        }
        let (capacity, earned_per_answer) =
            (set(self.capacity as u32), set(self.earned_per_answer));
        BudgetTable { capacity, earned_per_answer }.serialize(serializer)
    }
}

table!(BackoffTable { base: Duration, cap: Duration });

impl Value for Backoff {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Form::deserialize(deserializer)? {
            Form::Table(BackoffTable { base, cap }) => Ok(Self::exponential(
                base.0.unwrap_or(defaults::BACKOFF_BASE),
                cap.0.unwrap_or(defaults::BACKOFF_CAP),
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

table!(HedgeTable { after: Duration, budget: f64 });

impl Value for Option<Hedge> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Form::deserialize(deserializer)? {
            Form::Table(HedgeTable { after, budget }) => {
                let hedge = Hedge::after(after.0.ok_or_else(|| D::Error::missing_field("after"))?);
                Ok(Some(hedge.budget(budget.0.unwrap_or(defaults::HEDGE_BUDGET))))
            }
            form if form.is_off() => Ok(None),
            form => Err(form.mismatch(r#"a table such as { after = "50ms" }, or "off""#)),
        }
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(hedge) = self else { return serializer.serialize_str("off") };
        HedgeTable { after: set(hedge.delay), budget: set(hedge.share) }.serialize(serializer)
    }
}
