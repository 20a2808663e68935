//! Why a call goes no further.

use crate::report::{Refusal, StopReason};

pub(crate) enum Stop {
    /// The result of the last attempt allows no other, or needs none.
    Decided(StopReason),
    Refused(Refusal),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}
