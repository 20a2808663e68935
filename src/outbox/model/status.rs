//! The status of a message. The names here are part of the stored format.

use std::fmt;

/// Where a message is on its way to delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// Waiting for its first try.
    New,
    /// Its request has been sent, or is about to be, under a worker's lease.
    Processing,
    /// Delivered.
    Success,
    /// Waiting for another try.
    Retry,
    /// No longer tried, for the reason in [`Record::failure`](crate::outbox::Record::failure).
    Failed,
}

impl Status {
    /// Every status. A later release may add more.
    pub const ALL: &[Self] =
        &[Self::New, Self::Processing, Self::Success, Self::Retry, Self::Failed];

    /// The name that is stored and logged, such as `retry`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::Processing => "processing",
            Self::Success => "success",
            Self::Retry => "retry",
            Self::Failed => "failed",
        }
    }

    pub(crate) fn from_name(name: &[u8]) -> Option<Self> {
        Self::ALL.iter().copied().find(|known| known.as_str().as_bytes() == name)
    }

    pub(crate) fn is_final(self) -> bool {
        matches!(self, Self::Success | Self::Failed)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Why a message is [`Failed`](Status::Failed).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Failure {
    /// The answer or the error is one that another try would not change, such as 404.
    Permanent,
    /// The server may have acted, and another delivery could make it act twice. A person must find
    /// out, then [`settle`](crate::outbox::Outbox::settle) or
    /// [`requeue`](crate::outbox::Outbox::requeue) it.
    OutcomeUnknown,
    /// The server did not act, but the message's [`Repeat`](crate::Repeat) forbids another try.
    NotRepeatable,
    /// Every one of [`max_tries`](crate::outbox::Worker::max_tries) failed.
    TriesExhausted,
    /// The server asked for a wait of more than seven days.
    RetryAfterTooLong,
    /// The stored request cannot be read. [`Record::last_error`](crate::outbox::Record::last_error)
    /// names the column.
    Damaged,
    /// It was settled as [`Settlement::Abandoned`].
    Abandoned,
    /// It was still waiting at its [expiry](crate::outbox::Message::expire_after).
    Expired,
}

impl Failure {
    /// Every failure. A later release may add more.
    pub const ALL: &[Self] = &[
        Self::Permanent,
        Self::OutcomeUnknown,
        Self::NotRepeatable,
        Self::TriesExhausted,
        Self::RetryAfterTooLong,
        Self::Damaged,
        Self::Abandoned,
        Self::Expired,
    ];

    /// The name that is stored and logged, such as `outcome_unknown`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Permanent => "permanent",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::NotRepeatable => "not_repeatable",
            Self::TriesExhausted => "tries_exhausted",
            Self::RetryAfterTooLong => "retry_after_too_long",
            Self::Damaged => "damaged",
            Self::Abandoned => "abandoned",
            Self::Expired => "expired",
        }
    }

    pub(crate) fn from_name(name: &[u8]) -> Option<Self> {
        Self::ALL.iter().copied().find(|known| known.as_str().as_bytes() == name)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A person's final decision on a message, for [`Outbox::settle`](crate::outbox::Outbox::settle).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Settlement {
    /// The API did receive it. It becomes [`Status::Success`].
    Delivered,
    /// It is no longer wanted. It becomes [`Status::Failed`], as [`Failure::Abandoned`].
    Abandoned,
}

/// How many messages had each status, from [`Outbox::counts`](crate::outbox::Outbox::counts).
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Counts([u64; Status::ALL.len()]);

impl Counts {
    /// The number of messages with this status.
    pub fn get(&self, status: Status) -> u64 {
        self.0[status as usize]
    }

    pub(crate) fn set(&mut self, status: Status, count: u64) {
        self.0[status as usize] = count;
    }
}

impl fmt::Debug for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = Status::ALL.iter().map(|&status| (status, self.get(status)));
        f.debug_map().entries(entries).finish()
    }
}
