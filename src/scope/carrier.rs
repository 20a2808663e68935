//! Carries the scope in `task-local-extensions`.
//!
//! That crate swaps a thread-local in before each poll and out after it, with no guard. A panic
//! between the two would leave our scope behind for unrelated tasks on the thread, so the panic is
//! caught inside and resumed outside.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;

use futures_util::FutureExt;
use task_local_extensions::{Extensions, get_local_item, with_extensions};

use super::Scope;

pub(crate) fn current() -> Option<Arc<Scope>> {
    get_local_item().now_or_never().flatten()
}

pub(crate) async fn carry<F: Future>(scope: Arc<Scope>, future: F) -> F::Output {
    with(Extensions::new().with(scope), future).await
}

/// Runs `future` in no scope, as a task of its own would.
pub(crate) async fn outside<F: Future>(future: F) -> F::Output {
    with(Extensions::new(), future).await
}

async fn with<F: Future>(extensions: Extensions, future: F) -> F::Output {
    let future = AssertUnwindSafe(future).catch_unwind();
    let (_, output) = with_extensions(extensions, future).await;
    output.unwrap_or_else(|panic| resume_unwind(panic))
}
