//! Finding work, and filling a worker's free slots with it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::deliver::EndedDelivery;
use super::fairness::{self, Load, RoundRobin};
use crate::outbox::error::Error;
use crate::outbox::model::{Backlog, Destination, HealthSignal};
use crate::outbox::store::claim::{Among, Claim, Position};
use crate::outbox::store::db::Session;
use crate::outbox::store::health::Restriction;
use crate::outbox::store::lease::Lease;
use crate::outbox::store::{claim, health, probe, scan};

/// After a scan that found no work, the next one waits this many times as long as that one took. So
/// idle destinations cost at most about a tenth of the database's time.
const SCAN_PAUSE: u32 = 9;
/// The pause has a limit, since a scan is also slow if the process or the database was frozen.
const MAX_SCAN_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Dispatcher {
    queues: Vec<QueueScan>,
    next_scan_at: Instant,
    round_robin: RoundRobin,
    load: Load,
    /// Where the next claim continues, for the backlogs in the round robin that filled their last
    /// share. PostgreSQL keeps the index entries of delivered messages until a vacuum, and a claim
    /// from the start steps over them all.
    positions: HashMap<Backlog, Position>,
}

/// How far the scan of one queue's destinations has come.
struct QueueScan {
    name: Arc<str>,
    after: Destination,
    is_due: bool,
    is_first_pass: bool,
}

impl Dispatcher {
    pub(crate) fn new(queues: &[Arc<str>], spare_slots: usize) -> Self {
        let scan = |name: &Arc<str>| QueueScan {
            name: name.clone(),
            after: Destination::default(),
            is_due: true,
            is_first_pass: true,
        };
        Self {
            queues: queues.iter().map(scan).collect(),
            next_scan_at: Instant::now(),
            round_robin: RoundRobin::default(),
            load: Load::new(spare_slots),
            positions: HashMap::new(),
        }
    }

    /// Takes note of backlogs that may have a message due, if this worker serves their queues.
    pub(crate) fn offer(&mut self, backlogs: impl IntoIterator<Item = Backlog>) {
        // A scan runs only while the round robin has room, so leave some. The scan finds these
        // backlogs too.
        if self.is_scan_due() && self.round_robin.is_half_full() {
            return;
        }
        let is_served =
            |backlog: &Backlog| self.queues.iter().any(|queue| queue.name == backlog.queue);
        self.round_robin.offer(backlogs.into_iter().filter(is_served));
    }

    /// As [`offer`](Self::offer), and forgets what their last claims showed: an earlier message
    /// may be due now, or the destination may allow more.
    pub(crate) fn rewind(&mut self, backlogs: Vec<Backlog>) {
        for backlog in &backlogs {
            self.positions.remove(backlog);
            self.load.set_capped(backlog, false);
        }
        self.offer(backlogs);
    }

    pub(crate) fn poll(&mut self) {
        self.positions.clear();
        self.queues.iter_mut().for_each(|queue| queue.is_due = true);
    }

    fn is_scan_due(&self) -> bool {
        self.queues.iter().any(|queue| queue.is_due)
    }

    pub(crate) fn has_work(&self, slots: usize) -> bool {
        let now = Instant::now();
        let may_scan =
            self.is_scan_due() && now >= self.next_scan_at && !self.round_robin.is_full();
        may_scan || self.round_robin.has_turn(&self.load, slots, now)
    }

    /// Returns the time at which there may be more to do, even if no delivery ends.
    pub(crate) fn next_change(&self) -> Option<Instant> {
        let (next_scan_at, now) = (self.is_scan_due().then_some(self.next_scan_at), Instant::now());
        self.load.window_ends.into_iter().chain(next_scan_at).filter(|&at| at > now).min()
    }

    pub(crate) fn ended(&mut self, ended: &EndedDelivery) {
        let EndedDelivery { report, was_refused, took, .. } = ended;
        let backlog = &report.claimed.backlog;
        let is_answered =
            report.observation.is_some_and(|seen| seen.signal == HealthSignal::Answered);
        self.load.end(backlog, *took, is_answered, Instant::now());
        // Skip the backlog until the next poll. With an open circuit, all of it would otherwise be
        // claimed and put back again and again.
        if *was_refused {
            self.round_robin.skip(backlog);
            self.positions.remove(backlog);
        }
    }

    /// Claims as many messages as the slots, the destinations and fairness allow. Each keeps its
    /// slot until it has [`ended`](Self::ended).
    pub(crate) async fn fill(
        &mut self,
        tx: &mut dyn Session,
        lease: Lease,
        slots: usize,
    ) -> Result<Vec<Claim>, Error> {
        self.scan(tx).await?;
        // A claimed message has no lease yet, so a second turn would claim it again. A backlog that
        // was served therefore returns to the round robin only at the end.
        let (mut claims, mut served) = (Vec::new(), Vec::new());
        loop {
            let turn = self.round_robin.next_turn(&self.load, slots, Instant::now());
            if turn.is_empty() {
                self.offer(served);
                return Ok(claims);
            }
            match self.take_turn(tx, lease, turn, &mut claims).await {
                Ok(backlogs) => served.extend(backlogs),
                Err(error) => {
                    for claim in &claims {
                        self.load.free(&claim.claimed.backlog, Instant::now());
                    }
                    return Err(error);
                }
            }
        }
    }

    /// Scans one more page of each queue that is due for it.
    async fn scan(&mut self, tx: &mut dyn Session) -> Result<(), Error> {
        let started = Instant::now();
        if started < self.next_scan_at {
            return Ok(());
        }
        for _ in 0..self.queues.len() {
            let queue = &mut self.queues[0];
            if self.round_robin.is_full() {
                break;
            } else if queue.is_due {
                let scan = scan::scan(tx, &queue.name, &queue.after, fairness::PAGE).await?;
                queue.is_first_pass &= scan.next.is_some();
                if scan.due.is_empty() && !queue.is_first_pass {
                    let pause = MAX_SCAN_PAUSE.min(SCAN_PAUSE * started.elapsed());
                    self.next_scan_at = Instant::now() + pause;
                }
                queue.is_due = scan.next.is_some();
                queue.after = scan.next.unwrap_or_default();
                self.round_robin.offer(scan.due);
            }
            // If the round robin fills up, another queue comes first next time.
            self.queues.rotate_left(1);
        }
        Ok(())
    }

    /// Claims each backlog's share of one turn. Returns the backlogs that may have more to send.
    async fn take_turn(
        &mut self,
        tx: &mut dyn Session,
        lease: Lease,
        turn: Vec<(Backlog, usize)>,
        claims: &mut Vec<Claim>,
    ) -> Result<Vec<Backlog>, Error> {
        let mut shares = Vec::from_iter(turn.into_iter().map(|(backlog, room)| {
            let after = self.positions.remove(&backlog).unwrap_or(Position::START);
            ClaimShare { backlog, after, room, is_capped: false }
        }));
        let mut taken = due(tx, lease, shares.iter(), Among::Healthy).await?;

        // A backlog that gave nothing is either empty or restricted.
        let with_claims = HashSet::<_>::from_iter(taken.iter().map(|claim| &claim.claimed.backlog));
        let backlogs = shares.iter().map(|share| &share.backlog);
        let empty = Vec::from_iter(backlogs.filter(|backlog| !with_claims.contains(backlog)));
        let restrictions = health::restrictions(tx, &empty).await?;
        let mut recovering = Vec::new();
        for share in &mut shares {
            match restrictions.get(&share.backlog) {
                Some(&Restriction { needs_probe: true, health, .. }) => {
                    share.cap_at(1);
                    taken.extend(probe::claim(tx, lease, &share.backlog, health, None).await?);
                }
                Some(restriction) if !restriction.is_closed() => {
                    let ramp = restriction.health.ramp.map_or(usize::MAX, |ramp| ramp as usize);
                    share.cap_at(ramp.saturating_sub(self.load.in_flight(&share.backlog)));
                    recovering.push(&*share);
                }
                _ => {}
            }
        }
        taken.extend(due(tx, lease, recovering, Among::All).await?);

        let mut positions = HashMap::<&Backlog, Vec<Position>>::new();
        for Claim { claimed, position, .. } in &taken {
            self.load.start(&claimed.backlog, Instant::now());
            positions.entry(&claimed.backlog).or_default().push(*position);
        }
        let mut served = Vec::new();
        for share in shares {
            let positions = positions.remove(&share.backlog).unwrap_or_default();
            if positions.len() < share.room {
                // The backlog has no more after its position, but may have some before it.
                served.extend((share.after != Position::START).then_some(share.backlog));
                continue;
            }
            if share.is_capped {
                self.load.set_capped(&share.backlog, true);
            } else if let Some(last) = positions.into_iter().max() {
                self.positions.insert(share.backlog.clone(), last);
            }
            served.push(share.backlog);
        }
        claims.extend(taken);
        Ok(served)
    }
}

/// What one backlog may claim in a turn.
struct ClaimShare {
    backlog: Backlog,
    after: Position,
    room: usize,
    /// Its destination allows no more than `room`.
    is_capped: bool,
}

impl ClaimShare {
    fn cap_at(&mut self, allowed: usize) {
        (self.room, self.is_capped) = (self.room.min(allowed), allowed <= self.room);
    }
}

/// Claims the due messages of each share, with one statement for all shares of the same size.
async fn due(
    tx: &mut dyn Session,
    lease: Lease,
    shares: impl IntoIterator<Item = &ClaimShare>,
    among: Among,
) -> Result<Vec<Claim>, Error> {
    let (mut claims, mut by_room) = (Vec::new(), BTreeMap::<usize, Vec<_>>::new());
    for share in shares {
        by_room.entry(share.room).or_default().push((&share.backlog, share.after));
    }
    by_room.remove(&0);
    for (room, backlogs) in by_room {
        claims.extend(claim::due(tx, lease, &backlogs, among, room).await?);
    }
    Ok(claims)
}
