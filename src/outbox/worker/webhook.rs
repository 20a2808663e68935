//! Where the delivery rules of Standard Webhooks differ from those of other messages.
//!
//! This needs no feature, because any build may meet a webhook in the database.

use std::sync::LazyLock;
use std::time::Duration;

use http::StatusCode;
use reqwest::Request;

use super::outcome::TryOutcome;
use crate::report::{Attempt, History};
use crate::retry::{Backoff, Ending};

/// The specification's example: 5 s, 5 minutes, 30 minutes, and then 2, 5, 10, 14, 20 and 24 hours.
pub(crate) static SCHEDULE: LazyLock<Backoff> = LazyLock::new(|| {
    let hours = [2, 5, 10, 14, 20, 24].map(|hours| hours * 3600);
    Backoff::schedule([5, 300, 1800].into_iter().chain(hours).map(Duration::from_secs))
});

/// Adjusts the `outcome` that any other message would have, if the receiver has answered.
pub(crate) fn judge(outcome: TryOutcome, history: &History) -> TryOutcome {
    let Some(status) = history.attempts().last().and_then(Attempt::status) else { return outcome };
    let is_vetoed = history.last.is_some_and(|last| last.is_vetoed);
    let own_failure = TryOutcome { ending: Ending::Transient, is_own_failure: true, ..outcome };
    let ending = match outcome.ending {
        _ if status == StatusCode::GONE => Ending::Permanent,
        // The receiver's body means nothing, so it does not matter whether it was whole.
        _ if status.is_success() => Ending::Success,
        Ending::Permanent if is_vetoed => Ending::Permanent,
        // A receiver may answer 404 during a deploy, or 401 until it has the new secret. That is
        // worth another try, but it shows no overload, and other webhooks need not wait.
        Ending::Success | Ending::Permanent => return own_failure,
        _ if outcome.is_unauthorized => return own_failure,
        ending => ending,
    };
    let is_throttled = outcome.is_throttled || matches!(status.as_u16(), 502 | 504);
    TryOutcome { ending, is_throttled, ..outcome }
}

pub(crate) fn is_signed(request: &Request) -> bool {
    request.headers().contains_key("webhook-signature")
}
