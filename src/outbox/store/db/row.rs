//! A row of a result, from either database.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use http::StatusCode;

use crate::outbox::error::Error;
use crate::outbox::model::{Failure, MessageId, OrderingKey, Reason, Status, TryLog};

pub(crate) struct Row(Box<dyn Columns>);

impl Row {
    pub(crate) fn new(row: impl Columns) -> Self {
        Self(Box::new(row))
    }

    /// Reads a column that is not null.
    pub(crate) fn get<T: Decode>(&self, column: &str) -> Result<T, Error> {
        self.optional(column)?.ok_or_else(|| Error::damaged(column))
    }

    pub(crate) fn optional<T: Decode>(&self, column: &str) -> Result<Option<T>, Error> {
        T::decode(self, column)
    }

    pub(crate) fn column<T: Decode>(rows: &[Self], column: &str) -> Result<Vec<T>, Error> {
        rows.iter().map(|row| row.get(column)).collect()
    }
}

/// A type that a column can be read as.
///
/// Whatever the schema allows in a column can be read, with numbers clamped and text repaired, so
/// that one damaged row fails neither a batch nor a listing.
pub(crate) trait Decode: Sized {
    fn decode(row: &Row, column: &str) -> Result<Option<Self>, Error>;
}

macro_rules! decode {
    ($($type:ty: $read:ident => $convert:expr;)*) => {$(
        impl Decode for $type {
            fn decode(row: &Row, column: &str) -> Result<Option<Self>, Error> {
                Ok(row.0.$read(column).map_err(Error::database)?.and_then($convert))
            }
        }
    )*};
}

decode! {
    bool: bool => Some;
    i64: int => Some;
    u32: int => |n| Some(n.clamp(0, u32::MAX.into()) as u32);
    u64: int => |n| Some(n.max(0) as u64);
    MessageId: int => |id| Some(id.into());
    StatusCode: int => |code| Self::from_u16(code.try_into().ok()?).ok();
    Duration: int => |ms| Some(Self::from_millis(ms.max(0) as u64));
    SystemTime: int => |ms| Some(UNIX_EPOCH + Duration::from_millis(ms.clamp(0, YEAR_9999) as u64));
    Bytes: bytes => |blob| Some(Self::copy_from_slice(blob));
    String: bytes => |text| Some(String::from_utf8_lossy(text).into());
    TryLog: bytes => |text| Some(Self::parse(&String::from_utf8_lossy(text)));
    OrderingKey: bytes => |key| Some(Self(Bytes::copy_from_slice(key)));
    Reason: bytes => |name| Self::ALL.into_iter().find(|known| known.as_str().as_bytes() == name);
    Status: bytes => Self::from_name;
    Failure: bytes => |name| Some(Self::from_name(name).unwrap_or(Self::Damaged));
}

/// In milliseconds since 1970: a time that `SystemTime` can hold on every platform.
const YEAR_9999: i64 = 253_370_764_800_000;

pub(crate) trait Columns: Send + Sync + 'static {
    fn bool(&self, column: &str) -> sqlx::Result<Option<bool>>;
    fn int(&self, column: &str) -> sqlx::Result<Option<i64>>;
    /// Reads text as well as blobs.
    fn bytes(&self, column: &str) -> sqlx::Result<Option<&[u8]>>;
}

impl<R: sqlx::Row> Columns for R
where
    for<'a> &'a str: sqlx::ColumnIndex<R>,
    for<'a> bool: sqlx::Decode<'a, R::Database> + sqlx::Type<R::Database>,
    for<'a> i64: sqlx::Decode<'a, R::Database> + sqlx::Type<R::Database>,
    for<'a> &'a [u8]: sqlx::Decode<'a, R::Database>,
{
    fn bool(&self, column: &str) -> sqlx::Result<Option<bool>> {
        self.try_get(column)
    }

    fn int(&self, column: &str) -> sqlx::Result<Option<i64>> {
        self.try_get(column)
    }

    fn bytes(&self, column: &str) -> sqlx::Result<Option<&[u8]>> {
        self.try_get_unchecked(column)
    }
}
