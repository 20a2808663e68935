//! The clients, each as its documentation first shows it.

use std::sync::Arc;
use std::time::Duration;

use backon::ExponentialBuilder;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware};
use reqwest_resilience::{Resilience, ResilienceBuilder};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;

use crate::peers::{Backon, Fetch};
use crate::support::clients;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contender {
    FromClientBuilder,
    OnOwnClient,
    Retry,
    Backon,
    Fetch,
    /// The documentation of `fetch` gives 2 s as its default wait, but the code has 10 ms.
    PatientFetch,
    Bare,
}

impl Contender {
    pub(crate) const ALL: [Self; 7] = [
        Self::FromClientBuilder,
        Self::OnOwnClient,
        Self::Retry,
        Self::Backon,
        Self::Fetch,
        Self::PatientFetch,
        Self::Bare,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::FromClientBuilder => "This crate, `client_builder`",
            Self::OnOwnClient => "This crate, your client",
            Self::Retry => "reqwest-retry",
            Self::Backon => "backon",
            Self::Fetch => "fetch",
            Self::PatientFetch => "fetch, 2 s `base_delay`",
            Self::Bare => "Bare reqwest",
        }
    }

    pub(crate) fn is_ours(self) -> bool {
        matches!(self, Self::FromClientBuilder | Self::OnOwnClient)
    }

    pub(crate) fn client(self) -> Client {
        self.client_with(Resilience::builder())
    }

    /// The peers have no setting that matches `ours`.
    pub(crate) fn client_with(self, ours: ResilienceBuilder) -> Client {
        match self {
            Self::FromClientBuilder => Client::Reqwest(clients::from_client_builder(ours)),
            Self::OnOwnClient => Client::Reqwest(clients::plain(ours)),
            Self::Retry => {
                let policy = ExponentialBackoff::builder().build_with_max_retries(3);
                Client::with(RetryTransientMiddleware::new_with_policy(policy))
            }
            Self::Backon => Client::with(Backon(ExponentialBuilder::default())),
            Self::Fetch | Self::PatientFetch => Client::Fetch(self.fetch()),
            Self::Bare => Client::Reqwest(clients::bare()),
        }
    }

    /// A client that retries for as long as `time`.
    pub(crate) fn retrying_for(self, time: Duration) -> Client {
        match self {
            Self::Retry => {
                let policy = ExponentialBackoff::builder().build_with_total_retry_duration(time);
                Client::with(RetryTransientMiddleware::new_with_policy(policy))
            }
            Self::Backon => {
                let backoff = ExponentialBuilder::default().without_max_times();
                Client::with(Backon(backoff.with_total_delay(Some(time))))
            }
            Self::Fetch | Self::PatientFetch => {
                Client::Fetch(Fetch { retries_for: Some(time), ..self.fetch() })
            }
            _ => self.client_with(Resilience::builder().deadline(time).max_attempts(100)),
        }
    }

    fn fetch(self) -> Fetch {
        let base_delay = (self == Self::PatientFetch).then_some(Duration::from_secs(2));
        Fetch { base_delay, retries_for: None }
    }
}

/// A client that has no server yet.
pub(crate) enum Client {
    Reqwest(ClientBuilder),
    Fetch(Fetch),
}

impl Client {
    fn with(middleware: impl Middleware) -> Self {
        Self::Reqwest(clients::bare().with(middleware))
    }

    /// Each attempt goes through `last`. For `fetch`, time must be paused.
    pub(crate) fn ending_in(self, last: Arc<dyn Middleware>) -> ClientWithMiddleware {
        match self {
            Self::Reqwest(client) => client.with_arc(last).build(),
            Self::Fetch(fetch) => fetch.on_paused_time(clients::bare().with_arc(last).build()),
        }
    }
}
