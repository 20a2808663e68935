//! The outbox's error type.

use std::borrow::Cow;
use std::fmt;

const LOCKED: &str = "the database is locked";

/// Why an operation on the outbox failed.
///
/// `Display` and `Debug` name the cause and are safe to log. The database's own message may quote
/// stored data, so it is only in [`source`](std::error::Error::source).
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
    source: Option<Box<sqlx::Error>>,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, an argument, the database URL or the linked version of SQLite cannot be used.
    Config,
    /// The message is not valid, and was not stored.
    InvalidMessage,
    /// The database failed or could not be reached. If the connection broke or timed out, the write
    /// may still have been applied.
    Database,
    /// A newer release has migrated the database. Nothing was changed.
    NewerFormat,
    /// A stored value cannot be read.
    Damaged,
    /// No message has that id.
    NotFound,
    /// The operation does not apply to a message with this status.
    WrongStatus,
    /// One of the outbox's tasks panicked, or its runtime shut down.
    Interrupted,
    /// The message was not stored, since a message that has failed holds its
    /// [`dedupe_key`](crate::outbox::Message::dedupe_key). Requeue or purge that one.
    DuplicateOfFailed,
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    pub(crate) fn config(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, reason.to_string())
    }

    pub(crate) fn invalid(reason: impl fmt::Display) -> Self {
        let message = format!("the message was not stored: {reason}");
        Self::new(ErrorKind::InvalidMessage, message)
    }

    pub(crate) fn damaged(column: &str) -> Self {
        let message = format!("the stored `{column}` is damaged");
        Self::new(ErrorKind::Damaged, message)
    }

    pub(crate) fn interrupted() -> Self {
        Self::new(ErrorKind::Interrupted, "an outbox task panicked, or its runtime shut down")
    }

    pub(crate) fn database(error: sqlx::Error) -> Self {
        let kind = match error {
            sqlx::Error::Configuration(_) => ErrorKind::Config,
            _ => ErrorKind::Database,
        };
        Self { kind, message: describe(&error), source: Some(Box::new(error)) }
    }

    /// Whether the database rolled the work back because of another transaction, so that it can be
    /// run again at once.
    pub(crate) fn is_conflict(&self) -> bool {
        self.code().is_some_and(|code| matches!(&*code, "40001" | "40P01"))
    }

    /// Whether PostgreSQL refused to write, as a standby does.
    pub(crate) fn is_read_only(&self) -> bool {
        self.code().is_some_and(|code| code == "25006")
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.code().is_some_and(|code| describe_code(&code) == LOCKED)
    }

    fn code(&self) -> Option<Cow<'_, str>> {
        self.source.as_deref()?.as_database_error()?.code()
    }

    /// Adds context or advice to the message.
    pub(crate) fn explained(mut self, explanation: &str) -> Self {
        self.message = format!("{}; {explanation}", self.message).into();
        self
    }

    /// Whether the error may be temporary, so that a worker should wait and try again.
    pub(crate) fn is_transient(&self) -> bool {
        self.kind == ErrorKind::Database
            && !matches!(self.source.as_deref(), Some(sqlx::Error::PoolClosed))
    }
}

fn describe(error: &sqlx::Error) -> Cow<'static, str> {
    match error {
        sqlx::Error::Database(error) => {
            let code = error.code().unwrap_or_default();
            format!("{} (code {code})", describe_code(&code)).into()
        }
        sqlx::Error::Io(error) => {
            format!("the connection to the database failed: {}", error.kind()).into()
        }
        sqlx::Error::Configuration(_) => "the database URL is not valid".into(),
        sqlx::Error::Tls(_) => "TLS to the database failed; it needs a TLS feature of sqlx".into(),
        sqlx::Error::PoolTimedOut => "the database is unreachable, or its pool exhausted".into(),
        sqlx::Error::PoolClosed => "the database pool has been closed".into(),
        _ => "the database driver failed".into(),
    }
}

/// PostgreSQL's codes have five characters. SQLite's are shorter numbers, with the class in the
/// low byte.
fn describe_code(code: &str) -> &'static str {
    let sqlite = code.parse::<u16>().ok().filter(|_| code.len() < 5);
    match (sqlite.map(|code| code & 0xff), code) {
        (Some(5 | 6), _) | (_, "55P03" | "40P01") => LOCKED,
        (Some(8), _) | (_, "25006") => "the database is read-only",
        (Some(10), _) | (_, "58030") => "the database could not read or write its disk",
        (Some(11 | 26), _) | (_, "XX001" | "XX002") => "the file is corrupt or not a database",
        (Some(13), _) | (_, "53100") => "the database or its disk is full",
        (Some(14), _) => {
            "the database file cannot be opened; check the path, and its directory must exist"
        }
        (_, "26000" | "42P05" | "08P01") => {
            "the server refused the connection or lost track of a prepared statement; \
             behind PgBouncer, open the outbox with `OutboxBuilder::pgbouncer`"
        }
        (_, "28000" | "28P01") => "the database refused the user or the password",
        (_, "3D000") => "the database does not exist",
        (_, "40001") => "the transaction conflicts with another and must be run again",
        (_, "42501") => "the database user lacks a privilege",
        (_, "42P01") => "the outbox's tables are not in this database",
        (_, "57P01" | "57P02" | "57P03") => "the database is shutting down or starting up",
        _ => "the database refused a statement",
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.kind)
            .field("message", &self.message)
            .finish_non_exhaustive()
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|error| error as _)
    }
}
