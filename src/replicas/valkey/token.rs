//! A token in the store, and the lock on its refresh.

use std::sync::Arc;
use std::time::Duration;

use redis::{FromRedisValue, ToRedisArgs};
use uuid::Uuid;

use super::connection::StoreError;
use super::store::{Store, StoreKey, script};
use crate::util::time::millis;

/// Names one attempt to refresh a token, and the token that came of it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HolderId(String);

/// The digest of a refresh token.
pub(crate) type SpentMark = StoreKey;

/// A token as the store holds it.
#[derive(Clone)]
pub(crate) struct Sealed {
    pub(crate) bytes: Vec<u8>,
    pub(crate) time_left: Option<Duration>,
}

/// What a replica will take in place of the lock.
#[derive(Clone)]
pub(crate) enum Accept {
    /// Any live token that none of these holders has made.
    TokenOtherThan(Vec<HolderId>),
    LockOnly,
}

pub(crate) enum Taken {
    Token(HolderId, Sealed),
    Lock,
    /// Another replica has the lock, or may have it.
    Nothing,
}

pub(crate) enum Spend {
    Yours,
    AlreadySpent,
    Superseded,
}

/// One holder's requests about one token. They can be awaited on any runtime.
#[derive(Clone)]
pub(crate) struct TokenHandle {
    pub(crate) store: Arc<Store>,
    key: StoreKey,
    pub(crate) holder: HolderId,
}

impl TokenHandle {
    pub(crate) fn new(store: &Arc<Store>, key: &StoreKey) -> Self {
        let holder = HolderId(Uuid::new_v4().simple().to_string());
        Self { store: Arc::clone(store), key: key.clone(), holder }
    }

    pub(crate) async fn take(&self, accept: Accept) -> Result<Taken, StoreError> {
        let arguments = match accept {
            Accept::TokenOtherThan(known) => (true, ids(known)),
            Accept::LockOnly => (false, Vec::new()),
        };
        let (kind, maker, bytes, left): (String, String, Vec<u8>, i64) =
            self.run("take", arguments).await?;
        let time_left = u64::try_from(left).ok().map(Duration::from_millis);
        Ok(match &*kind {
            "token" => Taken::Token(HolderId(maker), Sealed { bytes, time_left }),
            "lock" => Taken::Lock,
            _ => Taken::Nothing,
        })
    }

    /// Whether a holder that is not in `known` has stored a live token, or a replica has forgotten
    /// the token less than `within` ago.
    pub(crate) async fn has_changed(
        &self,
        within: Duration,
        known: Vec<HolderId>,
    ) -> Result<bool, StoreError> {
        self.run("has_changed", (millis(within), ids(known))).await
    }

    /// Prolongs the lock. Gives `false` if another replica has had it since.
    pub(crate) async fn renew(&self, marks: &[SpentMark]) -> Result<bool, StoreError> {
        self.run("renew", texts(marks)).await
    }

    /// Sets the `marks`, unless the first is set already.
    pub(crate) async fn spend(&self, marks: &[SpentMark]) -> Result<Spend, StoreError> {
        Ok(match &*self.run::<String>("spend", texts(marks)).await? {
            "yours" => Spend::Yours,
            "superseded" => Spend::Superseded,
            _ => Spend::AlreadySpent,
        })
    }

    /// Takes back the mark of an `unspent` refresh token, stores the `token`, and ends the lock.
    /// Gives `false`, and stores nothing, if another replica has had the lock since.
    pub(crate) async fn finish(
        &self,
        token: Option<Sealed>,
        unspent: Option<&SpentMark>,
    ) -> Result<bool, StoreError> {
        let (bytes, left) = token.map(|token| (token.bytes, token.time_left)).unwrap_or_default();
        let left = left.and_then(|left| i64::try_from(millis(left)).ok()).unwrap_or(-1);
        let unspent = unspent.map_or_else(String::new, |mark| mark.0.to_string());
        self.run("finish", (bytes, left, unspent)).await
    }

    /// Removes the token and the marks.
    pub(crate) async fn forget(&self) -> Result<(), StoreError> {
        self.run("forget", None::<u8>).await
    }

    async fn run<T: FromRedisValue + Send + 'static>(
        &self,
        operation: &'static str,
        rest: impl ToRedisArgs + Send + 'static,
    ) -> Result<T, StoreError> {
        let Self { store, key, holder } = self.clone();
        let request = self.store.spawn(async move {
            let arguments = (operation, holder.0, millis(store.lock_life), rest);
            store.run(script!("token.lua"), &["token", "spent"], &key, arguments).await
        });
        request.await.map_err(|error| StoreError(error.to_string()))?
    }
}

fn ids(holders: Vec<HolderId>) -> Vec<String> {
    holders.into_iter().map(|holder| holder.0).collect()
}

fn texts(marks: &[SpentMark]) -> Vec<String> {
    marks.iter().map(|mark| mark.0.to_string()).collect()
}
