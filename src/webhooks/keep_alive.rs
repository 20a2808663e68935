//! A limit on the connections that a webhook client keeps open.
//!
//! reqwest limits idle connections only for each host, so a thousand receivers would use up the
//! process's file descriptors. Keeping none would cost a busy receiver a TLS handshake for each
//! webhook. So this counts what the pool may hold, and sends any further request with
//! `Connection: close`. Only HTTP/1 has that header.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::CONNECTION;
use http::{Extensions, HeaderValue};
use reqwest::{Request, Response};
use reqwest_middleware::{Next, Result};
use tokio::time::Instant;

use crate::util::origin;
use crate::util::sync::Lock;

pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_KEPT: usize = 256;

/// The connections of one origin that the pool may hold.
struct Kept {
    /// The most requests that have been in flight together.
    count: usize,
    /// Each request in flight has a clone.
    in_flight: Arc<()>,
    used_at: Instant,
}

#[derive(Clone)]
struct InFlight(#[expect(dead_code, reason = "it counts while it lives")] Arc<()>);

/// Returns `None` if the connection of this request must not be kept.
fn admit(origins: &mut HashMap<String, Kept>, origin: &str, now: Instant) -> Option<InFlight> {
    // The pool sweeps only once in each timeout, so a connection can stay idle for two.
    origins.retain(|_, kept| now < kept.used_at + 2 * IDLE_TIMEOUT);
    let has_room = origins.values().map(|kept| kept.count).sum::<usize>() < MAX_KEPT;
    if has_room && !origins.contains_key(origin) {
        origins.insert(origin.into(), Kept { count: 0, in_flight: Arc::default(), used_at: now });
    }
    let kept = origins.get_mut(origin)?;
    // Our own reference stands for this request, so the count includes it.
    let needed = Arc::strong_count(&kept.in_flight);
    if !has_room && needed > kept.count {
        return None;
    }
    (kept.count, kept.used_at) = (kept.count.max(needed), now);
    Some(InFlight(kept.in_flight.clone()))
}

pub(crate) fn limit()
-> impl for<'a> Fn(Request, &'a mut Extensions, Next<'a>) -> BoxFuture<'a, Result<Response>> {
    let origins = Lock::<HashMap<_, _>>::default();
    move |mut request, extensions, next| {
        let in_flight = admit(&mut origins.lock(), &origin::of(request.url()), Instant::now());
        if in_flight.is_none() {
            request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Box::pin(async move {
            let mut response = next.run(request, extensions).await?;
            // The connection is in use until the body has been read.
            response.extensions_mut().insert(in_flight);
            Ok(response)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_origin_keeps_its_connections_among_any_number_of_others() {
        let (mut origins, now) = (HashMap::new(), Instant::now());
        let mut kept = |origin: &str, together: usize, at| {
            Vec::from_iter((0..together).filter_map(|_| admit(&mut origins, origin, at))).len()
        };
        assert_eq!(kept("busy", 24, now), 24);
        let others: usize = (0..1000).map(|n| kept(&n.to_string(), 2, now)).sum();
        assert_eq!(others, MAX_KEPT - 24);
        assert_eq!(kept("busy", 30, now + IDLE_TIMEOUT), 24);
        assert_eq!(kept("late", 1000, now + 2 * IDLE_TIMEOUT), MAX_KEPT - 24);
    }
}
