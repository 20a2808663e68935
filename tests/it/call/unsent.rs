//! A request that never left is not in doubt.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware, Next};
use reqwest_resilience::{
    BoxError, CircuitBreaker, ErrorKind, History, HistoryHandle, NotSent, RequestBuilderExt,
    ResilienceBuilder, RetryBudget, Scope, StopReason,
};
use tokio::time::timeout;

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Cut {
    Deadline,
    Scope,
    RequestTimeout,
    ClientTimeout,
    Dropped,
}

/// Whether a POST that is cut off in this way may have acted.
async fn is_in_doubt(cut: Cut, is_ours: bool, url: &str, body: Option<reqwest::Body>) -> bool {
    let (limit, builder) = (ms(300), quick().connect_timeout(secs(60)).max_attempts(1));
    let builder = if let Cut::Deadline = cut { builder.deadline(limit) } else { builder };
    let resilience = builder.build().unwrap();
    let http =
        if is_ours { resilience.client_builder().no_proxy().tls_certs_only([]) } else { http() };
    let http = if let Cut::ClientTimeout = cut { http.timeout(limit) } else { http };
    let (client, handle) =
        (ClientBuilder::new(http.build().unwrap()).with(resilience).build(), HistoryHandle::new());
    let request = body
        .into_iter()
        .fold(client.post(url), |it, body| it.body(body))
        .with_extension(handle.clone());
    match cut {
        Cut::Deadline | Cut::ClientTimeout => drop(request.send().await.unwrap_err()),
        Cut::Scope => drop(Scope::new().deadline(limit).run(request.send()).await.unwrap_err()),
        Cut::RequestTimeout => drop(request.timeout(limit).send().await.unwrap_err()),
        Cut::Dropped => drop(timeout(limit, request.send()).await.unwrap_err()),
    }
    let history = handle.get().unwrap();
    assert_eq!(history.attempts().len(), 1, "{cut:?}");
    history.may_have_acted()
}

const CUTS: [Cut; 5] =
    [Cut::Deadline, Cut::Scope, Cut::RequestTimeout, Cut::ClientTimeout, Cut::Dropped];

#[tokio::test]
async fn a_post_that_is_cut_off_while_it_connects_was_not_sent() {
    let url = net::never_handshakes().await.https();
    for cut in CUTS {
        let doubts = tokio::join!(
            is_in_doubt(cut, true, &url, None),
            is_in_doubt(cut, true, &url, Some("pay".into())),
            is_in_doubt(cut, true, &url, Some(stream([pattern(9)]))),
            is_in_doubt(cut, false, &url, None),
            is_in_doubt(cut, false, &url, Some(stream([pattern(9)]))),
            is_in_doubt(cut, false, &url, Some("this connect cannot be seen".into())),
        );
        assert_eq!(doubts, (false, false, false, false, false, true), "{cut:?}");
    }
}

#[tokio::test]
async fn a_post_that_the_server_got_is_in_doubt_however_it_is_cut_off() {
    for (cut, is_ours) in CUTS.into_iter().flat_map(|cut| [(cut, true), (cut, false)]) {
        let api = Api::script([silence()]).listen().await;
        let is_in_doubt = is_in_doubt(cut, is_ours, &api.url, None).await;
        // On a busy machine the cut may come first.
        assert!(is_in_doubt || api.count() == 0, "{cut:?} {is_ours}");
    }
}

#[tokio::test]
async fn a_post_that_takes_a_pooled_connection_while_it_connects_is_in_doubt() {
    let ((acceptor, root), api) =
        (net::tls("http/1.1"), Api::script([ok().after(ms(300)), silence()]));
    let served = api.clone();
    let server = net::serve(move |number, socket| {
        let (acceptor, api) = (acceptor.clone(), served.clone());
        async move {
            if number > 0 {
                return std::future::pending().await;
            }
            api.serve(acceptor.accept(socket).await.unwrap()).await;
        }
    })
    .await;
    let client = trusting(root, quick().connect_timeout(secs(60)));
    let first = tokio::spawn(client.get(server.https()).send());
    while api.count() == 0 {
        tokio::time::sleep(ms(1)).await;
    }
    let history = history_of(client.post(server.https()).body("pay").timeout(secs(3))).await;
    first.await.unwrap().unwrap();
    assert_eq!((api.count(), history.may_have_acted()), (2, true));
}

/// A later middleware puts the first `times` requests off by 2 s each.
fn postponing(api: &Api, builder: ResilienceBuilder, times: usize) -> ClientWithMiddleware {
    let calls = AtomicUsize::new(0);
    let later = Between(move |_: &mut Request| match calls.fetch_add(1, SeqCst) {
        call if call < times => {
            Err(Error::middleware(NotSent::retry_after(secs(2)).because("SECRET")))
        }
        _ => Ok(()),
    });
    ClientBuilder::new(http().build().unwrap())
        .with(builder.build().unwrap())
        .with(later)
        .with(api.clone())
        .build()
}

#[tokio::test(start_paused = true)]
async fn a_later_middleware_can_put_a_post_off_at_no_cost_to_the_budget_or_the_circuit() {
    let api = Api::script([ok()]);
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let builder = quick().circuit_breaker(breaker).retry_budget(RetryBudget::new(1, 0.0));
    let history = history_of(postponing(&api, builder, 2).post(&api.url)).await;
    assert_eq!(history.to_string(), "3 attempts (not_sent, not_sent, 200); stopped: success");
    assert!((4000..=4400).contains(&api.times()[0]));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_wait_says_that_nothing_was_sent_and_when_to_come_back() {
    for (builder, reason) in [
        (quick(), StopReason::AttemptsExhausted),
        (quick().deadline(secs(1)), StopReason::Deadline),
    ] {
        let api = Api::script([ok()]);
        let error = postponing(&api, builder, 9).post(&api.url).send().await.unwrap_err();
        let history = History::of_error(&error).unwrap();
        assert_eq!(ErrorKind::of(&error), ErrorKind::NotSent);
        assert_eq!(
            (history.stop_reason(), history.retry_after(), history.may_have_acted()),
            (reason, Some(secs(2)), false)
        );
        assert!(!full_text(&error).contains("SECRET"));
        assert!(full_text(history.cause().unwrap()).contains("SECRET"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_factory_can_put_a_call_off() {
    let (api, calls) = (Api::script([ok()]), AtomicUsize::new(0));
    let factory = move || {
        let is_ready = calls.fetch_add(1, SeqCst) > 0;
        async move {
            if is_ready {
                Ok(reqwest::Body::from("file"))
            } else {
                Err(BoxError::from(NotSent::retry_after(secs(2))))
            }
        }
    };
    let history = history_of(api.client(quick()).post(&api.url).body_factory(factory)).await;
    assert_eq!(history.to_string(), "1 attempt (200); stopped: success");
    assert!((2000..=2200).contains(&api.times()[0]));
}

#[tokio::test(start_paused = true)]
async fn the_refusal_of_a_later_middlewares_own_call_says_nothing_about_ours() {
    struct Audit(ClientWithMiddleware);

    #[async_trait::async_trait]
    impl Middleware for Audit {
        async fn handle(
            &self,
            request: Request,
            extensions: &mut Extensions,
            next: Next<'_>,
        ) -> Result<Response, Error> {
            let (url, response) = (request.url().clone(), next.run(request, extensions).await?);
            self.0.post(url).send().await?;
            Ok(response)
        }
    }

    let unused = Api::script([ok()]);
    for auditor in [postponing(&unused, quick(), 9), unused.client(quick().kill_switch(true))] {
        let api = Api::script([ok()]);
        let stack = ClientBuilder::new(http().build().unwrap()).with(quick().build().unwrap());
        let client = stack.with(Audit(auditor)).with(api.clone()).build();
        let history = history_of(client.post(&api.url).body("pay")).await;
        assert_eq!((api.count(), history.may_have_acted()), (1, true));
    }
}
