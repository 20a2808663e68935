//! The deliveries that a worker has started, and the leases that it must write for them.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::Worker;
use super::call::Mode;
use super::checkpoint::MarkRequest;
use super::deliver::EndedDelivery;
use crate::outbox::error::Error;
use crate::outbox::store::claim::Claim;
use crate::outbox::store::db::Transaction;
use crate::outbox::store::health;
use crate::outbox::store::lease::{self, LeaseUpdate, MessageLease};
use crate::scope;

pub(crate) struct Deliveries {
    worker: Arc<Worker>,
    mode: Mode,
    tasks: JoinSet<EndedDelivery>,
    /// A delivery waits for the answer to each mark, so it has at most two requests in here.
    sender: mpsc::UnboundedSender<MarkRequest>,
    receiver: mpsc::UnboundedReceiver<MarkRequest>,
    /// The latest request of each delivery.
    requests: HashMap<MessageLease, MarkRequest>,
    /// The claims of the open transaction, each with the endpoint where it may have acted.
    started: HashMap<MessageLease, Option<String>>,
}

impl Deliveries {
    pub(crate) fn new(worker: Arc<Worker>, mode: Mode) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let (tasks, requests, started) = Default::default();
        Self { worker, mode, tasks, sender, receiver, requests, started }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub(crate) fn needs_write(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Starts to deliver a claim of the open transaction, which must end with
    /// [`commit`](Self::commit) or [`deny_all`](Self::deny_all).
    ///
    /// The first poll happens here. A client that admits the request at once has then asked for its
    /// mark already, so the claim and the mark are one write.
    pub(crate) fn start(&mut self, claim: Claim) {
        self.started.insert(claim.claimed.message_lease(), claim.claimed.endpoint.clone());
        let delivery = self.worker.clone().deliver(claim, self.sender.clone(), self.mode);
        let mut delivery = Box::pin(delivery);
        match scope::outside(&mut delivery).now_or_never() {
            Some(delivered) => self.tasks.spawn(async { delivered }),
            None => self.tasks.spawn(delivery),
        };
    }

    /// Waits until a delivery ends, or until one needs a write. Returns `None` for a write.
    pub(crate) async fn next(&mut self) -> Result<Option<EndedDelivery>, Error> {
        tokio::select! {
            biased;
            Some(ended) = self.tasks.join_next() => ended.map(Some).map_err(|_| Error::interrupted()),
            Some(request) = self.receiver.recv() => {
                self.requests.insert(request.claimed.message_lease(), request);
                Ok(None)
            }
        }
    }

    /// Writes the new leases and marks, commits, and lets the marked requests leave. After an error
    /// none does, and their reports undo whatever may have been committed.
    pub(crate) async fn commit(&mut self, mut tx: Box<dyn Transaction>) -> Result<(), Error> {
        while let Ok(request) = self.receiver.try_recv() {
            self.requests.insert(request.claimed.message_lease(), request);
        }
        let mut requests = mem::take(&mut self.requests);
        let started = mem::take(&mut self.started);
        // A delivery that has ended no longer needs its mark.
        requests.retain(|_, request| {
            !request.on_marked.as_ref().is_some_and(oneshot::Sender::is_closed)
        });

        // A pause or a rest may have begun while the client kept the request waiting.
        let is_late = |request: &MarkRequest| {
            request.on_marked.is_some() && !started.contains_key(&request.claimed.message_lease())
        };
        let late = requests.values().filter(|request| is_late(request));
        let backlogs = HashSet::<_>::from_iter(late.map(|request| &request.claimed.backlog));
        let restrictions = health::restrictions(&mut *tx, &Vec::from_iter(backlogs)).await?;
        requests.retain(|_, request| match restrictions.get(&request.claimed.backlog) {
            Some(restriction) if is_late(request) => !restriction.forbids(request.claimed.id),
            _ => true,
        });

        let asked = requests.iter().map(|(&message_lease, request)| LeaseUpdate {
            message_lease,
            is_first: started.contains_key(&message_lease),
            is_marked: request.on_marked.is_some(),
            endpoint: request.endpoint.clone(),
            key: request.key.clone(),
        });
        let unasked = started.iter().filter(|(lease, _)| !requests.contains_key(lease));
        let reserved = unasked.map(|(&message_lease, endpoint)| LeaseUpdate {
            message_lease,
            is_first: true,
            is_marked: false,
            endpoint: endpoint.clone(),
            key: None,
        });
        let updates = asked.chain(reserved).collect();
        let held = lease::write(&mut *tx, updates, self.worker.lease_length).await?;
        tx.commit().await?;
        let marked = requests.into_iter().filter(|(message_lease, _)| held.contains(message_lease));
        for on_marked in marked.filter_map(|(_, request)| request.on_marked) {
            let _ = on_marked.send(());
        }
        Ok(())
    }

    /// Denies every mark that is waited for, after the transaction has failed. Those deliveries
    /// end.
    pub(crate) fn deny_all(&mut self) {
        self.started.clear();
        self.requests.clear();
        while self.receiver.try_recv().is_ok() {}
    }
}
