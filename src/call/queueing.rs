//! A call's way through the queues of its limits.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::yield_now;
use tokio::time::Instant;

use super::plan::Plan;
use crate::limit::{Chain, Demand, Permits, Places, Priority, Resource, Wait, Waiter};
use crate::report::Refusal;
use crate::state::Partition;
use crate::target::Target;
use crate::transport::{Deadline, OuterAttempt};
use crate::util::hook;
use crate::util::time::after;

/// However short `max_queue_wait` is, a call gives the store of a shared limit this long to answer.
const TIME_FOR_STORE: Duration = Duration::from_millis(100);

/// Takes a permit from each limit of `target`, if none makes the call wait.
#[inline]
pub(crate) fn try_permits(
    plan: &Plan<'_>,
    target: &Target,
    now: Instant,
) -> Result<Option<Permits>, Refusal> {
    let demand = demand(plan);
    Ok(chain(plan, target, demand, now)?.try_acquire(demand, now))
}

/// Waits for a permit from each limit. Whenever the call wakes, it looks its limits up again,
/// and works out again how much time it needs to finish.
pub(crate) async fn wait_for_permits(
    plan: &Plan<'_>,
    mut limit: Deadline,
) -> Result<Permits, Refusal> {
    let waiter = Waiter::new(plan.shared.next_waiter(), demand(plan), Instant::now());
    let mut began = waiter.arrived;
    let mut places = Places::new(Arc::clone(&waiter));
    // The call keeps this listener until it fires, so that a reload wakes calls in their order.
    let (mut listeners, moved) = plan.shared.listen(plan.request().url(), began);
    let mut moved = pin!(moved);
    loop {
        // Listen before reading the target, so that no reload can fall between the two.
        let limit_changed = Arc::clone(&listeners.heads).notified_owned();
        let target = plan.current_target();
        let now = Instant::now();
        target.check_kill_switch()?;
        // Time in which the call was not being polled does not count as time in the queue.
        let absence = waiter.take_absence(now);
        began += absence;
        if !absence.is_zero() && plan.timeouts.default_deadline.is_some() {
            plan.timeouts.excuse_absence(absence);
            limit = plan.timeouts.wait_limit(now);
        }
        let latest = plan.latest_start(limit, now).at;
        let until =
            max_queue_wait(plan, &target).map_or(latest, |wait| after(began, wait).min(latest));
        match places.advance(chain(plan, &target, waiter.demand, now)?, until, now) {
            Wait::Over(permits) => return Ok(permits),
            Wait::Until(time) => tokio::select! {
                biased;
                () = &mut moved => {
                    let (new, next) = plan.shared.listen(plan.request().url(), Instant::now());
                    listeners = new;
                    moved.set(next);
                }
                () = limit_changed, if places.is_head() => {}
                () = waiter.sleep_until(time) => {}
            },
            Wait::Yield => yield_now().await,
            Wait::Refused { by, retry_after } => {
                return Err(Refusal::Limited { by, retry_after, is_max_wait: until < latest });
            }
        }
    }
}

fn max_queue_wait(plan: &Plan<'_>, target: &Target) -> Option<Duration> {
    let wait = plan.settings.max_queue_wait?;
    let is_shared = target.limits.iter().any(|limit| limit.is_shared);
    Some(if is_shared { wait.max(TIME_FOR_STORE) } else { wait })
}

pub(crate) fn demand(plan: &Plan<'_>) -> Demand {
    // If another call is waiting for this one, queueing behind that call could deadlock.
    let is_awaited = hook::is_running() || OuterAttempt::is_of(&plan.shared.clients);
    let priority = if is_awaited {
        Priority::Hook
    } else if plan.settings.background {
        Priority::Background
    } else {
        Priority::Normal
    };
    Demand { priority, cost: plan.settings.cost }
}

pub(crate) fn resource<'a>(plan: &'a Plan<'_>) -> Resource<'a> {
    let request = plan.request();
    let pattern = plan.options.target.route.as_ref().map(|route| &*route.pattern);
    Resource { path: pattern.unwrap_or_else(|| request.url().path()), method: request.method() }
}

#[inline]
fn chain(plan: &Plan<'_>, target: &Target, demand: Demand, now: Instant) -> Result<Chain, Refusal> {
    let (url, name) = (plan.request().url(), plan.options.partition());
    // A reload may have moved the request to another API.
    let moved = (!Arc::ptr_eq(&target.cells, &plan.options.target.cells))
        .then(|| target.cells_of(url, name, now));
    let cells = moved.as_ref().unwrap_or(&plan.cells);
    let origin = target.origin_key(url);
    let partition = Partition { origin: origin.as_deref(), name };
    Ok(target.chain(cells, partition, demand, resource(plan), now)?)
}
