//! A client as a tower service, for SDKs that do not take a `ClientWithMiddleware`.

use std::fmt;
use std::future::ready;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use reqwest_middleware::{ClientWithMiddleware, Error};
use tower_service::Service;

use super::RequestBuilderExt;
use crate::config::CallOptions;
use crate::report::{BoxError, CallError, ErrorKind};
use crate::transport::convert_body;
use crate::util::origin::is_dot_segment;

/// A client with its middleware, as a tower `Service` over the `http` crate's types.
///
/// Give it to an SDK that takes such a service, and turn that SDK's own retries off.
/// `docs/sdks.md` has recipes.
///
/// A request's extensions reach the middleware, so [`CallOptions`] and a
/// [`HistoryHandle`](crate::HistoryHandle) can travel in them. If the SDK builds the requests, use
/// a [`Route`](crate::Route) or a [`Scope`](crate::Scope). A response has its
/// [`History`](crate::History) in its extensions.
///
/// A body that states its length and is ready at once counts as one in memory: it can be sent
/// again, hedged and signed. If it comes in several chunks they are joined, up to 32 MiB. Any other
/// body is a stream, which is sent again only within the
/// [`replay_limit`](crate::ResilienceBuilder::replay_limit).
///
/// ```
/// use reqwest_middleware::ClientWithMiddleware;
/// use reqwest_resilience::{BoxError, ClientService};
/// use tower::ServiceExt;
///
/// async fn orders(client: ClientWithMiddleware) -> Result<http::StatusCode, BoxError> {
///     let request = http::Request::get("https://api.example.com/orders").body(String::new())?;
///     Ok(ClientService::new(client).oneshot(request).await?.status())
/// }
/// # let client = reqwest_resilience::testing::FakeServer::script([200]).client(Default::default());
/// # assert_eq!(tokio::runtime::Runtime::new()?.block_on(orders(client))?, 200);
/// # Ok::<(), BoxError>(())
/// ```
///
/// # Errors
///
/// A call fails as `send()` does. A URI without a scheme and a host is an
/// [`InvalidRequest`](crate::ErrorKind::InvalidRequest). So is a path with a backslash, or with a
/// segment `.` or `..` in any encoding. reqwest would change it, and so address another resource.
#[derive(Clone)]
pub struct ClientService {
    client: ClientWithMiddleware,
}

impl ClientService {
    /// A service that sends each request through `client`.
    pub fn new(client: ClientWithMiddleware) -> Self {
        Self { client }
    }
}

impl<B> Service<Request<B>> for ClientService
where
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<reqwest::Body>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    /// Always ready. A limit depends on the request, so a call waits for it in its future.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let path = head.uri.path();
        if path.contains('\\') || path.split('/').any(is_dot_segment) {
            let text = "the request was not sent, since its path has a backslash or a segment `.` \
                        or `..`, and reqwest would change it to another path";
            let error = CallError::worded(ErrorKind::InvalidRequest, text);
            return Box::pin(ready(Err(Error::middleware(error))));
        }
        // Only a request that the client has built gets what its `with_init` adds.
        let request = self.client.request(head.method, head.uri.to_string());
        let mut request = request.version(head.version).headers(head.headers);
        if let Some(options) = head.extensions.remove::<CallOptions>() {
            request = request.options(options);
        }
        request.extensions().extend(head.extensions);
        Box::pin(async move {
            if let Some(body) = convert_body(body) {
                request = request.body(body);
            }
            Ok(request.send().await?.into())
        })
    }
}

/// Leaves out the client, whose default headers may hold a secret.
impl fmt::Debug for ClientService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientService").finish_non_exhaustive()
    }
}
