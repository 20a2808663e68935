//! How one key's value is read and written, whatever the format.
//!
//! The environment gives every value as text, while a file gives numbers and booleans their own
//! types. So each scalar is first turned into text, and then parsed as its key requires.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::util::text::excerpt;

/// A type that a key can hold. It stands in for serde's traits, so that the public settings types
/// promise no format of their own.
pub(crate) trait Value: Sized {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
}

/// A key that may be absent. A key that is present must have a value: unlike `Option`, this does
/// not take a null for "absent", since `circuit_breaker:` in YAML could mean on as well as off.
pub(crate) struct Field<T>(pub(crate) Option<T>);

impl<T> Field<T> {
    pub(crate) fn is_absent(&self) -> bool {
        self.0.is_none()
    }
}

impl<T> Default for Field<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'de, T: Value> Deserialize<'de> for Field<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::read(deserializer).map(|value| Self(Some(value)))
    }
}

impl<T: Value> Serialize for Field<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(value) => value.write(serializer),
            None => serializer.serialize_none(),
        }
    }
}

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

pub(crate) use table;

pub(crate) fn set<T>(value: T) -> Field<T> {
    Field(Some(value))
}

/// The shapes that a value can have. `T` gives the keys of a table.
pub(crate) enum Form<T = IgnoredAny> {
    /// A string, a number or a boolean, without spaces around it.
    Text(String),
    List(Vec<String>),
    Table(T),
}

impl<T> Form<T> {
    /// Whether it is one of `words`, in any case.
    pub(crate) fn is(&self, words: &[&str]) -> bool {
        matches!(self, Self::Text(text) if words.iter().any(|word| text.eq_ignore_ascii_case(word)))
    }

    pub(crate) fn is_off(&self) -> bool {
        self.is(&["off", "false", "no", "none"])
    }

    /// The error for a value of the wrong form.
    pub(crate) fn mismatch<E: Error>(&self, expected: &str) -> E {
        let found = match self {
            Self::Text(text) => &format!("{:?}", excerpt(text)),
            Self::List(_) => "a list",
            Self::Table(_) => "a table",
        };
        E::custom(format_args!("expected {expected}, but found {found}"))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Form<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FormVisitor(PhantomData))
    }
}

struct FormVisitor<T>(PhantomData<T>);

macro_rules! visit_as_text {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E: Error>(self, value: $type) -> Result<Self::Value, E> {
            Ok(Form::Text(value.to_string().trim().to_owned()))
        }
    )*};
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for FormVisitor<T> {
    type Value = Form<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    visit_as_text!(visit_str: &str, visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);

    fn visit_unit<E: Error>(self) -> Result<Self::Value, E> {
        Err(E::custom("the key has no value; give it one, or leave the key out"))
    }

    fn visit_none<E: Error>(self) -> Result<Self::Value, E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element::<Form>()? {
            let Form::Text(text) = item else {
                return Err(item.mismatch("a single value in the list"));
            };
            list.push(text);
        }
        Ok(Form::List(list))
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(table)).map(Form::Table)
    }
}

/// A table whose keys the user chooses. A map would drop a repeated key, which must be an error.
pub(crate) struct Entries<T>(pub(crate) Vec<(String, T)>);

impl<T: Clone> Entries<T> {
    pub(crate) fn unless_empty<'a>(entries: impl Iterator<Item = (&'a str, &'a T)>) -> Option<Self>
    where
        T: 'a,
    {
        let entries = Vec::from_iter(entries.map(|(key, value)| (key.to_owned(), value.clone())));
        (!entries.is_empty()).then_some(Self(entries))
    }
}

impl<'de, T: Value> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de, T: Value> Visitor<'de> for Entries<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table with one key for each name")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<Self, A::Error> {
        while let Some((key, Field(value))) = table.next_entry::<String, Field<T>>()? {
            self.0.extend(value.map(|value| (key, value)));
        }
        Ok(self)
    }
}

impl<T: Value + Clone> Serialize for Entries<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, Field(Some(value.clone())))))
    }
}
