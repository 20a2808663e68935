//! Retrying a whole operation.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;
use http::Method;
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    BoxError, CallOptions, ErrorKind, Operation, Repeat, RequestBuilderExt, Resilience, Scope,
};
use tokio::time::timeout;

use crate::support::regions::*;
use crate::support::*;

fn good() -> Step {
    ok().body("7")
}

fn bad() -> Step {
    ok().body("<html>")
}

async fn number(request: RequestBuilder) -> Result<u32, BoxError> {
    Ok(request.send().await?.error_for_status()?.text().await?.parse()?)
}

async fn fetch(operation: Operation, client: &ClientWithMiddleware, url: &str) -> Option<u32> {
    operation.run(|| number(client.get(url))).await.ok()
}

fn warnings() -> Vec<String> {
    logs::take().into_iter().filter(|line| line.starts_with("WARN")).collect()
}

#[tokio::test(start_paused = true)]
async fn runs_and_retries_share_one_count_of_attempts() {
    let (busy, large_and_cut) = (status(503), ok().length(1 << 20).body("7").then_cut());
    for (script, expected, requests) in [
        (vec![bad(), good()], Some(7), 2),
        (vec![large_and_cut, bad(), good()], Some(7), 3),
        (vec![busy.clone(), bad(), good()], Some(7), 3),
        (vec![bad(), busy.clone(), good()], Some(7), 3),
        (vec![bad()], None, 3),
        (vec![busy.clone()], None, 3),
        (vec![bad(), busy.clone()], None, 3),
        (vec![busy.clone(), busy.clone(), bad()], None, 3),
        (vec![bad(), bad(), busy], None, 3),
        (vec![status(500)], None, 2),
        (vec![status(404)], None, 1),
        (vec![status(429).header("retry-after", "3600")], None, 1),
    ] {
        let api = Api::script(script.clone());
        let result = fetch(Operation::new(), &api.client(Resilience::builder()), &api.url).await;
        assert_eq!((result, api.count()), (expected, requests), "{script:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_attempts_are_the_clients_unless_the_operation_has_its_own() {
    let new = Operation::new;
    for (operation, of_client, of_call, requests) in [
        (new(), 5, None, 5),
        (new(), 5, Some(2), 2),
        (new().max_attempts(2), 5, None, 2),
        (new().max_attempts(6), 1, None, 6),
        (new().max_attempts(4), 3, Some(10), 4),
        (new().max_attempts(0), 3, None, 0),
    ] {
        for answer in [bad(), status(503)] {
            let api = Api::script([answer]);
            let client = api.client(quick().max_attempts(of_client));
            let options =
                of_call.map_or(CallOptions::new(), |n| CallOptions::new().max_attempts(n));
            operation
                .run(|| number(client.get(&api.url).options(options.clone())))
                .await
                .unwrap_err();
            assert_eq!(api.count(), requests, "{operation:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_operation_inside_another_does_not_multiply() {
    let api = Api::script([bad()]);
    let client = api.client(quick());
    let inner = Operation::new().max_attempts(5);
    Operation::new()
        .max_attempts(4)
        .run(|| inner.run(|| number(client.get(&api.url))))
        .await
        .unwrap_err();
    assert_eq!(api.count(), 4);
}

#[tokio::test(start_paused = true)]
async fn the_calls_of_one_run_do_not_take_attempts_from_each_other() {
    let api = Api::script([status(503), good()].into_iter().cycle().take(20));
    let client = api.client(Resilience::builder());
    let pages = || async {
        let mut sum = 0;
        for _ in 0..10 {
            sum += number(client.get(&api.url)).await?;
        }
        Ok::<_, BoxError>(sum)
    };
    assert_eq!(Operation::new().run(pages).await.unwrap(), 70);
}

#[tokio::test(start_paused = true)]
async fn it_is_not_run_again_after_any_of_its_calls_has_given_up() {
    let api = Api::script([status(429).header("retry-after", "3600"), good().after(secs(1))]);
    let client = api.client(Resilience::builder());
    let step = || async {
        let numbers = join_all([(); 2].map(|()| number(client.get(&api.url)))).await;
        numbers.into_iter().sum::<Result<u32, _>>()
    };
    Operation::new().run(step).await.unwrap_err();
    assert_eq!(api.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn it_is_not_run_again_after_a_write_that_may_have_acted() {
    logs::capture();
    let none = CallOptions::new;
    for (method, options, answer, runs) in [
        (Method::POST, none(), ok(), 1),
        (Method::POST, none(), Step::lost(), 1),
        (Method::POST, none(), status(503), 1),
        (Method::POST, none(), silence(), 1),
        (Method::POST, none().idempotency_keys(true), ok(), 1),
        (Method::PUT, none(), ok(), 1),
        (Method::GET, none().repeat(Repeat::Never), ok(), 1),
        (Method::POST, none(), status(409), 3),
        (Method::POST, none().read_only(), ok(), 3),
        (Method::POST, none().repeat(Repeat::Always), ok(), 3),
    ] {
        let api =
            Api::from_fn(move |seen| if seen.path == "/write" { answer.clone() } else { bad() });
        let (client, count) = (api.client(quick()), AtomicU32::new(0));
        let step = || async {
            count.fetch_add(1, SeqCst);
            let write = client.request(method.clone(), api.at("/write")).options(options.clone());
            let _ = timeout(secs(1), write.send()).await;
            number(client.get(&api.url)).await
        };
        Operation::new().run_if(step, |_| true).await.unwrap_err();
        assert_eq!(count.into_inner(), runs, "{method} {options:?}");
        let why = warnings().pop().unwrap();
        assert!(why.contains("giving up on the operation") || why.contains("unsafe_to_resend"));
    }
}

#[tokio::test(start_paused = true)]
async fn it_sees_the_writes_of_an_inner_scope_an_inner_operation_and_a_spawned_task() {
    for way in ["scope", "operation", "task", "late task"] {
        let api =
            Api::from_fn(|seen| if seen.method == "POST" { good().after(secs(5)) } else { bad() });
        let (client, inner) = (api.client(Resilience::builder()), Operation::new());
        let step = || async {
            let (write, delay) =
                (number(client.post(&api.url)), ms(if way == "task" { 0 } else { 50 }));
            match way {
                "scope" => drop(Scope::new().run(write).await),
                "operation" => drop(inner.run(|| number(client.post(&api.url))).await),
                _ => drop(tokio::spawn(Scope::current().run(async move {
                    tokio::time::sleep(delay).await;
                    write.await
                }))),
            }
            number(client.get(&api.url)).await
        };
        Operation::new().run(step).await.unwrap_err();
        assert_eq!(api.count(), 2, "{way}");
    }
}

#[tokio::test(start_paused = true)]
async fn it_is_not_run_again_if_it_saw_no_call_or_its_scope_forbids_retries() {
    let api = Api::script([bad()]);
    let unseen = reqwest_middleware::ClientBuilder::new(http().build().unwrap()).with(api.clone());
    fetch(Operation::new(), &unseen.build(), &api.url).await;
    assert_eq!(api.count(), 1);
    let client = api.client(quick());
    Scope::new().no_retries().run(fetch(Operation::new().max_attempts(5), &client, &api.url)).await;
    assert_eq!(api.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_user_can_say_which_errors_are_transient() {
    for (answer, is_transient, requests) in
        [(bad(), false, 1), (status(404), true, 3), (status(500), true, 2)]
    {
        let api = Api::script([answer]);
        let client = api.client(quick());
        Operation::new()
            .run_if(|| number(client.get(&api.url)), |_| is_transient)
            .await
            .unwrap_err();
        assert_eq!(api.count(), requests);
    }
}

#[tokio::test(start_paused = true)]
async fn its_deadline_covers_calls_bodies_and_waits() {
    let trickle = (0..100).fold(ok(), |answer, _| answer.chunk(secs(1), "0"));
    for (answer, is_timeout) in [(silence(), true), (trickle, true), (bad().after(ms(2400)), false)]
    {
        let api = Api::script([answer]);
        let client = api.client(Resilience::builder());
        let operation = Operation::new().deadline(ms(5300));
        let error = operation.run(|| number(client.get(&api.url))).await.unwrap_err();
        assert!((secs(5)..=ms(5300)).contains(&api.elapsed()), "{:?}", api.elapsed());
        assert_eq!(ErrorKind::of(&*error) == ErrorKind::Deadline, is_timeout);
        assert_eq!(full_text(&*error).contains("`Operation::deadline`"), is_timeout);
    }
}

#[tokio::test(start_paused = true)]
async fn each_run_starts_at_another_endpoint_without_a_wait() {
    for (good_at, expected) in [('c', "abc"), ('-', "abcab")] {
        let api = playing(move |at, _| if at == good_at { good() } else { bad() });
        let client = api.client(Resilience::builder().api(regions()));
        fetch(Operation::new().max_attempts(5), &client, URL).await;
        assert_eq!(route(&api), expected);
        assert!(api.times().iter().enumerate().all(|(n, &time)| (time == 0) == (n < 3)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_budget_lets_runs_go_on_while_they_work_and_stops_a_storm() {
    for (is_bad, least_successes, most_requests) in
        [((|n| n % 4 == 0) as fn(u32) -> bool, 970, 1400), (|_| true, 0, 1250)]
    {
        let count = AtomicU32::new(0);
        let api = Api::from_fn(move |_| {
            if is_bad(count.fetch_add(1, SeqCst)) { bad() } else { good() }.after(ms(20))
        });
        let client = api.client(Resilience::builder());
        let results = join_all((0..1000).map(|_| fetch(Operation::new(), &client, &api.url))).await;
        assert!(results.iter().flatten().count() >= least_successes);
        assert!((1030..most_requests).contains(&api.count()), "{}", api.count());
    }
}

#[tokio::test(start_paused = true)]
async fn the_log_never_has_the_users_error() {
    logs::capture();
    let api = Api::script([ok()]);
    let client = api.client(quick().max_attempts(2));
    let step = || async { client.get(&api.url).send().await.map_or(Ok(()), |_| Err("secret")) };
    assert_eq!(Operation::new().run(step).await, Err("secret"));
    let [retrying, giving_up] = &warnings()[..] else { panic!("two warnings") };
    assert!(retrying.starts_with("WARN retrying the operation"), "{retrying}");
    assert!(giving_up.contains("stop_reason=\"attempts_exhausted\""), "{giving_up}");
    assert!(!format!("{retrying}{giving_up}").contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn it_can_be_spawned() {
    let api = Api::script([bad(), good()]);
    let (client, url) = (api.client(quick()), api.url.clone());
    let task = tokio::spawn(async move { Operation::new().run(|| number(client.get(&url))).await });
    assert_eq!(task.await.unwrap().unwrap(), 7);
}
