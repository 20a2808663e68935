//! Whether to send a request again, and when.
//!
//! The work has three steps, kept apart. [`Assessment`] says what an attempt's result means.
//! [`RetryRules`] decides what follows from it. The loop in `call` then acts on that decision.
//! The first two do no I/O and read no clock, so each of their rules can be tested as a table.

mod assessment;
mod backoff;
mod budget;
mod classify;
mod effect;
mod hedge;
pub(crate) mod key;
pub(crate) mod method;
pub(crate) mod proxy;
mod quota;
mod repeat;
pub(crate) mod retry_after;
mod rules;

pub(crate) use assessment::{AssessOptions, Assessment, AssessmentSummary, Ending};
pub use backoff::Backoff;
#[cfg(feature = "serde")]
pub(crate) use backoff::Shape;
pub use budget::RetryBudget;
pub(crate) use budget::{RetryPermit, SharedBudget};
#[cfg(feature = "server")]
pub(crate) use classify::X_SHOULD_RETRY;
pub(crate) use classify::{Class, Classifier, says_overloaded};
pub use classify::{Outcome, Verdict};
pub(crate) use effect::{Effect, Observed, proves_rejection};
pub use hedge::Hedge;
pub(crate) use hedge::HedgeDelay;
pub(crate) use quota::{BucketName, Quota, QuotaWindow};
pub(crate) use repeat::Idempotency;
pub use repeat::Repeat;
pub(crate) use rules::{AttemptFacts, OtherEndpoint, RetryRules, Step, Used};
