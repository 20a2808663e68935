//! Whether to send a request again, and when.
//!
//! The work has three steps, kept apart. [`assessment`] says what an attempt's result means.
//! [`RetryRules`] decides what follows from it. The loop in `call` then acts on that decision.
//! The first two do no I/O, so each of their rules can be tested as a table.

mod assessment;
mod backoff;
mod classify;
mod effect;
mod hedge;
pub(crate) mod proxy;
mod quota;
pub(crate) mod retry_after;
mod rules;
mod wait;

pub(crate) use assessment::{AssessOptions, Ending};
pub use backoff::Backoff;
pub(crate) use backoff::MAX_RETRY_AFTER;
#[cfg(feature = "serde")]
pub(crate) use backoff::Shape;
#[cfg(feature = "server")]
pub(crate) use classify::X_SHOULD_RETRY;
#[cfg(test)]
pub(crate) use classify::with_outcome;
pub(crate) use classify::{Classifier, says_down, says_overloaded};
pub use classify::{Outcome, Verdict};
pub(crate) use effect::proves_rejection;
pub use hedge::Hedge;
pub(crate) use hedge::{HedgeBudget, HedgeDelay};
pub(crate) use quota::{BucketName, Quota, QuotaWindow};
pub(crate) use rules::{Decision, OtherEndpoint, RetryRules, Situation, Used};
