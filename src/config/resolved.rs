//! A call's settings, with its own, its scope's and the client's layered and the defaults applied.
//!
//! Most calls set nothing, and share the terms that the client worked out once.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::config::options::CallOptions;
use crate::report::Timeout;
use crate::retry::repeat::Repeat;
use crate::scope::Scope;
use crate::transport::timeouts::{Deadline, Timeouts};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub(crate) struct ResolvedOptions {
    pub(crate) scope: Option<Arc<Scope>>,
    pub(crate) repeat: Repeat,
    connect: Duration,
    read: Duration,
    deadline: Option<Duration>,
    total: Option<Duration>,
    pub(crate) options: CallOptions,
}

impl ResolvedOptions {
    /// `own_timeout` is the request's. It replaces the client's limits, as it does in reqwest.
    pub(crate) fn new(
        client: &CallOptions,
        scope: Option<Arc<Scope>>,
        call: Option<&CallOptions>,
        own_timeout: Option<Duration>,
    ) -> Box<Self> {
        let mut options = call.cloned().unwrap_or_default();
        if let Some(scope) = &scope {
            options = options.or(&scope.options);
        }
        let (deadline, total, read) = match own_timeout {
            Some(_) => (None, None, Duration::MAX),
            None => (client.deadline.unwrap_or(Some(DEADLINE)), client.total_timeout, READ_TIMEOUT),
        };
        let deadline = options.deadline.unwrap_or(deadline);
        let total = options.total_timeout.or(total).into_iter().chain(own_timeout).min();

        let options = options.or(client);
        let max_repeat = scope.as_ref().and_then(|scope| scope.max_repeat);
        Box::new(Self {
            repeat: options.repeat.unwrap_or_default().capped(max_repeat),
            connect: options.connect_timeout.unwrap_or(CONNECT_TIMEOUT),
            read: options.read_timeout.unwrap_or(read),
            deadline,
            total,
            scope,
            options,
        })
    }

    /// The timeouts of a call that starts `now`.
    #[inline]
    pub(crate) fn timeouts(&self, now: Instant) -> Timeouts {
        let total = self.total.map(|limit| Deadline::new(now, limit, Timeout::Total));
        let mut deadline = self.deadline.map(|limit| Deadline::new(now, limit, Timeout::Deadline));
        if total.is_some() || self.scope.is_some() {
            let shared = self.scope.as_ref().and_then(|scope| scope.deadline);
            deadline = Deadline::earliest([total, deadline, shared]);
        }
        Timeouts { connect: self.connect, read: self.read, deadline, total }
    }
}
