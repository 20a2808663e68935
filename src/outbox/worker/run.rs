//! The worker's loop.
//!
//! Except for lease renewals, all its writes happen in *rounds*. A round is one transaction that
//! reports the deliveries that have ended and claims as many new messages as the concurrency limit
//! allows. Deliveries that end during a round share the next round's commit, so batches grow with
//! the load and no timer is needed.
//!
//! The worker never prefetches messages. If it is killed, every message that it had claimed gets an
//! unknown outcome, and that should not happen to one that was only waiting in memory.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use super::Worker;
use super::deliver::Delivered;
use super::fairness::{self, Load, Rotation};
use crate::outbox::error::Error;
use crate::outbox::handle::Hint;
use crate::outbox::store::claim::{self, Claim};
use crate::outbox::store::db::Session;
use crate::outbox::store::lease::{self, Lease};
use crate::outbox::store::report::{self, Report};
use crate::outbox::store::{Destination, ordering, schema};

/// How often a database that stays unusable is logged.
const REMINDER: Duration = Duration::from_secs(60);

impl Worker {
    /// Delivers messages until `shutdown` completes, then finishes those in flight.
    ///
    /// If the database is down or locked, it waits and tries again. It returns an error for a bad
    /// setting, a closed pool, a database that a newer release has upgraded, or results that could
    /// not be recorded within a [`lease`](Self::lease) of the shutdown.
    ///
    /// Dropping this future is like killing the process: deliveries in flight are cancelled, with
    /// their outcomes unknown.
    pub async fn run(self, shutdown: impl Future) -> Result<(), Error> {
        let mut hints = self.outbox.hints.subscribe();
        let mut run = Run::new(self.start()?);
        let mut polls = interval(run.worker.poll_interval);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut shutdown = pin!(async {
            shutdown.await;
        });
        while !run.is_over() {
            let pause = OptionFuture::from(run.retry_at.map(sleep_until));
            // The round is the last branch, so that it includes every event that is ready.
            tokio::select! {
                biased;
                () = &mut shutdown, if run.is_claiming() => run.stop(),
                Some(ended) = run.deliveries.join_next() => match ended {
                    Ok(delivered) => run.collect(delivered),
                    Err(_) => run.fail(Error::interrupted()),
                },
                Some(_) = run.hooks.join_next() => {}
                hint = hints.recv() => run.take_hint(hint.ok()),
                _ = polls.tick() => run.poll(),
                _ = pause, if run.has_work() => run.try_round().await,
            }
        }
        run.fatal.map_or(Ok(()), Err)
    }
}

struct Run {
    worker: Arc<Worker>,
    destinations: Rotation,
    load: Load,
    deliveries: JoinSet<Delivered>,
    hooks: JoinSet<()>,
    /// At most `concurrency` of them, since nothing more is claimed until these are written.
    reports: Vec<Report>,
    /// The lease of a round that may or may not have committed. Its claims were never sent, and
    /// nothing more is claimed until they are released.
    unconfirmed: Option<Lease>,
    scan_from: Destination,
    poll_due: bool,
    wake_ups_due: bool,
    /// Set while rounds fail: when to try the next.
    retry_at: Option<Instant>,
    warned_at: Option<Instant>,
    stopped_at: Option<Instant>,
    fatal: Option<Error>,
}

impl Run {
    fn new(worker: Arc<Worker>) -> Self {
        Self {
            worker,
            destinations: Rotation::default(),
            load: Load::default(),
            deliveries: JoinSet::new(),
            hooks: JoinSet::new(),
            reports: Vec::new(),
            unconfirmed: None,
            scan_from: Destination::default(),
            poll_due: true,
            wake_ups_due: true,
            retry_at: None,
            warned_at: None,
            stopped_at: None,
            fatal: None,
        }
    }

    fn is_claiming(&self) -> bool {
        self.stopped_at.is_none()
    }

    fn owes_writes(&self) -> bool {
        !self.reports.is_empty() || self.unconfirmed.is_some()
    }

    fn is_over(&self) -> bool {
        let is_idle = self.deliveries.is_empty() && self.hooks.is_empty();
        !self.is_claiming() && is_idle && !self.owes_writes()
    }

    fn has_work(&self) -> bool {
        let has_turn = || self.destinations.has_turn(&self.load, self.slots());
        let may_find_more =
            || self.is_claiming() && (self.poll_due || self.wake_ups_due || has_turn());
        self.owes_writes() || may_find_more()
    }

    fn slots(&self) -> usize {
        self.worker.concurrency.saturating_sub(self.hooks.len())
    }

    fn stop(&mut self) {
        self.stopped_at.get_or_insert_with(Instant::now);
    }

    fn fail(&mut self, error: Error) {
        self.fatal.get_or_insert(error);
        self.stop();
    }

    fn collect(&mut self, Delivered { report, destination_refused, .. }: Delivered) {
        self.load.remove(&report.claimed.destination);
        // Otherwise, with an open circuit, the whole backlog would be claimed and put back
        // repeatedly.
        if destination_refused {
            self.destinations.rest(&report.claimed.destination);
        }
        self.reports.push(report);
    }

    /// `None` means that hints were missed.
    fn take_hint(&mut self, hint: Option<Hint>) {
        match hint {
            Some(Hint::Due(destination)) => self.destinations.offer([destination]),
            Some(Hint::WakeUp) => self.wake_ups_due = true,
            None => self.poll(),
        }
    }

    fn poll(&mut self) {
        (self.poll_due, self.wake_ups_due) = (true, true);
    }

    async fn try_round(&mut self) {
        let was_up = self.retry_at.take().is_none();
        let Err(error) = self.round().await else {
            if !was_up {
                tracing::info!("the outbox's database is back");
            }
            return;
        };
        if was_up || self.warned_at.is_some_and(|at| at.elapsed() >= REMINDER) {
            self.warned_at = Some(Instant::now());
            tracing::warn!(%error, "the outbox worker cannot use its database");
        }
        self.retry_at = Some(Instant::now() + self.worker.database_pause());
        // The round may have dequeued destinations for claims that were then rolled back.
        self.poll();
        let is_late = |since: Instant| since.elapsed() >= self.worker.lease;
        if !error.may_pass() || self.stopped_at.is_some_and(is_late) {
            // Messages whose reports are not written are requeued when their leases expire.
            self.reports.clear();
            self.unconfirmed = None;
            self.fail(error);
        }
    }

    async fn round(&mut self) -> Result<(), Error> {
        let mut tx = self.worker.outbox.pools.writer.begin().await?;
        if self.poll_due {
            schema::check(&mut *tx).await?;
        }
        if let Some(lease) = self.unconfirmed {
            lease.release(&mut *tx).await?;
        }
        let has_hook = self.worker.on_finish.is_some();
        let written = report::write(&mut *tx, &self.reports, has_hook).await?;
        self.destinations.offer(written.destinations);

        let lease = Lease::new(self.worker.lease);
        let mut claims = Vec::new();
        if self.is_claiming() && self.unconfirmed.is_none() {
            self.look_for_work(&mut *tx).await?;
            claims = self.claim(&mut *tx, lease).await?;
        }
        if let Err(error) = tx.commit().await {
            if !claims.is_empty() {
                self.unconfirmed = Some(lease);
            }
            return Err(error);
        }

        // Released messages are due again, so poll for them.
        self.poll_due = self.unconfirmed.take().is_some();
        self.reports.clear();
        for record in written.finished {
            self.hooks.spawn(self.worker.clone().announce(record));
        }
        for claim in claims {
            self.load.add(&claim.claimed.destination, 1);
            // Dropping the response at once frees its connection, even if a round takes long.
            let delivery = self.worker.clone().deliver(claim, true);
            self.deliveries.spawn(delivery.map(|it| Delivered { response: None, ..it }));
        }
        Ok(())
    }

    async fn look_for_work(&mut self, tx: &mut dyn Session) -> Result<(), Error> {
        if self.wake_ups_due {
            let answered = ordering::process_wake_ups(tx).await?;
            self.destinations.offer(answered.destinations);
            self.wake_ups_due = answered.more;
        }
        if self.poll_due {
            lease::expire(tx).await?;
            if !self.destinations.is_full() {
                let scan = claim::scan(tx, self.scan_from.clone(), fairness::PAGE).await?;
                self.destinations.offer(scan.due);
                self.scan_from = scan.next;
            }
        }
        Ok(())
    }

    async fn claim(&mut self, tx: &mut dyn Session, lease: Lease) -> Result<Vec<Claim>, Error> {
        let slots = self.slots();
        // Work on a copy, because the claims count as load only once they are committed.
        let mut load = self.load.clone();
        let mut claims = Vec::new();
        while let Some((destination, room)) = self.destinations.next_turn(&load, slots) {
            let taken = claim::from_destination(tx, lease, &destination, room).await?;
            load.add(&destination, taken.len());
            if taken.len() == room {
                self.destinations.offer([destination]);
            }
            claims.extend(taken);
        }
        Ok(claims)
    }
}
