//! A token in the store, and the lock on its refresh.

use std::sync::Arc;
use std::time::Duration;

use redis::{FromRedisValue, ToRedisArgs};
use uuid::Uuid;

use super::group::Lane;
use super::script::TOKEN;
use super::store::Link;
use super::{Store, StoreError, StoreKey};
use crate::util::time::millis;

/// A random name for one attempt to refresh a token, and for the token that came of it.
pub(crate) type HolderId = String;

/// The digest of a refresh token.
pub(crate) type SpentMark = StoreKey;

/// The marks that the store has accepted for one refresh.
#[derive(Clone, Default)]
pub(crate) struct SpentMarks {
    pub(crate) marks: Vec<SpentMark>,
    /// When the token had last been forgotten before that, by the store's clock.
    forgotten: u64,
}

/// A token as the store holds it.
#[derive(Clone)]
pub(crate) struct Sealed {
    pub(crate) bytes: Vec<u8>,
    pub(crate) time_left: Option<Duration>,
}

pub(crate) enum Taken {
    Token(HolderId, Sealed),
    Lock,
    /// Another replica has the lock. Ask again within this time.
    Held(Duration),
    /// The store may have lost a lock, and grants none for this long.
    Closed(Duration),
}

pub(crate) enum Spend {
    Yours(SpentMarks),
    AlreadySpent,
    LockLost,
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
        let holder = Uuid::new_v4().simple().to_string();
        Self { store: Arc::clone(store), key: key.clone(), holder }
    }

    pub(crate) async fn take_lock(&self) -> Result<Taken, StoreError> {
        self.take((false, Vec::new())).await
    }

    /// Takes a live token that none of the `known` holders has made, or else the lock.
    pub(crate) async fn take_token_or_lock(
        &self,
        known: Vec<HolderId>,
    ) -> Result<Taken, StoreError> {
        self.take((true, known)).await
    }

    async fn take(&self, arguments: (bool, Vec<HolderId>)) -> Result<Taken, StoreError> {
        let (kind, maker, bytes, millis): (String, String, Vec<u8>, i64) =
            self.run(Lane::Asking, "take", arguments).await?;
        let time_left = u64::try_from(millis).ok().map(Duration::from_millis);
        Ok(match &*kind {
            "token" => Taken::Token(maker, Sealed { bytes, time_left }),
            "lock" => Taken::Lock,
            "closed" => Taken::Closed(time_left.unwrap_or_default()),
            _ => Taken::Held(time_left.unwrap_or_default()),
        })
    }

    /// Whether a holder that is not in `known` has stored a live token, or the token was forgotten
    /// or lost less than `within` ago.
    pub(crate) async fn has_changed(
        &self,
        within: Duration,
        known: Vec<HolderId>,
    ) -> Result<bool, StoreError> {
        self.run(Lane::Asking, "has_changed", (millis(within), known)).await
    }

    /// Prolongs the lock. Gives `false` if another replica has had it since.
    pub(crate) async fn renew(&self, marks: &[SpentMark]) -> Result<bool, StoreError> {
        self.run(Lane::Holding, "renew", texts(marks)).await
    }

    /// Sets the `marks`, unless the first is set already.
    pub(crate) async fn spend(&self, marks: &[SpentMark]) -> Result<Spend, StoreError> {
        let (kind, forgotten): (String, u64) =
            self.run(Lane::Holding, "spend", texts(marks)).await?;
        Ok(match &*kind {
            "yours" => Spend::Yours(SpentMarks { marks: marks.to_vec(), forgotten }),
            "lost" => Spend::LockLost,
            _ => Spend::AlreadySpent,
        })
    }

    /// Keeps these marks in memory, for the heartbeat to put back if the store loses them.
    pub(crate) fn remember(&self, spent: &SpentMarks) {
        self.store.link.group_of(&self.key).remember(&self.key, spent);
    }

    /// Takes back the mark of an `unspent` refresh token, keeps those that are `spent`, stores the
    /// `token`, and ends the lock. Gives `false`, and stores no token, if another replica has had
    /// the lock since.
    pub(crate) async fn finish(
        &self,
        token: Option<Sealed>,
        unspent: Option<&SpentMark>,
        spent: &SpentMarks,
    ) -> Result<bool, StoreError> {
        let (bytes, left) = token.map(|token| (token.bytes, token.time_left)).unwrap_or_default();
        let left = left.and_then(|left| i64::try_from(millis(left)).ok()).unwrap_or(-1);
        let unspent = unspent.map_or_else(String::new, |mark| mark.0.to_string());
        let arguments = (bytes, left, unspent, spent.forgotten, texts(&spent.marks));
        self.run(Lane::Holding, "finish", arguments).await
    }

    /// Removes the token and the marks.
    pub(crate) async fn forget(&self) -> Result<(), StoreError> {
        self.store.link.group_of(&self.key).forget(&self.key);
        self.run(Lane::Holding, "forget", None::<u8>).await
    }

    async fn run<T: FromRedisValue + Send + 'static>(
        &self,
        lane: Lane,
        operation: &'static str,
        rest: impl ToRedisArgs + Send + 'static,
    ) -> Result<T, StoreError> {
        let Self { store, key, holder } = self.clone();
        let request = self.store.spawn(async move {
            let arguments = (operation, holder, millis(store.lock_life), rest);
            store.link.run_on_token(lane, &key, arguments).await
        });
        request.await.map_err(|error| StoreError(error.to_string()))?
    }
}

impl Link {
    pub(super) async fn put_back(
        &self,
        key: &StoreKey,
        spent: &SpentMarks,
    ) -> Result<(), StoreError> {
        // This needs no holder and no lock life.
        let arguments = ("put_back", "", 0, spent.forgotten, texts(&spent.marks));
        self.run_on_token(Lane::Holding, key, arguments).await
    }

    async fn run_on_token<T: FromRedisValue>(
        &self,
        lane: Lane,
        key: &StoreKey,
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        let _permit = self.group_of(key).enter(lane).await?;
        let [token, spent] = ["token", "spent"].map(|kind| format!("{kind}:{}", key.0));
        self.run(&TOKEN, key.group(), &["era", &token, &spent], arguments).await
    }
}

fn texts(marks: &[SpentMark]) -> Vec<String> {
    marks.iter().map(|mark| mark.0.to_string()).collect()
}
