//! The user's storage for refresh tokens.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::error::RefreshError;
use crate::report::{BoxError, Explanation, find};

/// The limit on one call of the storage.
pub(crate) const STORAGE_TIMEOUT: Duration = Duration::from_secs(10);

/// Your own storage for refresh tokens, such as a table in your database.
/// [`Auth::refresh_token_storage`](crate::Auth::refresh_token_storage) says when it is used.
///
/// ```
/// use std::collections::HashMap;
/// use std::sync::Mutex;
/// use reqwest_resilience::{BoxError, RefreshError, RefreshTokenStorage};
///
/// struct ByTenant(Mutex<HashMap<String, String>>);
///
/// impl RefreshTokenStorage for ByTenant {
///     async fn load(&self, tenant: Option<&str>) -> Result<String, BoxError> {
///         let token = tenant.and_then(|tenant| self.0.lock().unwrap().get(tenant).cloned());
///         Ok(token.ok_or_else(|| RefreshError::permanent("this tenant has not signed in"))?)
///     }
///
///     async fn store(&self, tenant: Option<&str>, old: &str, new: &str) -> Result<(), BoxError> {
///         let mut tokens = self.0.lock().unwrap();
///         if let Some(token) = tokens.get_mut(tenant.unwrap_or_default()).filter(|token| *token == old) {
///             *token = new.to_owned();
///         }
///         Ok(())
///     }
/// }
/// ```
///
/// # Errors
///
/// Each `load` and `store` has 10 s. One that fails is tried again, after 0.5 s and then less
/// often, and calls wait for it until their deadlines. Where that cannot help, as for an unknown
/// tenant, let `load` give a [permanent](RefreshError::permanent) error.
pub trait RefreshTokenStorage: Send + Sync + 'static {
    /// Gives the refresh token of the [partition](crate::CallOptions::partition) that a call named.
    fn load(
        &self,
        partition: Option<&str>,
    ) -> impl Future<Output = Result<String, BoxError>> + Send;

    /// Replaces the token `old`, which `load` has just given, with `new`.
    ///
    /// If you can, write only while `old` is still there, and succeed either way. Then not even a
    /// process that freezes in this call can overwrite a newer token.
    fn store(
        &self,
        partition: Option<&str>,
        old: &str,
        new: &str,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;
}

impl<S: RefreshTokenStorage> RefreshTokenStorage for Arc<S> {
    async fn load(&self, partition: Option<&str>) -> Result<String, BoxError> {
        S::load(self, partition).await
    }

    async fn store(&self, partition: Option<&str>, old: &str, new: &str) -> Result<(), BoxError> {
        S::store(self, partition, old, new).await
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct RefreshToken(pub(crate) String);

impl fmt::Debug for RefreshToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

type StorageFuture<'a, T> = BoxFuture<'a, Result<T, BoxError>>;

/// A [`RefreshTokenStorage`] of any type. A hang or a panic in it becomes an error.
pub(crate) trait Storage: Send + Sync {
    fn load<'a>(&'a self, partition: Option<&'a str>) -> StorageFuture<'a, RefreshToken>;

    fn store<'a>(
        &'a self,
        partition: Option<&'a str>,
        old: &'a RefreshToken,
        new: &'a RefreshToken,
    ) -> StorageFuture<'a, ()>;
}

impl<S: RefreshTokenStorage> Storage for S {
    fn load<'a>(&'a self, partition: Option<&'a str>) -> StorageFuture<'a, RefreshToken> {
        guarded(async move { RefreshTokenStorage::load(self, partition).await.map(RefreshToken) })
    }

    fn store<'a>(
        &'a self,
        partition: Option<&'a str>,
        old: &'a RefreshToken,
        new: &'a RefreshToken,
    ) -> StorageFuture<'a, ()> {
        guarded(async move { RefreshTokenStorage::store(self, partition, &old.0, &new.0).await })
    }
}

/// Gives a call of the storage its time limit. Any failure is transient, unless the storage has
/// returned a `RefreshError` itself.
fn guarded<'a, T>(
    call: impl Future<Output = Result<T, BoxError>> + Send + 'a,
) -> StorageFuture<'a, T> {
    Box::pin(async move {
        let error = match timeout(STORAGE_TIMEOUT, AssertUnwindSafe(call).catch_unwind()).await {
            Ok(Ok(Ok(value))) => return Ok(value),
            Ok(Ok(Err(error))) => error,
            Ok(Err(_)) => "the storage for refresh tokens panicked".into(),
            Err(_) => {
                format!("the storage for refresh tokens took longer than {STORAGE_TIMEOUT:?}")
                    .into()
            }
        };
        if find::<RefreshError>(&*error).is_some() {
            return Err(error);
        }
        let text = "the storage for refresh tokens failed (`History::cause` leads to its error)";
        Err(RefreshError::transient(Explanation::new(text).because(error)).into())
    })
}
