//! The worker's loop.
//!
//! Except for lease renewals, all its writes happen in *rounds*. A round is one transaction that
//! reports the deliveries that have ended, claims as many new messages as the concurrency limit
//! allows, and marks those that the client is ready to send. Whatever happens during a round shares
//! the next round's commit, so batches grow with the load.

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FutureExt, OptionFuture, join};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use super::call::Mode;
use super::deliver::EndedDelivery;
use super::deliveries::Deliveries;
use super::dispatch::Dispatcher;
use super::{Worker, events};
use crate::outbox::error::Error;
use crate::outbox::handle::hints::Hint;
use crate::outbox::model::{Backlog, Record};
use crate::outbox::store::db::Session;
use crate::outbox::store::lease::{self, Lease};
use crate::outbox::store::report::{Report, Written};
use crate::outbox::store::{expiry, ordering, schema};

/// The most hints from other handles that may wait for the loop.
const MAX_QUEUED_HINTS: usize = 256;
/// The most messages that one round fails as expired.
const MAX_EXPIRED: usize = 256;
/// The most time that live workers get to renew their leases after an outage of the database.
const MAX_RENEWAL_GRACE: Duration = Duration::from_secs(2);
/// How long a routine report waits for those of the other deliveries in flight.
const GATHER: Duration = Duration::from_millis(2);
/// How often a database that stays unusable is logged.
const REMINDER: Duration = Duration::from_secs(60);

impl Worker {
    /// Delivers messages until `shutdown` completes, then finishes those in flight.
    ///
    /// If the database is down or locked, it waits and tries again, and logs that once a minute.
    ///
    /// Dropping this future is like killing the process: deliveries are cancelled, and those whose
    /// requests have left get an unknown outcome.
    ///
    /// # Errors
    ///
    /// It fails for a bad setting, a closed pool, a database that a newer release has migrated, or
    /// results that could not be recorded within a [`lease`](Self::lease) of the shutdown.
    pub async fn run(self, shutdown: impl Future) -> Result<(), Error> {
        self.validate().map_err(Error::config)?;
        let mut own_hints = self.outbox.hints.local.subscribe();
        let mut run = WorkerLoop::new(Arc::new(self));
        let (sender, mut other_hints) = mpsc::channel(MAX_QUEUED_HINTS);
        let _maintenance = run.worker.start_maintenance(sender);
        let mut polls = interval(run.worker.poll_interval);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut shutdown = pin!(shutdown.map(drop));
        while !run.is_over() {
            let change = run.dispatcher.next_change();
            let pause = run.round_at().map(sleep_until);
            let has_work = run.has_work();
            // The round is the last branch, so that it includes every event that is ready.
            tokio::select! {
                biased;
                () = &mut shutdown, if run.is_claiming() => run.stop(),
                event = run.deliveries.next() => match event {
                    Ok(Some(ended)) => run.collect(ended),
                    Ok(None) => {}
                    Err(error) => run.fail(error),
                },
                Some(_) = run.hooks.join_next() => {}
                hint = own_hints.recv() => run.take_hint(hint.unwrap_or(Hint::Poll)),
                Some(hint) = other_hints.recv() => run.take_hint(hint),
                _ = polls.tick() => run.poll(),
                Some(()) = OptionFuture::from(change.map(sleep_until)), if !has_work => {}
                _ = OptionFuture::from(pause), if has_work => run.try_round().await,
            }
        }
        run.fatal.map_or(Ok(()), Err)
    }
}

struct WorkerLoop {
    worker: Arc<Worker>,
    dispatcher: Dispatcher,
    deliveries: Deliveries,
    hooks: JoinSet<()>,
    /// The reports to write. There is at most one for each slot, since claims wait for these.
    reports: Vec<Report>,
    /// While all the reports are routine, the next round may wait until this time for more.
    gather_until: Option<Instant>,
    poll_due: bool,
    wake_ups_due: bool,
    expiry_due: bool,
    expire_leases_from: Instant,
    /// Set while rounds fail: when to try the next.
    retry_at: Option<Instant>,
    warned_at: Option<Instant>,
    stopped_at: Option<Instant>,
    fatal: Option<Error>,
}

impl WorkerLoop {
    fn new(worker: Arc<Worker>) -> Self {
        Self {
            dispatcher: Dispatcher::new(&worker.queues, worker.spare_slots),
            deliveries: Deliveries::new(worker.clone(), Mode::Background),
            worker,
            hooks: JoinSet::new(),
            reports: Vec::new(),
            gather_until: None,
            poll_due: true,
            wake_ups_due: true,
            expiry_due: true,
            expire_leases_from: Instant::now(),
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
        !self.reports.is_empty() || self.deliveries.needs_write()
    }

    fn is_over(&self) -> bool {
        let is_idle = self.deliveries.is_empty() && self.hooks.is_empty();
        !self.is_claiming() && is_idle && !self.owes_writes()
    }

    fn has_work(&self) -> bool {
        let is_due = self.poll_due || self.wake_ups_due || self.expiry_due;
        self.owes_writes()
            || (self.is_claiming() && (is_due || self.dispatcher.has_work(self.slots())))
    }

    /// When the next round may start, if not at once.
    fn round_at(&self) -> Option<Instant> {
        let is_worth_waiting = !self.deliveries.is_empty() && !self.deliveries.needs_write();
        self.retry_at.or(self.gather_until.filter(|_| is_worth_waiting))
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

    fn collect(&mut self, ended: EndedDelivery) {
        self.dispatcher.ended(&ended);
        self.gather_until = match (ended.report.is_routine(), self.reports.is_empty()) {
            (false, _) => None,
            (true, true) => Some(Instant::now() + GATHER),
            (true, false) => self.gather_until,
        };
        self.reports.push(ended.report);
    }

    fn take_hint(&mut self, hint: Hint) {
        match hint {
            Hint::Due(backlog) => self.dispatcher.offer([backlog]),
            Hint::WakeUp => self.wake_ups_due = true,
            Hint::Poll => self.poll(),
        }
    }

    fn poll(&mut self) {
        self.poll_due = true;
        self.wake_ups_due = true;
        self.expiry_due = true;
        self.dispatcher.poll();
    }

    async fn try_round(&mut self) {
        let was_up = self.retry_at.take().is_none();
        self.gather_until = None;
        let Err(error) = self.round(was_up).await else {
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
        self.deliveries.deny_all();
        // The round may have dequeued backlogs for claims that were then rolled back.
        self.poll();
        let is_late = |since: Instant| since.elapsed() >= self.worker.lease_length;
        if !error.is_transient() || self.stopped_at.is_some_and(is_late) {
            // The leases of these messages will expire, and their tries then count as unknown.
            self.reports.clear();
            self.fail(error);
        }
    }

    async fn round(&mut self, was_up: bool) -> Result<(), Error> {
        let (worker, began) = (self.worker.clone(), Instant::now());
        let mut tx = worker.outbox.pools.writer.begin_for_worker().await?;
        // No worker could renew a lease while the database was down or locked.
        if !was_up || began.elapsed() > worker.lease_length / 3 {
            self.expire_leases_from =
                Instant::now() + MAX_RENEWAL_GRACE.min(worker.lease_length / 3);
        }
        if self.poll_due {
            schema::check(&mut *tx).await?;
        }
        let mut written = Written::default();
        // Reports come first if a claim may depend on them. Otherwise the database writes them
        // while this process starts the deliveries.
        let reports_can_wait = !self.poll_due && self.reports.iter().all(Report::is_routine);
        if !reports_can_wait {
            written = worker.write_reports(&mut *tx, &self.reports).await?;
            self.dispatcher.rewind(mem::take(&mut written.backlogs));
        }
        let mut for_others = Vec::new();
        let mut expired = Vec::new();
        let mut claims = Vec::new();
        if self.is_claiming() {
            for_others = self.wake_up(&mut *tx).await?;
            expired = self.expire(&mut *tx).await?;
            let (lease, slots) = (Lease::new(worker.lease_length), self.slots());
            claims = self.dispatcher.fill(&mut *tx, lease, slots).await?;
        }
        let late = OptionFuture::from(
            reports_can_wait.then(|| worker.write_reports(&mut *tx, &self.reports)),
        );
        let start = async { claims.into_iter().for_each(|claim| self.deliveries.start(claim)) };
        if let (Some(late), ()) = join(late, start).await {
            written = late?;
            self.dispatcher.rewind(mem::take(&mut written.backlogs));
        }
        self.deliveries.commit(tx).await?;

        self.poll_due = false;
        if !for_others.is_empty() {
            // This worker goes on, so it need not wait until they are sent.
            drop(worker.outbox.hints.notify_workers(for_others));
        }
        events::recorded(&self.reports, &written);
        expired.iter().for_each(events::expired);
        self.reports.clear();
        if worker.on_finish.is_some() {
            for record in written.finished.into_iter().chain(expired) {
                self.hooks.spawn(worker.clone().call_hook(record));
            }
        }
        Ok(())
    }

    /// Makes the next ordered messages due. Returns hints for the workers of other queues.
    async fn wake_up(&mut self, tx: &mut dyn Session) -> Result<Vec<Hint>, Error> {
        if !self.wake_ups_due {
            return Ok(Vec::new());
        }
        let woken = ordering::process_wake_ups(tx).await?;
        self.wake_ups_due = woken.has_more;
        let is_served = |backlog: &Backlog| self.worker.queues.contains(&backlog.queue);
        let (own, others): (Vec<_>, _) = woken.backlogs.into_iter().partition(is_served);
        self.dispatcher.rewind(own);
        Ok(others.into_iter().map(Hint::Due).collect())
    }

    /// Ends the leases and the messages whose time is up. Returns the messages that have expired.
    async fn expire(&mut self, tx: &mut dyn Session) -> Result<Vec<Record>, Error> {
        if self.poll_due && Instant::now() >= self.expire_leases_from {
            lease::expire(tx).await?;
        }
        let mut expired = Vec::new();
        if self.expiry_due {
            // Each may need a call of the hook, and those count against the concurrency.
            let has_hook = self.worker.on_finish.is_some();
            let limit = if has_hook { self.slots().min(MAX_EXPIRED) } else { MAX_EXPIRED };
            for queue in &*self.worker.queues {
                expired.extend(expiry::expire(tx, queue, limit - expired.len()).await?);
            }
            self.expiry_due = limit > 0 && expired.len() == limit;
        }
        Ok(expired)
    }
}
