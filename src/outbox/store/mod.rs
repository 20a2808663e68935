//! The outbox's SQL, written once for both databases.
//!
//! ```text
//! insert ─▶ new ─┬─ reserve ─ mark ─▶ processing ─ report ─▶ success or failed
//!                │                        │
//!              retry ◀────────────────────┘ report, or the lease expires
//! ```
//!
//! A message can be claimed only while it has a `due_at`. Claims read an index of only those rows,
//! by queue and destination. So a claim is not slowed by finished messages, by ordered ones that
//! wait for their turn, or by the backlog of another API.
//!
//! The stored format has its own names for three things. The column `lane` is the origin, the
//! column `line` is the ordering key, and the table `resilience_outbox_bells` holds the wake-ups.
//! In the statements, `w` is a table of backlogs, `r` one of bound rows, and `token` a lease's id.
//! [`db::Dialect`] explains the placeholders in braces.

pub(crate) mod change;
pub(crate) mod claim;
pub(crate) mod clock;
pub(crate) mod columns;
pub(crate) mod db;
pub(crate) mod expiry;
mod filter;
pub(crate) mod health;
pub(crate) mod insert;
pub(crate) mod inspect;
pub(crate) mod lease;
pub(crate) mod ordering;
pub(crate) mod overview;
pub(crate) mod pause;
pub(crate) mod probe;
pub(crate) mod report;
pub(crate) mod scan;
pub(crate) mod schema;
