//! A call's way through the queues of its limits.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::gates::{Gates, check_kill_switch};
use crate::auth;
use crate::config::Target;
use crate::limit::{Chain, Demand, Permits, Places, Priority, Resource, Wait, Waiter};
use crate::report::Refusal;
use crate::transport::{Deadline, OuterAttempt};
use crate::util::hook;
use crate::util::time::after;

/// However short `max_queue_wait` is, a call gives the store of a shared limit this long to answer.
const TIME_FOR_STORE: Duration = Duration::from_millis(100);

impl Gates<'_> {
    /// Takes a permit from each limit of `target`, if none makes the call wait.
    #[inline]
    pub(super) fn try_permits(
        &self,
        target: &Target,
        now: Instant,
    ) -> Result<Option<Permits>, Refusal> {
        let demand = self.demand();
        Ok(self.chain(target, demand, now)?.try_acquire(demand, now))
    }

    /// Waits for a permit from each limit. Whenever the call wakes, it looks its limits up again,
    /// and works out again how much time it needs to finish.
    pub(super) async fn wait_for_permits(&self, limit: Deadline) -> Result<Permits, Refusal> {
        let arrived = Instant::now();
        let waiter = self.waiter(arrived);
        let mut places = Places::new(Arc::clone(&waiter));
        // It is made before the target is read, so that no reload can fall between the two. It is
        // kept until it fires, so that a reload wakes calls in the order in which they arrived.
        let mut reloaded = pin!(self.plan.shared.reloaded.notified());
        loop {
            let target = self.plan.current_target();
            let now = Instant::now();
            check_kill_switch(&target)?;
            let latest = self.latest_start(limit, now).at;
            let until =
                self.max_queue_wait(&target).map_or(latest, |it| after(arrived, it).min(latest));
            match places.advance(self.chain(&target, waiter.demand, now)?, until, now) {
                Wait::Over(permits) => return Ok(permits),
                Wait::Until(time) => tokio::select! {
                    biased;
                    () = &mut reloaded => reloaded.set(self.plan.shared.reloaded.notified()),
                    () = waiter.sleep_until(time) => {}
                },
                Wait::Refused { by, retry_after } => {
                    return Err(Refusal::Limited { by, retry_after, is_max_wait: until < latest });
                }
            }
        }
    }

    fn max_queue_wait(&self, target: &Target) -> Option<Duration> {
        let wait = self.plan.options.max_queue_wait()?;
        Some(if target.has_shared_limit() { wait.max(TIME_FOR_STORE) } else { wait })
    }

    pub(super) fn waiter(&self, now: Instant) -> Arc<Waiter> {
        Waiter::new(self.plan.shared.next_waiter(), self.demand(), now)
    }

    #[inline]
    fn demand(&self) -> Demand {
        let is_awaited =
            auth::in_refresher() || hook::is_running() || OuterAttempt::is_of(self.plan.shared);
        let priority = if is_awaited {
            Priority::Hook
        } else if self.plan.options.is_background() {
            Priority::Background
        } else {
            Priority::Normal
        };
        Demand { priority, cost: self.plan.options.cost() }
    }

    #[inline]
    pub(super) fn resource(&self) -> Resource<'_> {
        let request = self.plan.request();
        let pattern = self.plan.settings().route_pattern.as_deref();
        Resource { path: pattern.unwrap_or_else(|| request.url().path()), method: request.method() }
    }

    #[inline]
    fn chain(&self, target: &Target, demand: Demand, now: Instant) -> Result<Chain, Refusal> {
        let url = self.plan.request().url();
        let name = self.plan.options.partition();
        let chain = target.with_partition(url, name, |partition| {
            target.chain(partition, demand, self.resource(), now)
        });
        Ok(chain?)
    }
}
