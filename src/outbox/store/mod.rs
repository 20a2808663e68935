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

pub(super) mod change;
pub(super) mod claim;
pub(super) mod db;
pub(super) mod expiry;
pub(super) mod health;
pub(super) mod insert;
mod inspect;
pub(super) mod lease;
pub(super) mod ordering;
#[cfg(feature = "cli")]
pub(super) mod overview;
mod pause;
pub(super) mod probe;
mod repair;
pub(super) mod report;
pub(super) mod scan;
pub(super) mod schema;
mod upgrade;
