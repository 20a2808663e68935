//! Other middleware works as it did, before ours and after it.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Body, Request, Response};
use reqwest_middleware::{Error, Middleware, Next, RequestBuilder, Result};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;

use crate::exception::Exception::*;
use crate::harness::compare;
use crate::program::*;
use crate::server::*;

type Handle = for<'a> fn(Request, &'a mut Extensions, Next<'a>) -> BoxFuture<'a, Result<Response>>;

pub fn neighbour(handle: Handle) -> Arc<dyn Middleware> {
    Arc::new(handle)
}

#[derive(Clone)]
struct Tag(u16);

fn neighbours() -> Vec<(&'static str, Arc<dyn Middleware>)> {
    let clones = neighbour(|request, extensions, next| match request.try_clone() {
        Some(copy) => next.run(copy, extensions),
        None => Box::pin(async { Err(Error::middleware(std::fmt::Error)) }),
    });
    let signs = neighbour(|mut request, extensions, next| {
        let signature = request.body().and_then(|body| body.as_bytes()).unwrap_or_default().len();
        request.headers_mut().insert("x-signature", signature.into());
        next.run(request, extensions)
    });
    let rewrites = neighbour(|mut request, extensions, next| {
        request.url_mut().set_path("/v2/first");
        request.url_mut().query_pairs_mut().append_pair("tenant", "7");
        next.run(request, extensions)
    });
    let replaces_body = neighbour(|mut request, extensions, next| {
        *request.body_mut() = request.method().eq("POST").then(|| "other".into());
        next.run(request, extensions)
    });
    let rebuilds = neighbour(|request, extensions, next| {
        let request = http::Request::<Body>::try_from(request).unwrap();
        Box::pin(async {
            let response = next.run(request.try_into()?, extensions).await?;
            Ok(http::Response::new(response.bytes().await?).into())
        })
    });
    let answers = neighbour(|_, _, _| {
        let response = http::Response::builder().status(302).header("location", "/new");
        Box::pin(async { Ok(response.body("stub").unwrap().into()) })
    });
    let spawns = neighbour(|request, _, _| {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Box::pin(async move { Ok(tokio::spawn(client.execute(request)).await.unwrap()?) })
    });
    let waits = neighbour(|request, extensions, next| {
        Box::pin(async {
            tokio::task::yield_now().await;
            tokio::time::sleep(secs(1)).await;
            next.run(request, extensions).await
        })
    });
    let fetches_token = neighbour(|request, extensions, next| {
        Box::pin(async {
            let fetch = Request::new(http::Method::GET, request.url().join("/token").unwrap());
            next.clone().run(fetch, extensions).await?.bytes().await?;
            next.run(request, extensions).await
        })
    });
    let backoff = ExponentialBackoff::builder().build_with_max_retries(1);
    vec![
        ("clones", clones),
        ("signs", signs),
        ("rewrites", rewrites),
        ("replaces the body", replaces_body),
        ("rebuilds", rebuilds),
        ("answers", answers),
        ("spawns", spawns),
        ("waits", waits),
        ("fetches a token", fetches_token),
        ("reqwest-retry", Arc::new(RetryTransientMiddleware::new_with_policy(backoff))),
    ]
}

#[test]
fn each_neighbour_on_either_side() {
    for (name, neighbour) in neighbours() {
        let rows = [
            get(name, [ok()]).twice(),
            post(name, [ok()]).twice(),
            program(name, "DELETE", [status(404)]),
            get(name, [redirect(302, "{away}/new"), ok()]),
            post(name, [redirect(307, "/new"), ok()]),
        ];
        let sides =
            |row: Program| [row.clone().before(neighbour.clone()), row.after(neighbour.clone())];
        compare(rows.into_iter().flat_map(sides));
    }
}

#[test]
fn extensions_pass_in_both_directions() {
    let outer = neighbour(|request, extensions, next| {
        Box::pin(async {
            let mut response = next.run(request, extensions).await?;
            let (of_call, of_response) =
                (extensions.get::<Tag>(), response.extensions().get::<Tag>());
            let sum = of_call.unwrap().0 + of_response.unwrap().0;
            response.headers_mut().insert("x-sum", sum.into());
            Ok(response)
        })
    });
    let inner = neighbour(|request, extensions, next| {
        Box::pin(async {
            extensions.get_mut::<Tag>().unwrap().0 += 1;
            let mut response = next.run(request, extensions).await?;
            response.extensions_mut().insert(Tag(20));
            Ok(response)
        })
    });
    compare([get("tags", [ok()]), post("tags", [ok()])].map(|row| {
        row.request(|it| it.with_extension(Tag(1))).before(outer.clone()).after(inner.clone())
    }));
}

#[test]
fn a_request_keeps_its_own_extensions() {
    let converted = |request: RequestBuilder| {
        async {
            let (client, request) = request.build_split();
            let mut request = http::Request::<Body>::try_from(request?)?;
            request.extensions_mut().insert(Tag(7));
            Ok(client.execute(request.try_into()?).await?.text().await?)
        }
        .boxed_local()
    };
    let reads_tag = neighbour(|request, extensions, next| {
        let mut request = http::Request::<Body>::try_from(request).unwrap();
        let Tag(tag) = *request.extensions().get().unwrap();
        request.headers_mut().insert("x-tag", tag.into());
        next.run(request.try_into().unwrap(), extensions)
    });
    let rows = [get("tag", [status(500), ok()]).except(Attempts(2)), post("tag", [ok()])];
    compare(rows.map(|row| row.by(converted).after(reads_tag.clone())));
}

#[test]
fn a_neighbours_error_is_passed_on() {
    let checks = neighbour(|request, extensions, next| {
        Box::pin(async { Ok(next.run(request, extensions).await?.error_for_status()?) })
    });
    let objects = neighbour(|request, extensions, next| {
        Box::pin(async {
            next.run(request, extensions).await?;
            Err(Error::middleware(std::fmt::Error))
        })
    });
    for neighbour in [checks, objects] {
        let rows = [get("404", [status(404)]), post("404", [status(404)])];
        compare(rows.map(|row| row.after(neighbour.clone()).fails()));
    }
}

#[test]
fn a_later_neighbour_that_makes_do_without_a_clone() {
    let signs_in = neighbour(|request, extensions, next| {
        Box::pin(async {
            let copy = request.try_clone();
            let response = next.clone().run(request, extensions).await?;
            match copy.filter(|_| response.status() == 401) {
                Some(copy) => next.run(copy, extensions).await,
                None => Ok(response),
            }
        })
    });
    let script = [status(401), ok()];
    let rows = [get("401", script.clone()).except_on_own(WrappedEmptyBody), post("401", script)];
    compare(rows.map(|row| row.after(signs_in.clone())));
}
