//! What an attempt needs before it may be sent:
//! breaker check, token, limiter, body, breaker permit, and last the token as it is by then.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::plan::Plan;
use super::stop::Stop;
use crate::auth::Credential;
use crate::breaker::settings::{CircuitChange, CircuitState};
use crate::limit::limiter::Limiter;
use crate::limit::limiter::RatePermit;
use crate::retry::budgets::CircuitPermit;
use crate::state::PartitionName;
use crate::telemetry::Event;
use crate::transport::Upload;
use crate::transport::timeouts::{Deadline, MIN_ATTEMPT_TIME};
use crate::util::hook::Hook;
use crate::util::origin;

/// Leave to send one attempt. Dropping it gives everything back.
pub(super) struct Admission<'a> {
    pub(super) upload: Option<Box<Upload>>,
    pub(super) credential: Option<Arc<Credential>>,
    pub(super) permit: Option<RatePermit<'a>>,
    pub(super) pass: CircuitPermit<'a>,
    pub(super) issued: Instant,
}

impl Plan<'_> {
    pub(super) async fn admit(&self, mut now: Instant) -> Result<Admission<'_>, Stop> {
        let limit = self.timeouts.wait_limit(now);
        in_time(limit, now)?;
        self.health.check_circuit(now).map_err(Stop::CircuitOpen)?;
        let mut upload = None;
        loop {
            if self.tokens.as_ref().is_some_and(|tokens| tokens.current(now).is_none()) {
                Box::pin(self.wait_for_token(None, limit)).await?;
                now = Instant::now();
            }
            let mut permit = None;
            if let Some(limiter) = &self.limiter {
                permit = Some(self.take_turn(limiter, limit, now).await?);
                now = Instant::now();
            }
            // After the queue, or every queued upload would hold a file open.
            if self.template.is_streamed() && upload.is_none() {
                let made = Box::pin(within(limit, self.template.upload())).await?;
                upload = made.map_err(Stop::NoBody)?.map(Box::new);
                now = Instant::now();
            }
            in_time(limit, now)?;
            // If the token expired in the queue, the turn is given back: the refresher may need it.
            if let Some(admission) = self.issue(permit, now)? {
                return Ok(Admission { upload, ..admission });
            }
        }
    }

    /// A admission for a hedge, which never waits and never probes.
    pub(super) fn admit_hedge(&self, now: Instant) -> Option<Admission<'_>> {
        if self.health.circuit_state(now) != CircuitState::Closed {
            return None;
        }
        let permit = match &self.limiter {
            Some(limiter) => Some(limiter.try_acquire(now)?),
            None => None,
        };
        self.issue(permit, now).ok()?.filter(|_| self.health.hedges.lock().try_spend())
    }

    /// Waits for a token, other than the `refused` one.
    pub(super) async fn wait_for_token(
        &self,
        refused: Option<&Arc<Credential>>,
        limit: Deadline,
    ) -> Result<(), Stop> {
        let Some(tokens) = &self.tokens else {
            return Ok(());
        };
        within(limit, tokens.ready(refused)).await?.map_err(Stop::NoToken)
    }

    async fn take_turn<'l>(
        &self,
        limiter: &'l Limiter,
        limit: Deadline,
        now: Instant,
    ) -> Result<RatePermit<'l>, Stop> {
        let (permit, wait) = match limiter.try_acquire(now) {
            Some(permit) => (permit, Duration::ZERO),
            None => {
                let queueing = Box::pin(limiter.acquire(limit.at - MIN_ATTEMPT_TIME));
                (queueing.await.map_err(Stop::RateLimited)?, now.elapsed())
            }
        };
        self.shared.telemetry.waited_for_turn(&self.call(), wait);
        Ok(permit)
    }

    /// `None` if there should be a token and is none.
    fn issue<'p>(
        &'p self,
        permit: Option<RatePermit<'p>>,
        now: Instant,
    ) -> Result<Option<Admission<'p>>, Stop> {
        let (pass, change) = self.health.pass(now).map_err(Stop::CircuitOpen)?;
        self.announce(change);
        let credential = self.tokens.as_ref().and_then(|tokens| tokens.current(now));
        let complete = credential.is_some() || self.tokens.is_none();
        Ok(complete.then_some(Admission { upload: None, credential, permit, pass, issued: now }))
    }

    pub(super) fn announce(&self, change: Option<CircuitState>) {
        let Some(state) = change else { return };
        let partition = self.terms.options.partition.as_ref().map(PartitionName::as_str);
        self.emit(Event::Circuit { state, named: partition.is_some() });
        let breaker = self.shared.settings.breaker.as_ref();
        if let Some(Hook(on_change)) = breaker.and_then(|breaker| breaker.on_change.as_ref()) {
            let origin = &origin::of(self.request().url());
            on_change(&CircuitChange { origin, partition, state });
        }
    }
}

fn in_time(limit: Deadline, now: Instant) -> Result<(), Stop> {
    if now < limit.at { Ok(()) } else { Err(Stop::Deadline(limit.timeout)) }
}

async fn within<T>(limit: Deadline, future: impl Future<Output = T>) -> Result<T, Stop> {
    timeout_at(limit.at, future).await.map_err(|_| Stop::Deadline(limit.timeout))
}
