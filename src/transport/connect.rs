//! The connector layer that `prepare` adds. It applies the connect timeout, and reports each
//! connect's start and end to the attempt.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tokio::time::timeout;
use tower_layer::Layer;
use tower_service::Service;

use super::progress::{AttemptProgress, CURRENT_ATTEMPT};
use crate::report::{BoxError, CallError, Timeout};

#[derive(Clone, Copy, Debug)]
pub(crate) struct ConnectLayer;

impl<S> Layer<S> for ConnectLayer {
    type Service = Connector<S>;

    fn layer(&self, inner: S) -> Connector<S> {
        Connector(Arc::new(inner))
    }
}

/// reqwest clones its connector for every request, pooled or not. The `Arc` makes that cheap.
#[derive(Clone, Debug)]
pub(crate) struct Connector<S>(Arc<S>);

impl<S, Target> Service<Target> for Connector<S>
where
    S: Service<Target, Error = BoxError, Future: Send> + Clone + Send + 'static,
    Target: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Target) -> Self::Future {
        let mut inner = S::clone(&self.0);
        let connect = async move {
            poll_fn(|cx| inner.poll_ready(cx)).await?;
            inner.call(target).await
        };
        match CURRENT_ATTEMPT.try_with(Arc::clone) {
            Ok(progress) => Box::pin(timed(connect, progress)),
            // The request did not pass through the middleware, so leave its connect unchanged.
            Err(_) => Box::pin(connect),
        }
    }
}

pub(super) async fn timed<T>(
    connect: impl Future<Output = Result<T, BoxError>>,
    progress: Arc<AttemptProgress>,
) -> Result<T, BoxError> {
    let limit = progress.connect_timeout;
    let mut connecting = Connecting::start(progress);
    let mut connect = pin!(timeout(limit, connect));
    let result = poll_fn(|cx| {
        // If a pooled connection comes free first, hyper gives the attempt that one, and moves
        // this future to a task of its own.
        if CURRENT_ATTEMPT.try_with(|_| ()).is_err() {
            connecting.end(true);
        }
        let polled = connect.as_mut().poll(cx);
        if let (Poll::Pending, Some(progress)) = (&polled, &connecting.0) {
            progress.still_connecting();
        }
        polled
    });
    let result =
        result.await.unwrap_or_else(|_| Err(CallError::timeout(Timeout::Connect(limit)).into()));
    connecting.end(result.is_ok());
    result
}

struct Connecting(Option<Arc<AttemptProgress>>);

impl Connecting {
    fn start(progress: Arc<AttemptProgress>) -> Self {
        progress.connect_started();
        Self(Some(progress))
    }

    fn end(&mut self, connected: bool) {
        if let Some(progress) = self.0.take() {
            progress.connect_ended(connected);
        }
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        self.end(false);
    }
}
