//! Holds a user's function, and tells which of the user's hooks have made the current call.
//!
//! A hook may call through the same client. Such a call must not wait for anything that waits for
//! the hook, so it goes first in each queue. It also gets no token from a refresher that made it,
//! and no signature from a signer that made it.

use std::any::Any;
use std::sync::Arc;
use std::{fmt, ptr};

use super::origin::Origin;

tokio::task_local! {
    static CALLERS: Callers;
}

/// The hooks that wait for the current code.
#[derive(Clone, Default)]
struct Callers {
    /// The `Auth` of each refresh. One refresher's call can start the refresh of another token.
    refreshes: Vec<Arc<dyn Any + Send + Sync>>,
    /// The origin of the innermost signer.
    signer: Option<Origin>,
}

fn callers() -> Callers {
    CALLERS.try_with(Callers::clone).unwrap_or_default()
}

/// Runs a hook that a call waits for while it holds its permits.
pub(crate) async fn run<F: Future>(hook: impl FnOnce() -> F) -> F::Output {
    CALLERS.scope(callers(), async { hook().await }).await
}

/// Like [`run`], for the signer of `origin`.
pub(crate) async fn run_signer<F: Future>(
    origin: Option<Origin>,
    hook: impl FnOnce() -> F,
) -> F::Output {
    CALLERS.scope(Callers { signer: origin, ..callers() }, async { hook().await }).await
}

/// Marks `task` as a refresh of `owner`'s token. Call this before the task is spawned, so that the
/// task knows the refreshes that wait for it.
pub(crate) fn mark_refresh<F: Future>(
    owner: Arc<dyn Any + Send + Sync>,
    task: F,
) -> impl Future<Output = F::Output> {
    let mut refreshes = callers().refreshes;
    refreshes.push(owner);
    CALLERS.scope(Callers { refreshes, signer: None }, task)
}

/// Whether a refresher, a signer or a body factory has called this code.
pub(crate) fn is_running() -> bool {
    CALLERS.try_with(|_| ()).is_ok()
}

/// Whether any refresher has called this code.
pub(crate) fn in_refresher() -> bool {
    CALLERS.try_with(|callers| !callers.refreshes.is_empty()).unwrap_or(false)
}

/// Whether a refresh of `owner`'s token waits for this code.
pub(crate) fn in_refresher_of<T>(owner: &Arc<T>) -> bool {
    let is_owner = |other| ptr::addr_eq(other, Arc::as_ptr(owner));
    CALLERS
        .try_with(|callers| callers.refreshes.iter().map(Arc::as_ptr).any(is_owner))
        .unwrap_or(false)
}

/// Whether the signer of `origin` has called this code.
pub(crate) fn in_signer_of(origin: &Origin) -> bool {
    CALLERS.try_with(|callers| callers.signer.as_ref() == Some(origin)).unwrap_or(false)
}

/// A function of the user's, in a form that lets the struct around it derive `Clone` and `Debug`.
pub(crate) struct Hook<F: ?Sized>(pub(crate) Arc<F>);

impl<F: ?Sized> Clone for Hook<F> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<F: ?Sized> fmt::Debug for Hook<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_hook_inside_another_keeps_its_callers() {
        let (owner, origin) = (Arc::new(1), Origin::from("https://api.example.com"));
        let factory = || async { (in_refresher_of(&owner), in_signer_of(&origin)) };
        let signer = run_signer(Some(origin.clone()), || run(factory));
        assert_eq!(mark_refresh(owner.clone(), signer).await, (true, true));
        assert!(!is_running());
    }

    #[tokio::test]
    async fn a_spawned_refresh_knows_the_refreshes_that_wait_for_it_but_not_the_signer() {
        let [outer, inner, other] = [1, 2, 3].map(Arc::new);
        let origin = Origin::from("https://api.example.com");
        let (owners, signed) = ([outer.clone(), inner.clone(), other], origin.clone());
        let task = async move { (owners.each_ref().map(in_refresher_of), in_signer_of(&signed)) };
        let signer = run_signer(Some(origin), || tokio::spawn(mark_refresh(inner, task)));
        assert_eq!(mark_refresh(outer, signer).await.unwrap(), ([true, true, false], false));
    }
}
