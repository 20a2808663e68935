//! Making one call as a user would, and noting all that the user is told.

use std::error::Error;
use std::future::pending;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, iter};

use futures_util::{StreamExt, stream};
use reqwest::{Body, Response};
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    CallOptions, ErrorKind, History, HistoryHandle, RequestBuilderExt, Scope,
};
use tokio::time::{sleep, timeout};

use super::call::{Ambient, Call, Key, Overrides, Partition, Payload};
use super::run::World;
use super::server::{CallId, ExchangeId};
use super::signer::CALL_HEADER;
use super::trace::{Ending, Failure, Received, Told};
use super::{SECRET, ms, pause};

/// No call of a scenario has reason to last this long.
const FOREVER: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) async fn make(client: &ClientWithMiddleware, world: &World, id: usize) -> Ending {
    let (_, call) = &world.scenario.calls[id];
    pause(call.delay).await;

    let (handle, options) = (HistoryHandle::new(), options(call, id));
    let mut printed = format!("{options:?}");
    let request = options.into_iter().fold(request(client, call, id), RequestBuilder::options);
    let request = request.with_extension(handle.clone());
    let sending = async {
        match call.scope {
            Some(ambient) => scope(ambient).run(request.send()).await,
            None => request.send().await,
        }
    };

    let (began, reloads_before) = (world.now(), world.seen().reloads.len());
    let result = timeout(call.cancel_after.unwrap_or(FOREVER), sending).await;
    let (ended, history) = (world.now(), handle.get());
    let reloads = reloads_before..=world.seen().reloads.len();
    let refreshes = world.seen().refreshes.len();
    printed.extend(history.iter().map(|history| format!("{history} {history:?}")));
    let told = match result {
        Ok(Ok(response)) => {
            pause(call.read_after).await;
            timeout(FOREVER, receive(response, world)).await.unwrap_or(Told::Hung)
        }
        Ok(Err(error)) => {
            let chain = iter::successors(Some(&error as &dyn Error), |&link| link.source());
            printed.extend(chain.map(|link| format!("{link} {link:?}")));
            Told::Error(Failure {
                kind: ErrorKind::of(&error),
                is_reqwest: matches!(error, reqwest_middleware::Error::Reqwest(_)),
                is_timeout: error.is_timeout(),
                is_connect: error.is_connect(),
                has_history: History::of_error(&error).is_some(),
            })
        }
        Err(_) if call.cancel_after.is_some() => Told::Cancelled,
        Err(_) => Told::Hung,
    };
    Ending { reloads, refreshes, began, ended, told, history, printed }
}

pub(super) fn own_key(id: usize) -> String {
    format!("{SECRET}-key-{id}")
}

/// `None` if the call sets nothing, so that calls without options are covered too.
fn options(call: &Call, id: usize) -> Option<CallOptions> {
    let Overrides { repeat, deadline, read_timeout, max_attempts } = call.overrides;
    let mut options = match deadline {
        Some(Some(deadline)) => CallOptions::new().deadline(deadline),
        Some(None) => CallOptions::new().no_deadline(),
        None => CallOptions::new(),
    };
    options = repeat.into_iter().fold(options, CallOptions::repeat);
    options = read_timeout.into_iter().fold(options, CallOptions::read_timeout);
    options = max_attempts.into_iter().fold(options, CallOptions::max_attempts);
    if call.key == Some(Key::InOptions) {
        options = options.idempotency_key(own_key(id));
    }
    if call.partition == Partition::Tenant {
        options = options.partition(SECRET);
    }
    let sets_any = call.overrides != Overrides::default()
        || call.key == Some(Key::InOptions)
        || call.partition == Partition::Tenant;
    sets_any.then_some(options)
}

fn scope(Ambient { deadline, repeat, no_retries }: Ambient) -> Scope {
    let scope =
        Scope::new().options(repeat.into_iter().fold(CallOptions::new(), CallOptions::repeat));
    let scope = deadline.into_iter().fold(scope, Scope::deadline);
    if no_retries { scope.no_retries() } else { scope }
}

fn request(client: &ClientWithMiddleware, call: &Call, id: usize) -> RequestBuilder {
    let request = client.request(call.method.clone(), call.url());
    let request = match call.key {
        Some(Key::InHeader) => request.header("idempotency-key", own_key(id)),
        Some(Key::Blank) => request.header("idempotency-key", " "),
        Some(Key::InOptions) | None => request,
    };
    let request = request.with_extension(CallId(id)).header(CALL_HEADER, id);
    match call.payload {
        None => request,
        Some(payload @ Payload::Memory) => request.body(payload.bytes()),
        Some(payload @ (Payload::Stream | Payload::LongStream)) => request.body(streamed(payload)),
        Some(payload) => {
            let was_called = AtomicBool::new(false);
            request.body_factory(move || {
                let is_later = was_called.swap(true, Relaxed);
                async move {
                    match payload {
                        Payload::FactoryThatFailsLater if is_later => Err(SECRET.into()),
                        Payload::FactoryThatHangsLater if is_later => pending().await,
                        _ => Ok(streamed(payload)),
                    }
                }
            })
        }
    }
}

/// Longer in all than the shortest read timeout, but never silent for that long.
fn streamed(payload: Payload) -> Body {
    let chunks: Vec<_> = payload.bytes().chunks(100).map(<[u8]>::to_vec).collect();
    Body::wrap_stream(stream::iter(chunks).then(|chunk| async {
        sleep(ms(60)).await;
        io::Result::Ok(chunk)
    }))
}

async fn receive(response: Response, world: &World) -> Told {
    Told::Response(Received {
        exchange: response.extensions().get().map(|&ExchangeId(id)| id),
        status: response.status().as_u16(),
        url: response.url().to_string(),
        length: response.content_length(),
        has_history: History::of(&response).is_some(),
        body: response.bytes().await.map_err(|error| ErrorKind::of(&error)),
        read_by: world.now(),
    })
}
