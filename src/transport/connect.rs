//! The connector layer of `client_builder`. It applies the connect timeout, and tells the attempt
//! which kind of client it is on, and when each connect starts and ends.
//!
//! `client_builder` also sets reqwest's connect timeout, since only then does hyper move on from an
//! address that hangs. That timeout is the same for every call, and must not cut a longer one of
//! ours. It has two timers:
//!
//! - reqwest's is around this layer, and acts only when the request is polled. So once it is due,
//!   the attempt polls the [`PendingConnect`] alone, until that ends.
//! - hyper's is for each address's TCP handshake. If the last address runs out, the attempt sends
//!   its request again, for the rest of its time.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, maybe_done};
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until};
use tower_layer::Layer;
use tower_service::Service;

use super::Sign;
use super::grace::Grace;
use super::progress::{AttemptProgress, CURRENT_ATTEMPT};
use crate::report::{BoxError, CallError, Timeout, chain};
use crate::util::sync::Lock;
use crate::util::time::after;

#[derive(Clone, Debug)]
pub(crate) struct ConnectLayer {
    /// The reference is dead once the user has replaced the redirect policy.
    pub(crate) policy: Weak<()>,
    /// Just below reqwest's connect timeout.
    pub(crate) fixed_timeout: Duration,
}

impl<S> Layer<S> for ConnectLayer {
    type Service = Connector<S>;

    fn layer(&self, inner: S) -> Connector<S> {
        Connector { shared: Arc::new((inner, self.clone())), made_in_poll: None }
    }
}

#[derive(Debug)]
pub(crate) struct Connector<S> {
    shared: Arc<(S, ConnectLayer)>,
    /// The attempt's count of polls when reqwest made this clone.
    made_in_poll: Option<u32>,
}

/// reqwest clones its connector for every request. For a request on a pooled connection, that is
/// all that we see of the client.
impl<S> Clone for Connector<S> {
    fn clone(&self) -> Self {
        let (_, layer) = &*self.shared;
        let made_in_poll = CURRENT_ATTEMPT.try_with(|attempt| {
            attempt.signs.note(Sign::OurClient);
            if layer.policy.strong_count() > 0 {
                attempt.signs.note(Sign::OurPolicy);
            }
            attempt.polls()
        });
        Self { shared: Arc::clone(&self.shared), made_in_poll: made_in_poll.ok() }
    }
}

/// reqwest's future keeps a clone until it ends. A drop in a later poll of the attempt therefore
/// shows that the future ran in the attempt's own task.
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
    S: Service<Target, Response: Send, Error = BoxError, Future: Send> + Clone + Send + 'static,
    Target: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Target) -> Self::Future {
        let (inner, layer) = &*self.shared;
        let mut inner = inner.clone();
        let connect = async move {
            poll_fn(|cx| inner.poll_ready(cx)).await?;
            inner.call(target).await
        };
        match CURRENT_ATTEMPT.try_with(Arc::clone) {
            Ok(progress) => share(connect, &progress, layer.fixed_timeout),
            // The request did not pass through the middleware, so leave its connect unchanged.
            Err(_) => Box::pin(connect),
        }
    }
}

/// A connect that both reqwest and the attempt can poll.
pub(crate) struct PendingConnect<F: ?Sized = dyn Future<Output = ()> + Send + Unpin> {
    pub(crate) fixed_timeout: Duration,
    start: Instant,
    future: Lock<F>,
}

impl PendingConnect {
    /// Polls the connect if reqwest's timer is due. Returns true if it is still under way. The
    /// request must not be polled then, or reqwest would end the connect.
    #[inline(never)]
    pub(crate) fn holds_request(&self, cx: &mut Context<'_>) -> bool {
        self.start.elapsed() >= self.fixed_timeout
            && Pin::new(&mut *self.future.lock()).poll(cx).is_pending()
    }
}

fn share<T: Send + 'static>(
    connect: impl Future<Output = Result<T, BoxError>> + Send + 'static,
    progress: &Arc<AttemptProgress>,
    fixed_timeout: Duration,
) -> BoxFuture<'static, Result<T, BoxError>> {
    let future = Lock::new(maybe_done(timed(connect, Arc::clone(progress), fixed_timeout).boxed()));
    let pending = Arc::new(PendingConnect { fixed_timeout, start: Instant::now(), future });
    progress.follow_connect(Arc::downgrade(&pending) as _);
    Box::pin(poll_fn(move |cx| {
        let mut future = pending.future.lock();
        ready!(future.poll_unpin(cx));
        Poll::Ready(Pin::new(&mut *future).take_output().expect("only this takes the result"))
    }))
}

/// Runs a connect under the attempt's connect timeout, and reports its start and its end.
pub(crate) async fn timed<T>(
    connect: impl Future<Output = Result<T, BoxError>>,
    progress: Arc<AttemptProgress>,
    fixed_timeout: Duration,
) -> Result<T, BoxError> {
    let (start, limit) = (Instant::now(), progress.connect_timeout);
    let mut due = progress.connect_started(start);
    let mut connecting = Connecting(Some(progress));
    let (mut connect, mut timer, grace) = (pin!(connect), pin!(sleep_until(due)), Grace::default());
    let result = poll_fn(|cx| {
        // If a pooled connection comes free first, hyper gives the attempt that one, and moves
        // this future to a task of its own.
        if CURRENT_ATTEMPT.try_with(|_| ()).is_err() {
            connecting.end(true);
        }
        let polled = connect.as_mut().poll(cx);
        if polled.is_ready() {
            return polled;
        }
        connecting.0.iter().for_each(|progress| progress.still_connecting());
        loop {
            ready!(unconstrained(timer.as_mut()).poll_unpin(cx));
            let Some(more) = grace.extend(due.elapsed(), limit) else {
                return Poll::Ready(Err(CallError::timeout(Timeout::Connect(limit)).into()));
            };
            due = after(Instant::now(), more);
            timer.as_mut().reset(due);
        }
    })
    .await;
    if let (Err(error), Some(progress)) = (&result, &connecting.0)
        && (after(start, fixed_timeout)..due).contains(&Instant::now())
        && chain(error.as_ref()).filter_map(|link| link.downcast_ref()).any(is_timed_out)
    {
        progress.connect_was_cut(due);
    }
    connecting.end(result.is_ok());
    result
}

fn is_timed_out(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::TimedOut
}

/// Reports the end of a connect once, even if its future is dropped.
struct Connecting(Option<Arc<AttemptProgress>>);

impl Connecting {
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
