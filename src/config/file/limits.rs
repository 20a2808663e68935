//! The limits on rate, concurrency and cost.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::value::{Field, Form, Value, set, table};
use crate::limit::{Concurrency, CostLimit, Rate, RateLimit};

table!(RateLimitTable {
    requests: u32,
    per: Duration,
    adaptive: bool,
    burst: u32,
    /// This key is accepted only so that the error can point to `concurrency`.
    max_in_flight: u32,
    across_partitions: bool,
    shared: bool,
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
        if !table.max_in_flight.is_absent() {
            return Err(Error::custom("has no `max_in_flight`; set `concurrency` beside it"));
        }
        let limit = match (table.adaptive.0 == Some(true), table.requests.0, table.per.0) {
            (true, None, None) => RateLimit::adaptive(),
            (false, Some(requests), Some(period)) => RateLimit::per_period(requests, period),
            _ => {
                return Err(Error::custom(
                    "give either `requests` and `per`, or `adaptive = true`",
                ));
            }
        };
        Ok(Some(RateLimit {
            burst: table.burst.0.unwrap_or(limit.burst),
            across_partitions: table.across_partitions.0,
            shared: table.shared.0,
            ..limit
        }))
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(limit) = self else { return serializer.serialize_str("off") };
        let mut table = RateLimitTable {
            burst: set(limit.burst),
            across_partitions: Field(limit.across_partitions),
            shared: Field(limit.shared),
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
        Option::<Self>::read(deserializer)?.ok_or_else(|| Error::custom(rule))
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Some(self.clone()).write(serializer)
    }
}

table!(ConcurrencyTable { max: u32, adaptive: bool, across_partitions: bool });

impl Value for Option<Concurrency> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let table: ConcurrencyTable = match Form::deserialize(deserializer)? {
            Form::Table(table) => table,
            form if form.is_off() => return Ok(None),
            form if form.is(&["adaptive"]) => return Ok(Some(Concurrency::adaptive())),
            form => {
                let max = if let Form::Text(text) = &form { text.parse().ok() } else { None };
                let expected = r#"a whole number such as 20, "adaptive" or "off""#;
                return Ok(Some(Concurrency::fixed(max.ok_or_else(|| form.mismatch(expected))?)));
            }
        };
        let limit = match (table.adaptive.0 == Some(true), table.max.0) {
            (true, None) => Concurrency::adaptive(),
            (true, Some(max)) => Concurrency::adaptive_up_to(max),
            (false, Some(max)) => Concurrency::fixed(max),
            (false, None) => return Err(Error::custom("give `max`, `adaptive = true`, or both")),
        };
        Ok(Some(Concurrency { across_partitions: table.across_partitions.0, ..limit }))
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(limit) = self else { return serializer.serialize_str("off") };
        let table = ConcurrencyTable {
            max: set(limit.max),
            adaptive: Field(limit.is_adaptive.then_some(true)),
            across_partitions: Field(limit.across_partitions),
        };
        table.serialize(serializer)
    }
}

table!(CostLimitTable {
    units: u64,
    per: Duration,
    burst: u64,
    across_partitions: bool,
    shared: bool,
});

impl Value for Option<CostLimit> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Form::deserialize(deserializer)? {
            Form::Table(CostLimitTable { units, per, burst, across_partitions, shared }) => {
                Ok(Some(CostLimit {
                    units: units.0.ok_or_else(|| Error::missing_field("units"))?,
                    period: per.0.ok_or_else(|| Error::missing_field("per"))?,
                    burst: burst.0,
                    across_partitions: across_partitions.0,
                    shared: shared.0,
                }))
            }
            form if form.is_off() => Ok(None),
            form => Err(form.mismatch(r#"{ units = 200000, per = "1m" } or "off""#)),
        }
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(limit) = self else { return serializer.serialize_str("off") };
        let table = CostLimitTable {
            units: set(limit.units),
            per: set(limit.period),
            burst: Field(limit.burst),
            across_partitions: Field(limit.across_partitions),
            shared: Field(limit.shared),
        };
        table.serialize(serializer)
    }
}
