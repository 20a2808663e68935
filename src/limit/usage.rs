//! A limit's meter, together with its part in a quota of all replicas.
//!
//! A shared limit applies the whole rate in its meter, as a local one does. Its calls also need
//! units that the store has leased to this replica.

use tokio::time::Instant;

use super::Limit;
use super::forecast::{Forecast, QueueLoad};
use super::meter::{Grant, Meter};
use super::queue::{Demand, Waiter};
use super::shared::SharedQuota;

#[derive(Debug)]
pub(crate) struct Usage {
    pub(crate) meter: Meter,
    /// This stays after a reload has ended the sharing, so each use checks [`Limit::is_shared`].
    pub(crate) shared: Option<Box<dyn SharedQuota>>,
}

/// The call that is next in a queue.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "valkey"), expect(dead_code))]
pub(crate) struct Head<'a> {
    pub(crate) waiter: &'a Waiter,
    /// The call gives up at this time.
    pub(crate) until: Instant,
    /// The load of this call and of the calls behind it.
    pub(crate) backlog: QueueLoad,
}

impl Usage {
    /// Succeeds if the limit has room. Otherwise gives the time to look again, unless the wait ends
    /// only when a slot is given back.
    pub(crate) fn check(
        &mut self,
        limit: &Limit,
        head: Head<'_>,
        now: Instant,
    ) -> Result<(), Option<Instant>> {
        let mut due = self.meter.due(&limit.rule, head.waiter.demand, now).ok_or(None)?;
        if let (true, Some(shared)) = (limit.is_shared, &mut self.shared) {
            due = due.max(shared.check(head, &self.meter, now));
        }
        if due <= now { Ok(()) } else { Err(Some(due)) }
    }

    /// Takes from the meter and from the shared quota, or from neither. `arrived` is when the call
    /// began to wait.
    #[inline]
    pub(crate) fn take(
        &mut self,
        limit: &Limit,
        demand: Demand,
        arrived: Instant,
        now: Instant,
    ) -> Option<Grant> {
        if !limit.is_shared {
            return self.meter.take(&limit.rule, demand, arrived, now);
        }
        let shared = self.shared.as_mut()?;
        if !shared.has_room(demand, &self.meter, now) {
            return None;
        }
        let mut grant = self.meter.take(&limit.rule, demand, arrived, now)?;
        let has_waited = shared.take(demand, arrived, &self.meter, now);
        if let Grant::Rate(permit) = &mut grant {
            permit.was_held_back |= has_waited;
        }
        Some(grant)
    }

    pub(crate) fn give_back(&mut self, limit: &Limit, grant: &Grant, is_used: bool) {
        self.meter.give_back(&limit.rule, grant, is_used);
        if let (true, Some(shared)) = (limit.is_shared && !is_used, &mut self.shared) {
            let units = if let &Grant::Units(units) = grant { units } else { 1 };
            shared.give_back(units, &self.meter, Instant::now());
        }
    }

    /// Tells the other replicas of a pause that has just begun, if the limit is shared.
    pub(crate) fn publish_pause(&mut self, is_shared: bool) {
        if let (true, Some(shared)) = (is_shared, &mut self.shared) {
            shared.publish_pause(self.meter.paused_until());
        }
    }

    pub(crate) fn forecast(
        &self,
        limit: &Limit,
        ahead: QueueLoad,
        demand: Demand,
        now: Instant,
    ) -> Forecast {
        let forecast = self.meter.forecast(&limit.rule, ahead, demand, now);
        match (limit.is_shared, &self.shared) {
            (true, Some(shared)) => forecast.max(shared.forecast(ahead, demand, &self.meter, now)),
            _ => forecast,
        }
    }
}
