//! Refreshes are shared, limited and spaced out, and calls wait for one only if it may help.

use std::error::Error;
use std::iter;
use std::time::Duration;

use reqwest_resilience::{RefreshError, StopReason};

use super::facts::MAX_LOCAL_WAIT;
use super::{Ruling, Story, ensure};
use crate::call::Partition;
use crate::issuer::{Grant, Mark};
use crate::ms;
use crate::settings::Settings;
use crate::trace::{Refresh, Trace};

const DEFAULT_LIMIT: Duration = Duration::from_secs(120);
const SHORTEST_PAUSE: Duration = ms(500);
const PAUSE_WHEN_PERMANENT: Duration = Duration::from_secs(5 * 60);

pub(super) fn check_refreshes(trace: &Trace) -> Ruling {
    let (settings, refreshes) = (&trace.scenario.settings, &trace.seen.refreshes);
    for (index, refresh) in refreshes.iter().enumerate() {
        let ended = refresh.ended.ok_or("every refresh ends")?;
        let limit = refresh.began + settings.refresh_timeout.unwrap_or(DEFAULT_LIMIT);
        ensure(ended <= limit, "a refresh is cut off at its limit")?;
        ensure(refresh.has_answered || ended == limit, "a refresh is not cut off before that")?;

        let pause = match refresh.failure(settings) {
            None => Duration::ZERO,
            Some(Mark::Unmarked | Mark::Transient) => SHORTEST_PAUSE,
            Some(Mark::NotSent(wait)) => wait.max(SHORTEST_PAUSE),
            Some(Mark::Permanent) => PAUSE_WHEN_PERMANENT,
        };
        for later in refreshes[index + 1..].iter().filter(|it| it.partition == refresh.partition) {
            ensure(later.began >= ended, "concurrent calls share one refresh")?;
            ensure(later.began >= ended + pause, "a refresher that failed is left alone a while")?;
            ensure(
                refresh.issued().is_none() || later.refused.is_none_or(|token| token >= index),
                "a 401 for a token already replaced causes no refresh",
            )?;
        }
    }
    Ok(())
}

pub(super) fn check_waiter(story: &Story<'_>) -> Ruling {
    let Story { settings, call, ending, .. } = story;
    if call.partition == Partition::Elsewhere {
        return Ok(());
    }
    // Until there is a first token, a call can be waiting for nothing else.
    for refresh in story.refreshes().take_while(|it| it.issued().is_none()) {
        let is_final = matches!(refresh.failure(settings), Some(Mark::Unmarked | Mark::Permanent));
        let failed = refresh.ended.filter(|&at| is_final && ending.began < at);
        ensure(
            failed.is_none_or(|at| ending.ended <= at),
            "waiting calls fail with a refresh, unless its error may pass",
        )?;
    }
    let history = ending.history.as_ref().filter(|it| it.stop_reason() == StopReason::NoToken);
    let Some(history) = history else { return Ok(()) };

    let failure = story.refreshes().last().and_then(|it| it.failure(settings));
    let next_try = ending.ended + history.retry_after().unwrap_or_default();
    let limit = story.deadline().unwrap_or(ending.began + MAX_LOCAL_WAIT);
    ensure(
        !matches!(failure, Some(Mark::Transient | Mark::NotSent(_)))
            || next_try + story.time_for_an_attempt() >= limit,
        "a call outwaits a refresher's error that may pass, if it has the time",
    )?;
    let mut causes =
        iter::successors(history.cause().map(|it| it as &dyn Error), |&it| it.source());
    let marked = causes.find_map(|it| it.downcast_ref::<RefreshError>());
    ensure(
        marked.is_some_and(RefreshError::is_permanent) == (failure == Some(Mark::Permanent)),
        "the history says if the refresher's error is permanent",
    )
}

impl Refresh {
    pub(crate) fn issued(&self) -> Option<Duration> {
        self.ended.filter(|_| self.has_answered && matches!(self.grant, Grant::Token { .. }))
    }

    /// The stated end of its token.
    pub(crate) fn expires(&self) -> Option<Duration> {
        let Grant::Token { life, .. } = self.grant else { return None };
        Some(self.issued()? + life?)
    }

    /// What its failure counts as, if it failed.
    pub(crate) fn failure(&self, settings: &Settings) -> Option<Mark> {
        match self.grant {
            Grant::Token { .. } if self.has_answered => None,
            Grant::Failure { mark, .. } if self.has_answered => Some(mark),
            _ if settings.refresh_timeout.is_some() => Some(Mark::Transient),
            _ => Some(Mark::Unmarked),
        }
    }
}
