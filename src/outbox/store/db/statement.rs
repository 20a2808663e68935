//! SQL and its arguments, before either is tied to a database.

use std::fmt::Write;
use std::mem;

use super::{Arg, Dialect};

/// A batch of rows ends once it has this many bytes.
const MAX_BATCH_BYTES: usize = 16 * 1024 * 1024;

/// The most parameters in one run of a bulk statement without arrays. SQLite finds each parameter
/// by a linear search, so longer statements are slower.
const BULK_PARAMETERS: usize = 320;

/// The expressions in the index of due messages. A statement must spell them alike to use it.
const INDEXED: [(&str, &str); 3] = [
    ("queue", "coalesce(queue, 'default') {bytewise}"),
    ("origin", "substr(lane, 1, 512)"),
    ("partition", "coalesce(partition_name, '') {bytewise}"),
];

/// SQL with placeholders in braces. The SQL and its fragments are `'static`, so data can enter only
/// as a bound argument.
#[derive(Default)]
pub(crate) struct Statement {
    sql: &'static str,
    fragments: Vec<(&'static str, &'static str)>,
    args: Vec<Arg>,
    /// For `{conditions}`, each with the number of its argument.
    conditions: Vec<(&'static str, usize)>,
    /// For `{values}`.
    rows: Option<Vec<Vec<Arg>>>,
    is_bulk: bool,
}

/// A statement in the form that one database runs.
pub(crate) struct Query {
    pub(crate) sql: String,
    pub(crate) args: Vec<Arg>,
    /// Rows whose columns are bound as arrays, after `args`.
    pub(crate) rows: Vec<Vec<Arg>>,
}

impl Statement {
    /// The most rows in one batch. The cost of joining them to their messages grows with its
    /// square.
    pub(crate) const BATCH: usize = 64;

    pub(crate) fn new(sql: &'static str) -> Self {
        Self { sql, ..Self::default() }
    }

    /// Replaces the placeholder `name` with a fragment of SQL, which may have placeholders too.
    pub(crate) fn with(mut self, name: &'static str, fragment: &'static str) -> Self {
        self.fragments.push((name, fragment));
        self
    }

    /// Binds the next of `$1`, `$2` and so on.
    pub(crate) fn bind(mut self, arg: impl Into<Arg>) -> Self {
        self.args.push(arg.into());
        self
    }

    /// Adds `condition` and a parameter for `arg` to `{conditions}`, if there is an `arg`. Call it
    /// after every [`bind`](Self::bind).
    pub(crate) fn and(mut self, condition: &'static str, arg: Option<impl Into<Arg>>) -> Self {
        if let Some(arg) = arg {
            self.args.push(arg.into());
            self.conditions.push((condition, self.args.len()));
        }
        self
    }

    /// Replaces `{values}` with a query that yields `rows`, and maybe some rows of nulls.
    ///
    /// The statement runs once for each [`BATCH`](Self::BATCH) of rows, so not at all for none.
    pub(crate) fn values<const N: usize>(
        mut self,
        rows: impl IntoIterator<Item = [Arg; N]>,
    ) -> Self {
        self.rows = Some(rows.into_iter().map(Vec::from).collect());
        self
    }

    /// Makes each batch as large as suits the database.
    pub(crate) fn in_bulk(mut self) -> Self {
        self.is_bulk = true;
        self
    }

    pub(crate) fn has_no_rows(&self) -> bool {
        self.rows.as_ref().is_some_and(Vec::is_empty)
    }

    pub(crate) fn into_queries(mut self, dialect: &Dialect) -> Vec<Query> {
        let Some(rows) = self.rows.take() else {
            let sql = self.expand(dialect, "");
            return vec![Query { sql, args: self.args, rows: Vec::new() }];
        };
        let batch_size = match (self.is_bulk, dialect.has_arrays) {
            (true, true) => 1000,
            (true, false) => (BULK_PARAMETERS / rows.first().map_or(1, Vec::len)).min(Self::BATCH),
            (false, _) => Self::BATCH,
        };
        let mut queries = Vec::new();
        let mut batch = Vec::new();
        let mut bytes = 0;
        for row in rows {
            bytes += row.iter().map(Arg::bytes).sum::<usize>();
            batch.push(row);
            if batch.len() == batch_size || bytes >= MAX_BATCH_BYTES {
                queries.push(self.for_rows(dialect, mem::take(&mut batch)));
                bytes = 0;
            }
        }
        queries.extend((!batch.is_empty()).then(|| self.for_rows(dialect, batch)));
        queries
    }

    /// Batches of every size share a few prepared statements: they use arrays if the database has
    /// them. Otherwise rows of nulls pad the list to a power of two.
    fn for_rows(&self, dialect: &Dialect, mut rows: Vec<Vec<Arg>>) -> Query {
        let (mut args, width) = (self.args.clone(), rows[0].len());
        let parameters = |after: usize| {
            Vec::from_iter((1..=width).map(|n| format!("${}", after + n))).join(", ")
        };
        let values = if dialect.has_arrays && rows.len() > 1 {
            format!("SELECT * FROM unnest({})", parameters(args.len()))
        } else {
            let nulls = rows[0].iter().map(Arg::to_null).collect();
            rows.resize(rows.len().next_power_of_two(), nulls);
            let tuples = rows.drain(..).map(|row| {
                args.extend(row);
                format!("({})", parameters(args.len() - width))
            });
            format!("VALUES {}", Vec::from_iter(tuples).join(", "))
        };
        Query { sql: self.expand(dialect, &values), args, rows }
    }

    fn expand(&self, dialect: &Dialect, values: &str) -> String {
        let mut sql = String::with_capacity(2 * self.sql.len() + values.len());
        self.expand_into(&mut sql, self.sql, dialect, values);
        sql
    }

    fn expand_into(&self, sql: &mut String, text: &str, dialect: &Dialect, values: &str) {
        // Every second piece is the name of a placeholder.
        for (n, piece) in text.split(['{', '}']).enumerate() {
            match piece {
                _ if n % 2 == 0 => sql.push_str(piece),
                "values" => sql.push_str(values),
                "conditions" => {
                    sql.push_str("TRUE");
                    for (condition, parameter) in &self.conditions {
                        sql.push_str(" AND ");
                        self.expand_into(sql, condition, dialect, values);
                        let _ = write!(sql, " ${parameter}");
                    }
                }
                name => {
                    let mut known = self.fragments.iter().chain(dialect.fragments).chain(&INDEXED);
                    let (_, fragment) =
                        known.find(|(key, _)| *key == name).expect("a known placeholder");
                    self.expand_into(sql, fragment, dialect, values);
                }
            }
        }
    }
}
