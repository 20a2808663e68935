//! An issuer of single-use refresh tokens, an API that checks its access tokens, and a user's
//! storage. Refresh token `r3` gives access token `a4` and refresh token `r4`.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use reqwest_resilience::{
    Auth, BoxError, RefreshContext, RefreshError, RefreshTokenStorage, Token,
};

use super::{Api, ok, status};

#[derive(Clone, Default)]
pub struct Issuer(Arc<Mutex<Grant>>);

#[derive(Default)]
pub struct Grant {
    /// The number of the newest tokens.
    pub newest: u32,
    /// Access tokens up to this number are refused.
    pub revoked: u32,
    /// Every refresh token that has reached the issuer.
    pub received: Vec<String>,
    /// For the next refreshes, one each.
    pub faults: VecDeque<Fault>,
    pub delay: Duration,
    pub life: Option<Duration>,
}

pub enum Fault {
    LosesReply,
    /// It never reaches the issuer.
    Fails(BoxError),
    KeepsRefreshToken,
}

impl Issuer {
    pub fn grant(&self) -> MutexGuard<'_, Grant> {
        self.0.lock().unwrap()
    }

    pub fn revoke(&self) {
        let mut grant = self.grant();
        grant.revoked = grant.newest;
    }

    /// Without storage, it works as client credentials do.
    pub fn auth(&self) -> Auth {
        let issuer = self.clone();
        Auth::bearer("http://127.0.0.1:1", move |context| issuer.clone().refresh(context))
    }

    pub fn api(&self) -> Api {
        let issuer = self.clone();
        Api::from_fn(move |seen| {
            let number = seen.header("authorization").unwrap().trim_start_matches("Bearer a");
            if number.parse::<u32>().unwrap() > issuer.grant().revoked { ok() } else { status(401) }
        })
    }

    async fn refresh(self, context: RefreshContext) -> Result<Token, BoxError> {
        let (result, delay) = {
            let mut grant = self.grant();
            (grant.issue(context.refresh_token()), grant.delay)
        };
        tokio::time::sleep(delay).await;
        Ok(self.grant().life.into_iter().fold(result?, Token::expires_in))
    }
}

impl Grant {
    fn issue(&mut self, refresh_token: Option<&str>) -> Result<Token, BoxError> {
        let fault = match self.faults.pop_front() {
            Some(Fault::Fails(error)) => return Err(error),
            fault => fault,
        };
        self.received.extend(refresh_token.map(str::to_owned));
        self.newest += 1;
        let token = Token::new(format!("a{}", self.newest));
        match fault {
            Some(Fault::LosesReply) => Err(RefreshError::transient("the connection broke").into()),
            Some(_) => Ok(token),
            None => Ok(token.refresh_token(format!("r{}", self.newest))),
        }
    }
}

/// It starts with `r0`, and writes without comparing.
#[derive(Clone)]
pub struct Storage(Arc<Mutex<Row>>);

#[derive(Default)]
pub struct Row {
    pub token: String,
    pub fails_to_load: bool,
    pub fails_to_store: bool,
    /// It writes, and then reports a failure.
    pub loses_replies: bool,
}

impl Storage {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Row { token: "r0".into(), ..Row::default() })))
    }

    pub fn row(&self) -> MutexGuard<'_, Row> {
        self.0.lock().unwrap()
    }
}

impl RefreshTokenStorage for Storage {
    async fn load(&self, _: Option<&str>) -> Result<String, BoxError> {
        let row = self.row();
        if row.fails_to_load { Err("the database is down".into()) } else { Ok(row.token.clone()) }
    }

    async fn store(&self, _: Option<&str>, _: &str, new: &str) -> Result<(), BoxError> {
        let mut row = self.row();
        if !row.fails_to_store {
            row.token = new.into();
        }
        if row.fails_to_store || row.loses_replies {
            Err("the database is down".into())
        } else {
            Ok(())
        }
    }
}
