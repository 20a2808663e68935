//! The connector layer of `client_builder`. It applies the connect timeout, and tells the attempt
//! which kind of client it is on, and when each connect starts and ends.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tokio::time::timeout;
use tower_layer::Layer;
use tower_service::Service;

use super::Sign;
use super::progress::{AttemptProgress, CURRENT_ATTEMPT};
use crate::report::{BoxError, CallError, Timeout};

/// The reference is dead once the user has replaced the redirect policy.
#[derive(Clone, Debug)]
pub(crate) struct ConnectLayer(pub(crate) Weak<()>);

impl<S> Layer<S> for ConnectLayer {
    type Service = Connector<S>;

    fn layer(&self, inner: S) -> Connector<S> {
        Connector { shared: Arc::new((inner, self.0.clone())), made_in_poll: None }
    }
}

#[derive(Debug)]
pub(crate) struct Connector<S> {
    shared: Arc<(S, Weak<()>)>,
    made_in_poll: Option<u32>,
}

/// reqwest clones its connector for every request. For a request on a pooled connection, that is
/// all that we see of the client.
impl<S> Clone for Connector<S> {
    fn clone(&self) -> Self {
        let made_in_poll = CURRENT_ATTEMPT.try_with(|attempt| {
            attempt.signs.note(Sign::OurClient);
            if self.shared.1.strong_count() > 0 {
                attempt.signs.note(Sign::OurPolicy);
            }
            attempt.polls()
        });
        Self { shared: Arc::clone(&self.shared), made_in_poll: made_in_poll.ok() }
    }
}

/// reqwest's future keeps a clone until it ends. So this shows in which task it has ended.
impl<S> Drop for Connector<S> {
    fn drop(&mut self) {
        let Some(made_in_poll) = self.made_in_poll else { return };
        let _ = CURRENT_ATTEMPT.try_with(|attempt| {
            if attempt.polls() != made_in_poll {
                attempt.signs.note(Sign::InSight);
            }
        });
    }
}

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
        let mut inner = S::clone(&self.shared.0);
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

pub(crate) async fn timed<T>(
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
