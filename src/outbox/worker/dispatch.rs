//! Finding work, and filling a worker's free slots with it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio::time::Instant;

use super::deliver::Delivered;
use super::deliveries::Deliveries;
use super::fairness::{self, Load, Rotation};
use crate::outbox::error::Error;
use crate::outbox::model::destination::{Backlog, Destination};
use crate::outbox::model::health::Sign;
use crate::outbox::store::db::Session;
use crate::outbox::store::health::Standing;
use crate::outbox::store::lease::Lease;
use crate::outbox::store::{claim, health, probe, scan};

pub(super) struct Dispatcher {
    queues: Vec<QueueScan>,
    rotation: Rotation,
    load: Load,
}

/// How far the scan of one queue's destinations has come.
struct QueueScan {
    name: Arc<str>,
    after: Destination,
    is_due: bool,
    is_first_pass: bool,
}

impl Dispatcher {
    pub(super) fn new(queues: &[Arc<str>]) -> Self {
        let scan = |name: &Arc<str>| QueueScan {
            name: name.clone(),
            after: Destination::default(),
            is_due: true,
            is_first_pass: true,
        };
        let queues = queues.iter().map(scan).collect();
        Self { queues, rotation: Rotation::default(), load: Load::default() }
    }

    /// Takes note of backlogs that may have a message due, if this worker serves their queues.
    pub(super) fn offer(&mut self, backlogs: impl IntoIterator<Item = Backlog>) {
        let is_served = |it: &Backlog| self.queues.iter().any(|queue| queue.name == it.queue);
        self.rotation.offer(backlogs.into_iter().filter(is_served));
    }

    pub(super) fn poll(&mut self) {
        self.queues.iter_mut().for_each(|queue| queue.is_due = true);
    }

    pub(super) fn has_work(&self, slots: usize) -> bool {
        let may_scan = !self.rotation.is_full() && self.queues.iter().any(|queue| queue.is_due);
        may_scan || self.rotation.has_turn(&self.load, slots, Instant::now())
    }

    /// When there may be more work although nothing has happened.
    pub(super) fn next_change(&self) -> Option<Instant> {
        self.load.calm_at.filter(|&at| at > Instant::now())
    }

    pub(super) fn ended(&mut self, Delivered { report, was_refused, took, .. }: &Delivered) {
        let backlog = &report.claimed.backlog;
        let is_answered = report.observation.is_some_and(|it| it.sign == Sign::Answered);
        self.load.end(backlog, *took, is_answered, Instant::now());
        // Otherwise, with an open circuit, the whole backlog would be claimed and put back again
        // and again.
        if *was_refused {
            self.rotation.skip(backlog);
        }
    }

    /// Starts as many deliveries as the slots, the destinations and fairness allow.
    pub(super) async fn fill(
        &mut self,
        tx: &mut dyn Session,
        lease: Lease,
        slots: usize,
        deliveries: &mut Deliveries,
    ) -> Result<(), Error> {
        self.scan(tx).await?;
        // Until its lease is written, a claimed message would be chosen again.
        let mut served = Vec::new();
        loop {
            let turn = self.rotation.next_turn(&self.load, slots, Instant::now());
            if turn.is_empty() {
                self.rotation.offer(served);
                return Ok(());
            }
            served.extend(self.take_turn(tx, lease, &turn, deliveries).await?);
        }
    }

    /// A scan that has more to look at goes on at once while it finds work. Otherwise the next poll
    /// continues it, so that many idle destinations cost little.
    async fn scan(&mut self, tx: &mut dyn Session) -> Result<(), Error> {
        let Some(last) = self.queues.len().checked_sub(1) else { return Ok(()) };
        for _ in 0..=last {
            let queue = &mut self.queues[0];
            if self.rotation.is_full() {
                break;
            } else if queue.is_due {
                let scan = scan::scan(tx, &queue.name, &queue.after, fairness::PAGE).await?;
                queue.is_first_pass &= scan.next.is_some();
                queue.is_due = scan.next.is_some() && (queue.is_first_pass || !scan.due.is_empty());
                queue.after = scan.next.unwrap_or_default();
                self.rotation.offer(scan.due);
            }
            // If the rotation fills up, another queue comes first next time.
            self.queues.rotate_left(1);
        }
        Ok(())
    }

    /// Gives the backlogs that may have more to send.
    async fn take_turn(
        &mut self,
        tx: &mut dyn Session,
        lease: Lease,
        turn: &[(Backlog, usize)],
        deliveries: &mut Deliveries,
    ) -> Result<Vec<Backlog>, Error> {
        let standings = health::standings(tx, &Vec::from_iter(turn.iter().map(|it| &it.0))).await?;
        let (mut claims, mut by_room) = (Vec::new(), BTreeMap::<usize, Vec<&Backlog>>::new());
        // For each backlog: the claims that it lacks to fill its room, and whether that is all.
        let mut wanted = HashMap::new();
        for (backlog, room) in turn {
            let (allowed, is_probe) = match standings.get(backlog) {
                None => (usize::MAX, false),
                Some(&Standing { needs_probe: true, health, .. }) => {
                    claims.extend(probe::claim(tx, lease, backlog, health, None).await?);
                    (1, true)
                }
                Some(standing) if standing.is_closed() => continue,
                Some(Standing { health, .. }) => {
                    let ramp = health.ramp.map_or(usize::MAX, |ramp| ramp as usize);
                    (ramp.saturating_sub(self.load.in_flight(backlog)), false)
                }
            };
            wanted.insert(backlog, (allowed.min(*room), allowed <= *room));
            if !is_probe && allowed > 0 {
                by_room.entry(allowed.min(*room)).or_default().push(backlog);
            }
        }
        for (room, backlogs) in by_room {
            claims.extend(claim::due(tx, lease, &backlogs, room).await?);
        }
        for claim in claims {
            if let Some((missing, _)) = wanted.get_mut(&claim.claimed.backlog) {
                *missing -= 1;
            }
            self.load.start(&claim.claimed.backlog, Instant::now());
            deliveries.start(claim);
        }
        let filled = turn.iter().filter_map(|(backlog, _)| match wanted.get(backlog)? {
            (0, is_capped) => Some((backlog, *is_capped)),
            _ => None,
        });
        let mut served = Vec::new();
        for (backlog, is_capped) in filled {
            if is_capped {
                self.load.cap(backlog);
            }
            served.push(backlog.clone());
        }
        Ok(served)
    }
}
