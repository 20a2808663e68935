//! The three headers of a webhook. The id is set once, and the other two on each attempt.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use http::header::CONTENT_TYPE;
use http::{HeaderName, HeaderValue};
use reqwest::Request;
use uuid::Uuid;

use super::secret::{Secret, SecretContext};
use crate::auth::SignContext;
use crate::report::{BoxError, Explanation};
use crate::transport::in_memory;
use crate::util::time::wall_clock;

const ID: HeaderName = HeaderName::from_static("webhook-id");
const TIMESTAMP: HeaderName = HeaderName::from_static("webhook-timestamp");
const SIGNATURE: HeaderName = HeaderName::from_static("webhook-signature");

const MAX_SECRETS: usize = 10;

/// The lookup has worked, and says that the customer has no secret. Waiting will not change that.
#[derive(Debug)]
pub(crate) struct NoSecret;

impl fmt::Display for NoSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("its list is empty")
    }
}

impl Error for NoSecret {}

/// Makes `request` a webhook that lacks only its signature, or says why it cannot be one.
pub(crate) fn prepare(request: &mut Request) -> Result<(), &'static str> {
    let body =
        in_memory(request.body()).ok_or("a webhook's body must be in memory, and not a stream")?;
    str::from_utf8(body).or(Err("a webhook's body must be UTF-8, as verifiers expect"))?;

    let headers = request.headers_mut();
    headers.remove(TIMESTAMP);
    headers.remove(SIGNATURE);
    headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
    let new_id = || format!("msg_{}", Uuid::new_v4().simple()).try_into().expect("it is ASCII");
    let id = headers.entry(ID).or_insert_with(new_id);
    // Dots separate the signed parts, so with one in an id, two webhooks could share a signature.
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && *byte != b'.';
    if id.is_empty() || !id.as_bytes().iter().all(is_plain) {
        return Err("a `webhook-id` must be ASCII text without dots or spaces");
    }
    Ok(())
}

/// Signs a request that has been [prepared](prepare), with each secret that `look_up` gives.
pub(crate) async fn sign<Fut>(
    context: SignContext,
    look_up: Arc<impl Fn(SecretContext) -> Fut>,
) -> Result<Request, BoxError>
where
    Fut: Future<Output = Result<Vec<Secret>, BoxError>>,
{
    let unnamed = || Explanation::new("a webhook must name a partition, whose secrets sign it");
    let partition = context.partition().ok_or_else(unnamed)?.to_owned();
    let mut request = context.into_request();
    let secrets = look_up(SecretContext { partition, url: request.url().clone() }).await?;
    if secrets.is_empty() {
        let explanation = Explanation::new("the lookup found no secret for this webhook");
        return Err(explanation.because(NoSecret).into());
    } else if secrets.len() > MAX_SECRETS {
        let text =
            format!("the lookup gave {} secrets, and the limit is {MAX_SECRETS}", secrets.len());
        return Err(Explanation::new(text).into());
    }

    let (id, body) = (request.headers().get(ID).zip(in_memory(request.body())))
        .ok_or_else(|| Explanation::new("a webhook needs an id, and a body in memory"))?;
    let now = wall_clock().duration_since(UNIX_EPOCH)?.as_secs();
    let signatures =
        Vec::from_iter(secrets.iter().map(|secret| secret.sign(id.as_bytes(), now, body)));
    request.headers_mut().insert(TIMESTAMP, now.into());
    request.headers_mut().insert(SIGNATURE, signatures.join(" ").try_into()?);
    Ok(request)
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use std::time::{Duration, SystemTime};

    use reqwest_middleware::ClientBuilder;
    use standardwebhooks::{Webhook, WebhookError};

    use super::*;
    use crate::client::{RequestBuilderExt, Resilience};
    use crate::config::CallOptions;
    use crate::testing::{Answer, FakeServer};
    use crate::util::testing::set_wall_clock;

    /// The verifier reads the real clock, so the first attempt is made in the past.
    #[tokio::test(start_paused = true)]
    async fn a_retry_an_hour_later_passes_the_verifier() {
        set_wall_clock(SystemTime::now() - Duration::from_secs(3600));
        let server = FakeServer::from_fn(|request| {
            set_wall_clock(SystemTime::now());
            Answer::status(if request.index() == 0 { 503 } else { 204 })
        });
        let secret = Secret::generate();
        let verifier = Webhook::new(&secret.expose_secret()).unwrap();
        let secrets = move |_| std::future::ready(Ok(vec![secret.clone()]));
        let client = Resilience::builder().webhook_client(secrets).unwrap().build().unwrap();
        let client = ClientBuilder::from_client(client).with(server.clone()).build();

        let request = client.post("https://hooks.example.com").body("{}");
        request.options(CallOptions::new().partition("acme")).send().await.unwrap();
        let [first, second] = &server.received()[..] else { panic!("not two attempts") };
        let replayed = verifier.verify(first.body(), first.headers());
        assert!(matches!(replayed, Err(WebhookError::TimestampTooOldError)));
        verifier.verify(second.body(), second.headers()).unwrap();
        assert_eq!(first.headers()[ID], second.headers()[ID]);
    }
}
