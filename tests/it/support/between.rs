//! A middleware that comes after ours, and changes or fails each request.

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next, Result};

pub struct Between<F>(pub F);

#[async_trait::async_trait]
impl<F: Fn(&mut Request) -> Result<()> + Send + Sync + 'static> Middleware for Between<F> {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        self.0(&mut request)?;
        next.run(request, extensions).await
    }
}
