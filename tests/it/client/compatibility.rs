//! What later middleware and foreign origins see. `tests/differential/` compares the rest with bare
//! reqwest.

use std::sync::{Arc, Mutex};

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};
use reqwest_resilience::{Auth, Resilience, Token};

use crate::support::*;

/// Notes where each request's body lies in memory, if it can clone the request.
#[derive(Clone, Default)]
struct Signer(Arc<Mutex<Vec<Option<usize>>>>);

#[async_trait::async_trait]
impl Middleware for Signer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let address =
            |copy: Request| copy.body().map_or(0, |body| body.as_bytes().unwrap().as_ptr().addr());
        self.0.lock().unwrap().push(request.try_clone().map(address));
        next.run(request, extensions).await
    }
}

#[tokio::test]
async fn a_healthy_call_copies_no_body_spawns_no_task_and_leaves_the_request_cloneable() {
    let (api, signer, resilience) =
        (Api::script([ok().body("x")]), Signer::default(), Resilience::default());
    let stack = stack(true, &resilience).with(resilience);
    let client = stack.with(signer.clone()).with(api.clone()).build();
    let body = pattern(100_000);
    let address = body.as_ptr().addr();

    let _responses =
        [client.get(&api.url).send().await, client.put(&api.url).body(body).send().await];
    assert_eq!(*signer.0.lock().unwrap(), [Some(0), Some(address)]);
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

/// Before 0.13.6, reqwest gave it back on the second hop.
#[tokio::test]
async fn a_token_stays_stripped_on_a_second_hop_within_a_foreign_origin() {
    let redirect = |to: &str| status(302).header("location", to);
    let foreign = Api::from_fn(move |seen| if seen.path == "/" { redirect("/next") } else { ok() })
        .listen()
        .await;
    let api = Api::script([redirect(&foreign.url)]).listen().await;
    for client in both(quick().auth(Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) }))) {
        assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
    }
    assert_eq!(foreign.headers("authorization"), ["-"; 4]);
}
