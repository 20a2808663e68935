//! The retry budget, and the wait of the retries that it holds back.
//!
//! A budget that charges for every retry cannot tell an outage from a flaky server: it is either
//! too large for the first or too small for the second. This one charges only for retries that
//! fail. So retries go on while they work, and an outage costs one bucket of credits.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`credits`] | Bounds the retries that fail |
//! | [`turns`] | Lets one retry at a time try a partition that is down or throttles |
//! | [`line`](mod@line) | Orders the retries that wait |
//! | [`shared`] | Applies the three to one call |

mod credits;
mod line;
mod shared;
mod turns;

pub(crate) use self::shared::{Look, PATIENCE, Patience, RetryPermit, SharedBudget, Waiting};
pub(crate) use self::turns::Trouble;
use crate::report::{ConfigError, Validate, require};

/// Holds retries back, for one partition, while they keep failing. On by default.
///
/// The bucket starts with 30 credits, and a retry that fails transiently costs one. Each answer
/// that is no such failure earns 0.1, a retry that works earns one more, and one is added every
/// 2 s. So retries go on while half of them work. A first attempt is never held back.
///
/// While the server is down or throttles, calls also take turns to retry, so that most keep their
/// attempts until it is back. A call waits for its turn and its credit for as long as its own
/// backoffs add up to, and with the default backoff usually for 6 s, if its deadline allows.
///
/// ```
/// use reqwest_resilience::{Resilience, RetryBudget};
///
/// let resilience = Resilience::builder().retry_budget(RetryBudget::new(100, 0.2)).build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// A spent budget fails no call by itself: the call returns the result of its last attempt, and its
/// history says [`BudgetSpent`](crate::StopReason::BudgetSpent). `build` fails if the capacity is
/// zero, or if `earned_per_answer` is not from 0 to the capacity.
#[derive(Clone, Debug)]
pub struct RetryBudget {
    pub(crate) capacity: f64,
    pub(crate) earned_per_answer: f64,
}

impl RetryBudget {
    pub(crate) const CAPACITY: u32 = 30;
    pub(crate) const EARNED_PER_ANSWER: f64 = 0.1;

    /// A bucket of `capacity` credits, to which each answer that is not a transient failure adds
    /// `earned_per_answer`. A retry that works adds ten times that, up to one credit.
    ///
    /// At first, `capacity` retries can start at once. While answers come and nothing fails, that
    /// number doubles each second.
    pub fn new(capacity: u32, earned_per_answer: f64) -> Self {
        Self { capacity: capacity.into(), earned_per_answer }
    }

    /// No budget, and no turns. An outage then multiplies your traffic by `max_attempts`.
    pub fn unlimited() -> Self {
        Self { capacity: f64::INFINITY, earned_per_answer: 0.0 }
    }

    fn is_limited(&self) -> bool {
        self.capacity.is_finite()
    }
}

impl Validate for RetryBudget {
    fn validate(&self) -> Result<(), ConfigError> {
        let Self { capacity, earned_per_answer: earned } = *self;
        require(capacity >= 1.0, "retry_budget.capacity", capacity, "must be at least 1")?;
        let rule = "must be from 0 to the capacity";
        require((0.0..=capacity).contains(&earned), "retry_budget.earned_per_answer", earned, rule)
    }
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self::new(Self::CAPACITY, Self::EARNED_PER_ANSWER)
    }
}
