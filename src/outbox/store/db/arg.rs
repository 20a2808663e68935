//! The values that are bound to a statement.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;

use crate::outbox::model::MessageId;

/// A bound value. Even a null has a type, because PostgreSQL keeps the types of a prepared
/// statement's first run.
#[derive(Clone)]
pub(crate) enum Arg {
    Bool(Option<bool>),
    Int(Option<i64>),
    Text(Option<String>),
    Blob(Option<Bytes>),
}

impl Arg {
    pub(crate) fn to_null(&self) -> Self {
        match self {
            Self::Bool(_) => Self::Bool(None),
            Self::Int(_) => Self::Int(None),
            Self::Text(_) => Self::Text(None),
            Self::Blob(_) => Self::Blob(None),
        }
    }

    /// The length of a text or a blob.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Bool(_) | Self::Int(_) => 0,
            Self::Text(text) => text.as_ref().map_or(0, String::len),
            Self::Blob(blob) => blob.as_ref().map_or(0, Bytes::len),
        }
    }
}

macro_rules! into_arg {
    ($($type:ty => $variant:ident($convert:expr);)*) => {$(
        impl From<Option<$type>> for Arg {
            fn from(value: Option<$type>) -> Self {
                Self::$variant(value.map($convert))
            }
        }

        impl From<$type> for Arg {
            fn from(value: $type) -> Self {
                Some(value).into()
            }
        }
    )*};
}

into_arg! {
    bool => Bool(bool::from);
    u16 => Int(i64::from);
    u32 => Int(i64::from);
    i64 => Int(i64::from);
    MessageId => Int(i64::from);
    Duration => Int(millis);
    SystemTime => Int(|time| millis(time.duration_since(UNIX_EPOCH).unwrap_or_default()));
    &str => Text(String::from);
    String => Text(String::from);
    Bytes => Blob(Bytes::from);
}

/// A duration as it is stored: whole milliseconds, rounded up so that no wait is cut short, and
/// at most a thousand years so that no sum overflows.
fn millis(duration: Duration) -> i64 {
    const MAX: u128 = 1000 * 365 * 24 * 3600 * 1000;
    duration.as_nanos().div_ceil(1_000_000).min(MAX) as i64
}
