//! One click that passes through services which each retry.

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use http::StatusCode;
use reqwest::Url;
use reqwest_resilience::{Resilience, ScopeLayer};

use crate::contender::{Contender, Results};
use crate::support::api;
use crate::support::report::Target::Exactly;
use crate::support::server::{Caller, Server, Tally};

pub(crate) async fn dead_backend() {
    let results = Results::side_by_side(async |contender| {
        let backend = Server::failing(|_| true);
        let inner = service(contender, api::listen(backend.clone()));
        let outer = service(contender, inner);
        backend.tally(caller(contender, outer), 1, 1).await
    });
    let measures = [Tally::REQUESTS.must_be(Exactly(3.0))];
    results.await.print("A client and two services over one dead backend, from cold", &measures);
}

fn caller(contender: Contender, url: Url) -> Caller {
    Caller { client: contender.client(Resilience::builder()).build(), url }
}

fn service(contender: Contender, upstream: Url) -> Url {
    let mut app = Router::new().fallback(get(forward)).with_state(caller(contender, upstream));
    if contender == Contender::Ours {
        app = app.layer(ScopeLayer::default());
    }
    let (listener, url) = api::bind();
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

async fn forward(State(upstream): State<Caller>) -> StatusCode {
    if upstream.call(0).await { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}
