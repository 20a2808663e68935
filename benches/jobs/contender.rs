//! The clients, each as its documentation first shows it.

use std::time::Duration;

use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{Resilience, ResilienceBuilder};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;

use crate::support::clients;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contender {
    FromClientBuilder,
    OnOwnClient,
    Retry,
    Bare,
}

impl Contender {
    pub(crate) const ALL: [Self; 4] =
        [Self::FromClientBuilder, Self::OnOwnClient, Self::Retry, Self::Bare];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::FromClientBuilder => "This crate, `client_builder`",
            Self::OnOwnClient => "This crate, your client",
            Self::Retry => "reqwest-retry",
            Self::Bare => "Bare reqwest",
        }
    }

    pub(crate) fn is_ours(self) -> bool {
        matches!(self, Self::FromClientBuilder | Self::OnOwnClient)
    }

    pub(crate) fn client(self) -> ClientBuilder {
        self.client_with(Resilience::builder())
    }

    /// The peers have no setting that matches `ours`.
    pub(crate) fn client_with(self, ours: ResilienceBuilder) -> ClientBuilder {
        match self {
            Self::FromClientBuilder => clients::from_client_builder(ours),
            Self::OnOwnClient => clients::plain(ours),
            Self::Retry => {
                let policy = ExponentialBackoff::builder().build_with_max_retries(3);
                clients::bare().with(RetryTransientMiddleware::new_with_policy(policy))
            }
            Self::Bare => clients::bare(),
        }
    }

    /// A client that retries for as long as `time`.
    pub(crate) fn retrying_for(self, time: Duration) -> ClientBuilder {
        if self != Self::Retry {
            return self.client_with(Resilience::builder().deadline(time).max_attempts(100));
        }
        let policy = ExponentialBackoff::builder().build_with_total_retry_duration(time);
        clients::bare().with(RetryTransientMiddleware::new_with_policy(policy))
    }
}
