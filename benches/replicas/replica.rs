//! One replica: a process that makes calls, and tells its parent how each went.

use std::time::Duration;

use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Auth, BoxError, RateLimit, RefreshContext, RefreshTokenStorage, Resilience, Token, Valkey,
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until};

use crate::fleet::REPLICAS;
use crate::support::{child, clients, load};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Role {
    pub(crate) api: String,
    /// Without it, the replica shares nothing.
    pub(crate) store: Option<String>,
    /// Calls a second, for all replicas together.
    pub(crate) limit: Option<u32>,
    pub(crate) tokens: Tokens,
    pub(crate) load: Load,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Tokens {
    None,
    Plain,
    Rotating,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Load {
    /// So many tasks, each of which makes one call after another.
    Callers(u32),
    /// So many calls a second, at random times.
    Arrivals(f64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) succeeded: bool,
    pub(crate) took: Duration,
}

impl Role {
    pub(crate) fn play(self) {
        child::until_parent_ends(async move || {
            let (client, url) = (self.client(), self.api);
            let call = move || {
                let (request, start) = (client.get(&url), Instant::now());
                async move {
                    let succeeded = load::succeeds(request).await;
                    child::tell_parent(&Call { succeeded, took: start.elapsed() });
                }
            };
            match self.load {
                Load::Callers(count) => {
                    for call in vec![call.clone(); count as usize] {
                        tokio::spawn(async move {
                            loop {
                                call().await;
                                sleep(Duration::from_millis(1)).await;
                            }
                        });
                    }
                    // An idle replica must keep its client.
                    std::future::pending().await
                }
                Load::Arrivals(per_second) => {
                    let mut next = Instant::now();
                    loop {
                        next += Duration::from_secs_f64(
                            -(1.0 - rand::random::<f64>()).ln() / per_second,
                        );
                        sleep_until(next).await;
                        tokio::spawn(call());
                    }
                }
            }
        });
    }

    fn client(&self) -> ClientWithMiddleware {
        let mut builder = Resilience::builder();
        if let Some(url) = &self.store {
            builder = builder.shared_state(Valkey::new(url).unwrap());
        }
        if let Some(limit) = self.limit {
            builder = builder.rate_limit(match self.store {
                Some(_) => RateLimit::per_second(limit).shared(true),
                None => RateLimit::per_period(limit, Duration::from_secs(REPLICAS as u64)),
            });
        }
        if self.tokens != Tokens::None {
            let backend = Backend { http: clients::http().build().unwrap(), url: self.api.clone() };
            let issuer = backend.clone();
            let mut auth = Auth::bearer(&self.api, move |context| issuer.clone().refresh(context));
            if self.tokens == Tokens::Rotating {
                auth = auth.refresh_token_storage(backend);
            }
            builder = builder.auth(if self.store.is_some() { auth.shared([7; 32]) } else { auth });
        }
        clients::from_client_builder(builder).build()
    }
}

/// The issuer and the storage for refresh tokens, which the parent plays beside the API.
#[derive(Clone)]
struct Backend {
    http: reqwest::Client,
    url: String,
}

impl Backend {
    async fn ask(&self, path: &str) -> Result<String, BoxError> {
        let request =
            self.http.post(format!("{}{path}", self.url)).header("replica", std::process::id());
        Ok(request.send().await?.error_for_status()?.text().await?)
    }

    async fn refresh(self, context: RefreshContext) -> Result<Token, BoxError> {
        let number =
            self.ask(&format!("token/{}", context.refresh_token().unwrap_or_default())).await?;
        Ok(Token::new(&number).refresh_token(number))
    }
}

impl RefreshTokenStorage for Backend {
    async fn load(&self, _: Option<&str>) -> Result<String, BoxError> {
        self.ask("load/").await
    }

    async fn store(&self, _: Option<&str>, _: &str, new: &str) -> Result<(), BoxError> {
        self.ask(&format!("store/{new}")).await.map(drop)
    }
}
