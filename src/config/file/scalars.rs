//! Values that are one piece of text, and lists of them.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, Method};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::value::{Form, Value};
use crate::balance::Balance;
use crate::config::api::BaseUrl;
use crate::config::pattern::Pattern;
use crate::idempotency::{Repeat, method};
use crate::util::origin::Origin;
use crate::util::time::{FOREVER, parse_duration};

pub(crate) trait Scalar: Sized {
    /// What an error says that the text should have been.
    const EXPECTED: &str;

    fn parse(text: &str) -> Option<Self>;
    fn output(&self) -> impl Serialize;

    fn from_form<E: Error>(form: &Form) -> Result<Self, E> {
        let parsed = if let Form::Text(text) = form { Self::parse(text) } else { None };
        parsed.ok_or_else(|| form.mismatch(Self::EXPECTED))
    }

    fn from_list<E: Error>(items: impl IntoIterator<Item = String>) -> Result<Vec<Self>, E> {
        items.into_iter().map(|item| Self::from_form(&Form::Text(item))).collect()
    }
}

impl<T: Scalar> Value for T {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::from_form(&Form::deserialize(deserializer)?)
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.output().serialize(serializer)
    }
}

/// A list may also be text with commas, since the environment has no lists. Empty text is refused,
/// since it is what a variable that was never set becomes.
impl<T: Scalar> Value for Vec<T> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match <Form>::deserialize(deserializer)? {
            Form::List(items) => T::from_list(items),
            off if off.is_off() => Ok(Vec::new()),
            Form::Text(text) if text.is_empty() => Err(D::Error::custom(
                "the text is empty; leave the key out, or write \"none\" for an empty list",
            )),
            Form::Text(text) => {
                T::from_list(text.split_terminator(',').map(|item| item.trim().into()))
            }
            table => Err(table.mismatch("a list")),
        }
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(Scalar::output))
    }
}

macro_rules! scalars {
    ($($type:ty: $expected:literal, |$text:ident| $parse:expr, |$value:ident| $output:expr;)*) => {$(
        impl Scalar for $type {
            const EXPECTED: &str = $expected;

            fn parse($text: &str) -> Option<Self> {
                $parse
            }

            fn output(&self) -> impl Serialize {
                let $value = self;
                $output
            }
        }
    )*};
}

// A bad URL, origin or pattern is accepted here. Validation reports it without its secrets, where a
// format's own error would quote the whole line.
scalars! {
    u32: "a whole number from 0 to 4294967295", |text| text.parse().ok(), |number| number;
    u64: "a whole number such as 1000", |text| text.parse().ok(), |number| number;
    usize: "a whole number such as 1000", |text| text.parse().ok(), |number| number;
    f64: "a number such as 0.5", |text| text.parse().ok(), |number| number;
    bool: "true or false", |text| boolean(text), |flag| flag;
    Duration: "a duration with a unit, such as \"500ms\", \"1.5s\" or \"2 min\"",
        |text| parse_duration(text), |duration| duration_text(*duration);
    Option<Duration>: "a duration with a unit, such as \"30s\", or \"off\"",
        |text| if <Form>::Text(text.into()).is_off() { Some(None) } else { parse_duration(text).map(Some) },
        |duration| duration.map_or("off".into(), duration_text);
    Repeat: "\"never\", \"if_idempotent\", \"if_rejected\" or \"always\"",
        |text| repeat(text), |repeat| repeat.as_str();
    Balance: "\"ordered\" or \"latency\"", |text| balance(text), |balance| match balance {
        Balance::Ordered => "ordered",
        Balance::Latency => "latency",
    };
    Method: "a method such as \"POST\" (leave `methods` out to match all)",
        |text| method(text), |method| method.as_str();
    HeaderName: "the name of a header", |text| text.parse().ok(), |name| name.as_str();
    Arc<str>: "a name", |text| Some(text.into()), |name| &**name;
    Origin: "an origin", |text| Some(text.into()), |origin| origin.as_str();
    Pattern: "a path pattern", |text| Some(text.into()), |pattern| &*pattern.text;
    BaseUrl: "a URL", |text| Some(text.into()), |base| match base {
        BaseUrl::Valid(url) => url.as_str(),
        BaseUrl::Invalid(text) => text,
    };
}

fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

fn balance(text: &str) -> Option<Balance> {
    match text.to_ascii_lowercase().as_str() {
        "ordered" => Some(Balance::Ordered),
        "latency" => Some(Balance::Latency),
        _ => None,
    }
}

/// Almost any word is a valid method, so a typing error would give a route that never matches.
/// A file can therefore name only the methods that IANA lists, and two that are in wide use.
fn method(text: &str) -> Option<Method> {
    let mut known = method::registered().chain(["LIST", "PURGE"]);
    known.find(|known| known.eq_ignore_ascii_case(text))?.parse().ok()
}

/// Caps the duration at `FOREVER`. A longer one has the same effect, and could not be read back.
fn duration_text(duration: Duration) -> String {
    humantime::format_duration(duration.min(FOREVER)).to_string()
}

/// Takes the name in a file and the name in Rust: `if_rejected` and `IfRejected`.
fn repeat(text: &str) -> Option<Repeat> {
    let letters = |name: &str| name.replace(['_', '-', ' '], "").to_ascii_lowercase();
    Repeat::ALL.into_iter().find(|repeat| letters(repeat.as_str()) == letters(text))
}

/// A label, which cannot be turned off.
impl Value for Option<Arc<str>> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::read(deserializer).map(Some)
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_deref().unwrap_or_default())
    }
}
