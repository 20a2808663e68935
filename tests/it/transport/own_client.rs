//! When a body is wrapped on the user's own client, and what that must not break.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use reqwest_middleware::{ClientWithMiddleware, Error};
use reqwest_resilience::{ErrorKind, Repeat, ResilienceBuilder};

use crate::support::*;

/// A client whose later middleware fails on a request that it cannot clone, and its count of those.
fn cloning(builder: ResilienceBuilder) -> (ClientWithMiddleware, Arc<AtomicUsize>) {
    let (resilience, failures) = (builder.build().unwrap(), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&failures);
    let clone = Between(move |request: &mut reqwest::Request| {
        request.try_clone().map(drop).ok_or_else(|| {
            counter.fetch_add(1, SeqCst);
            Error::middleware(io::Error::other("the request cannot be cloned"))
        })
    });
    (stack(false, &resilience).with(resilience).with(clone).build(), failures)
}

#[tokio::test]
async fn a_later_middleware_can_clone_any_request_and_is_remembered() {
    for method in ["GET", "DELETE", "POST"] {
        let (api, (client, failures)) = (Api::script([ok()]).listen().await, cloning(quick()));
        for _ in 0..3 {
            let response = client.request(method.parse().unwrap(), &api.url).send().await.unwrap();
            assert_eq!(history(&response).attempts().len(), 1);
        }
        client.post(&api.url).body("pay").send().await.unwrap();
        assert_eq!((failures.load(SeqCst), api.count()), (1, 4), "{method}");
    }
}

#[tokio::test]
async fn a_write_that_must_leave_only_once_is_never_unwrapped() {
    let api = Api::script([ok()]).listen().await;
    for builder in [quick().repeat(Repeat::Never), quick().strict_rejections(true)] {
        for body in ["", "pay"] {
            let error = cloning(builder.clone()).0.post(&api.url).body(body).send().await;
            assert_eq!(ErrorKind::of(&error.unwrap_err()), ErrorKind::Other);
        }
    }
    assert_eq!(api.count(), 0);
}

#[tokio::test]
async fn such_a_write_is_unchanged_on_the_wire_and_still_follows_a_307_within_its_origin() {
    let api = Api::from_fn(|seen| match &*seen.path {
        "/" => status(307).header("location", "/new"),
        _ => ok(),
    });
    let api = api.listen().await;
    for builder in [quick(), quick().repeat(Repeat::Never), quick().strict_rejections(true)] {
        assert_eq!(plain(builder).post(&api.url).body("pay").send().await.unwrap().status(), 200);
    }
    assert_eq!(api.headers("content-length"), ["3"; 6]);
}

#[tokio::test]
async fn a_failed_connect_is_a_proof_only_with_a_body_that_is_wrapped() {
    let (url, _port) = net::refusing();
    for (builder, body, expected) in [
        (quick(), "pay".into(), (1, true)),
        (quick().repeat(Repeat::IfRejected), "pay".into(), (1, true)),
        (quick().strict_rejections(true), "pay".into(), (3, false)),
        (quick().repeat(Repeat::Never), "pay".into(), (1, false)),
        (quick(), "".into(), (3, false)),
        (quick(), stream([pattern(9)]), (3, false)),
    ] {
        let history = history_of(plain(builder).post(&url).body(body)).await;
        assert_eq!((history.attempts().len(), history.may_have_acted()), expected);
    }
}
