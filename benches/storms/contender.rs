//! The clients that weather each storm.

use std::time::Duration;

use futures_util::future::join_all;
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::ResilienceBuilder;
use reqwest_retry::Jitter;

use crate::support::clients;
use crate::support::report::{self, Measure};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contender {
    Ours,
    Retry,
    /// Its budget is best in an outage and worst on a flaky server, so it runs both ways.
    BuiltIn,
    BuiltInUnbudgeted,
}

impl Contender {
    /// The columns of a table of calls over sockets, this crate first.
    pub(crate) const ALL: &[Self] =
        &[Self::Ours, Self::Retry, Self::BuiltIn, Self::BuiltInUnbudgeted];
    /// The built-in retry sits beneath all middleware, so it needs a socket.
    pub(crate) const MIDDLEWARE: &[Self] = &[Self::Ours, Self::Retry];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ours => "This crate",
            Self::Retry => "reqwest-retry",
            Self::BuiltIn => "Built-in retry",
            Self::BuiltInUnbudgeted => "Built-in, no budget",
        }
    }

    /// `ours` is for this crate alone: no peer has a breaker or a limiter to turn on.
    pub(crate) fn client(self, ours: ResilienceBuilder) -> ClientBuilder {
        let built_in = |policy| clients::stack_on(clients::http_with_timeouts().retry(policy));
        match self {
            Self::Ours => clients::from_client_builder(ours),
            Self::Retry => clients::reqwest_retry(),
            Self::BuiltIn => built_in(clients::built_in_policy()),
            Self::BuiltInUnbudgeted => built_in(clients::built_in_policy().no_budget()),
        }
    }

    /// The best that reqwest-retry can do about a quota is to scatter its retries over the time
    /// that the quota needs for all the calls.
    pub(crate) fn client_for_quota(
        self,
        ours: ResilienceBuilder,
        needs: Duration,
    ) -> ClientBuilder {
        match self {
            Self::Retry => clients::bare().with(clients::retry_middleware(needs, Jitter::Full)),
            _ => self.client(ours),
        }
    }
}

/// One scenario's results, this crate's first.
pub(crate) struct Results<T>(Vec<T>);

impl<T> Results<T> {
    /// For scenarios that count requests, and spend their time asleep.
    pub(crate) async fn side_by_side(run: impl AsyncFn(Contender) -> T) -> Self {
        Self(join_all(Contender::ALL.iter().map(|&contender| run(contender))).await)
    }

    /// For scenarios in which one client's burst would disturb another's timing.
    pub(crate) async fn in_turn(of: &[Contender], run: impl AsyncFn(Contender) -> T) -> Self {
        let mut results = Vec::new();
        for &contender in of {
            results.push(run(contender).await);
        }
        Self(results)
    }

    pub(crate) fn print(mut self, scenario: &str, measures: &[Measure<T>]) {
        let ours = self.0.remove(0);
        report::compare(scenario, measures, &ours, self.0.into_iter().map(Some));
    }
}

pub(crate) fn start_table(title: &str, contenders: &[Contender]) {
    report::comparison(title, &Vec::from_iter(contenders[1..].iter().map(|peer| peer.name())));
}
