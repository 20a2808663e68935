//! A client that answers for the live APIs at once, and for the dead ones never. Nothing reaches
//! the network.

use std::future::pending;
use std::time::Instant;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use tokio::sync::mpsc;

use crate::Result;

pub(crate) const LIVE: &str = "live.invalid";
/// It sorts before [`LIVE`], so a worker that goes through the destinations meets it first.
pub(crate) const DEAD: &str = "dead.invalid";

pub(crate) enum Call {
    Answered(Instant),
    Hanging,
}

pub(crate) fn client() -> Result<(ClientWithMiddleware, mpsc::UnboundedReceiver<Call>)> {
    let (calls, called) = mpsc::unbounded_channel();
    let http = reqwest::Client::builder().tls_certs_only([]).build()?;
    Ok((ClientBuilder::new(http).with(Stub(calls)).build(), called))
}

struct Stub(mpsc::UnboundedSender<Call>);

#[async_trait::async_trait]
impl Middleware for Stub {
    async fn handle(
        &self,
        request: Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        if request.url().host_str().is_some_and(|host| host.ends_with(DEAD)) {
            let _ = self.0.send(Call::Hanging);
            return pending().await;
        }
        let _ = self.0.send(Call::Answered(Instant::now()));
        Ok(http::Response::new("").into())
    }
}
