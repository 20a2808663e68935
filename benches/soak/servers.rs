//! A server with every kind of fault, and one that gathers a crowd.

use std::time::Duration;
use std::{future, io};

use futures_util::{StreamExt, stream};
use http::header::CONTENT_LENGTH;
use http::{Request, Response, StatusCode};
use reqwest::Body;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::support::api::{Answer, Api, Healthy, reply};

/// Fails about one request in 25.
pub(crate) struct Faulty;

impl Api for Faulty {
    async fn answer(&self, request: Request<Body>) -> Answer {
        let healthy = Healthy.answer(request).await?;
        match rand::random_range(0..10_000) {
            0..200 => Ok(reply(StatusCode::SERVICE_UNAVAILABLE)),
            200..250 => Ok(reply(StatusCode::INTERNAL_SERVER_ERROR)),
            250..300 => Ok(throttled()),
            300..330 => Err(io::ErrorKind::ConnectionReset.into()),
            330..360 => Ok(cut_short()),
            360..365 => future::pending().await,
            365 => Ok(reply(StatusCode::UNAUTHORIZED)),
            _ => Ok(healthy),
        }
    }
}

fn throttled() -> Response<Body> {
    let mut response = reply(StatusCode::TOO_MANY_REQUESTS);
    response.headers_mut().insert("retry-after-ms", 5.into());
    response
}

fn cut_short() -> Response<Body> {
    // The pause lets the head and the first bytes out before the connection closes.
    let cut = stream::once(async {
        sleep(Duration::from_millis(1)).await;
        Err(io::Error::other("cut"))
    });
    let body = Body::wrap_stream(stream::iter([Ok(r#"{"id":"#)]).chain(cut));
    Response::builder().header(CONTENT_LENGTH, 100).body(body).unwrap()
}

/// Answers nobody until enough requests wait at once, so that any success proves that they did.
pub(crate) struct Gate {
    crowd: usize,
    is_open: watch::Sender<bool>,
}

impl Gate {
    pub(crate) fn opening_at(crowd: u32) -> Self {
        Self { crowd: crowd as usize, is_open: watch::Sender::new(false) }
    }
}

impl Api for Gate {
    async fn answer(&self, _: Request<Body>) -> Answer {
        let mut waiting = self.is_open.subscribe();
        if self.is_open.receiver_count() >= self.crowd {
            self.is_open.send_replace(true);
        }
        waiting.wait_for(|&is_open| is_open).await.map_err(io::Error::other)?;
        Ok(reply(StatusCode::OK))
    }
}
