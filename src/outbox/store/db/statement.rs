//! SQL and its arguments, before either is tied to a database.

use std::time::Duration;

use bytes::Bytes;
use sqlx::{AssertSqlSafe, Encode, Executor, IntoArguments, Type};

use super::row::Columns;
use super::{Driver, Row};

/// A bound value. Even a null has a type, because PostgreSQL keeps the types of a prepared
/// statement's first run.
#[derive(Clone)]
pub(in crate::outbox) enum Arg {
    Bool(Option<bool>),
    Int(Option<i64>),
    Text(Option<String>),
    Blob(Option<Bytes>),
}

impl Arg {
    fn to_null(&self) -> Self {
        match self {
            Self::Bool(_) => Self::Bool(None),
            Self::Int(_) => Self::Int(None),
            Self::Text(_) => Self::Text(None),
            Self::Blob(_) => Self::Blob(None),
        }
    }
}

macro_rules! into_arg {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<Option<$type>> for Arg {
            fn from(value: Option<$type>) -> Self {
                Self::$variant(value.map(Into::into))
            }
        }

        impl From<$type> for Arg {
            fn from(value: $type) -> Self {
                Some(value).into()
            }
        }
    )*};
}

into_arg!(bool => Bool, u16 => Int, u32 => Int, i64 => Int, &str => Text, Bytes => Blob);

/// A duration as it is stored: whole milliseconds, rounded up so that no wait is cut short, and
/// at most a thousand years so that no sum overflows.
pub(in crate::outbox) fn millis(duration: Duration) -> i64 {
    const MOST: u128 = 1000 * 365 * 24 * 3600 * 1000;
    duration.as_nanos().div_ceil(1_000_000).min(MOST) as i64
}

pub(in crate::outbox) struct Statement {
    sql: String,
    args: Vec<Arg>,
    is_script: bool,
}

impl Statement {
    /// The most rows for one call of [`Statement::values`].
    pub(in crate::outbox) const MAX_VALUES: usize = 64;

    /// The SQL and its fragments are `'static`, so data can enter only as a bound argument.
    pub(in crate::outbox) fn new(sql: &'static str) -> Self {
        Self { sql: sql.to_owned(), args: Vec::new(), is_script: false }
    }

    /// Several statements, with no arguments and no results.
    pub(in crate::outbox) fn script(sql: &'static str) -> Self {
        Self { is_script: true, ..Self::new(sql) }
    }

    /// Replaces `placeholder` with a fragment of SQL.
    pub(in crate::outbox) fn with(mut self, placeholder: &str, fragment: &'static str) -> Self {
        self.sql = self.sql.replace(placeholder, fragment);
        self
    }

    /// Binds the next of `$1`, `$2` and so on.
    pub(in crate::outbox) fn bind(mut self, arg: impl Into<Arg>) -> Self {
        self.args.push(arg.into());
        self
    }

    /// Replaces `{values}` with a `VALUES` list of `rows`, of which there must be at least one.
    ///
    /// Rows of nulls pad the list to a power of two, so that batches of every size share a few
    /// prepared statements.
    pub(in crate::outbox) fn values<const N: usize>(
        mut self,
        rows: impl IntoIterator<Item = [Arg; N]>,
    ) -> Self {
        let mut rows = Vec::from_iter(rows);
        if let Some(nulls) = rows.first().map(|row| row.each_ref().map(Arg::to_null)) {
            rows.resize(rows.len().next_power_of_two(), nulls);
        }
        let tuples = rows.into_iter().map(|row| {
            let parameters = row.map(|arg| {
                self.args.push(arg);
                format!("${}", self.args.len())
            });
            format!("({})", parameters.join(", "))
        });
        let list = format!("VALUES {}", Vec::from_iter(tuples).join(", "));
        self.sql = self.sql.replace("{values}", &list);
        self
    }

    pub(super) async fn run<DB>(self, connection: &mut DB::Connection) -> sqlx::Result<Vec<Row>>
    where
        DB: Driver<Row: Columns, Arguments: IntoArguments<DB>>,
        for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
        for<'a> Option<bool>: Encode<'a, DB> + Type<DB>,
        for<'a> Option<i64>: Encode<'a, DB> + Type<DB>,
        for<'a> Option<String>: Encode<'a, DB> + Type<DB>,
        for<'a> Option<&'a [u8]>: Encode<'a, DB> + Type<DB>,
    {
        let this = self
            .with("{now}", DB::DIALECT.now)
            .with("{skip_locked}", DB::DIALECT.skip_locked)
            .with("{is_chosen}", DB::DIALECT.is_chosen);
        let sql = AssertSqlSafe(this.sql);
        if this.is_script {
            return connection.execute(sql).await.map(|_| Vec::new());
        }
        let bind = |query: sqlx::query::Query<'static, DB, _>, arg| match arg {
            Arg::Bool(value) => query.bind(value),
            Arg::Int(value) => query.bind(value),
            Arg::Text(value) => query.bind(value),
            Arg::Blob(value) => query.bind(value.as_deref()),
        };
        // Never `fetch_one`: on SQLite it returns the first row of a `RETURNING` clause and drops
        // the error of the commit that follows, so a full disk would go unnoticed.
        let query = this.args.into_iter().fold(sqlx::query(sql), bind);
        let rows = query.fetch_all(connection).await?;
        Ok(rows.into_iter().map(Row::new).collect())
    }
}
