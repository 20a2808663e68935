//! Polling a long job until it is done.

use futures_util::future::join_all;
use http::Method;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{BoxError, ErrorKind, Operation, Resilience, RetryBudget, Scope};

use crate::support::regions::{URL, regions};
use crate::support::*;

async fn result_of(
    operation: Operation,
    client: &ClientWithMiddleware,
    method: Method,
) -> Result<u32, BoxError> {
    let step = || async {
        let response = client.request(method.clone(), URL).send().await?.error_for_status()?;
        Ok(if response.status() == 202 { None } else { Some(response.text().await?.parse()?) })
    };
    operation.poll(step).await
}

fn job(seconds: u64, pending: Step) -> Api {
    Api::from_fn(move |seen| if seen.at < secs(seconds) { pending.clone() } else { ok().body("7") })
}

#[tokio::test(start_paused = true)]
async fn polls_spend_no_credit_log_no_warning_and_are_no_retries() {
    logs::capture();
    let api = job(600, status(202));
    let builder = Resilience::builder().api(regions()).retry_budget(RetryBudget::new(1, 0.0));
    let resilience = builder.on_retry(|failed| panic!("{failed}")).build().unwrap();
    let client = api.client_with(&resilience);
    let jobs = join_all((0..100).map(|_| result_of(Operation::new(), &client, Method::GET)));
    let watch = async {
        for _ in 0..600 {
            assert_eq!(resilience.status()[0].spent_budgets(), 0);
            tokio::time::sleep(secs(1)).await;
        }
    };
    assert!(tokio::join!(jobs, watch).0.into_iter().all(|result| result.unwrap() == 7));
    assert!(api.elapsed() <= secs(605));
    assert!((100 * 120..100 * 245).contains(&api.count()), "{}", api.count());
    assert!(logs::take().iter().all(|line| line.starts_with("DEBUG call finished")));
}

#[tokio::test(start_paused = true)]
async fn the_wait_is_the_servers_or_the_users_whichever_is_longer() {
    let new = Operation::new;
    for (operation, asked, gap) in [
        (new(), "1", 1000),
        (new(), "100", 100_000),
        (new().poll_interval(secs(10)), "1", 10_000),
        (new().poll_interval(secs(10)), "20", 20_000),
        (new().poll_interval(secs(10)), "soon", 10_000),
    ] {
        let api = job(200, status(202).header("retry-after", asked));
        result_of(operation, &api.client(Resilience::builder()), Method::GET).await.unwrap();
        assert_eq!(api.times(), Vec::from_iter((0..=200_000).step_by(gap)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_of_zero_is_no_busy_loop() {
    for operation in [Operation::new(), Operation::new().poll_interval(ms(0))] {
        let api = job(10, status(202).header("retry-after", "0").after(ms(1)));
        result_of(operation, &api.client(Resilience::builder()), Method::GET).await.unwrap();
        assert!(api.count() < 10, "{}", api.count());
    }
}

#[tokio::test(start_paused = true)]
async fn each_poll_has_attempts_of_its_own() {
    let failures = [status(503), ok().body("<html>"), status(202)].into_iter().cycle().take(30);
    let api = Api::script(failures.chain([ok().body("7")]));
    let result = result_of(Operation::new(), &api.client(Resilience::builder()), Method::GET).await;
    assert_eq!((result.unwrap(), api.count()), (7, 31));
}

#[tokio::test(start_paused = true)]
async fn polling_goes_on_until_just_before_the_deadline() {
    for (operation, scope, seconds, setting) in [
        (Operation::new(), Scope::new(), 3600, "`Operation::deadline`"),
        (Operation::new().deadline(secs(30)), Scope::new(), 30, "`Operation::deadline`"),
        (Operation::new().deadline(secs(7200)), Scope::new(), 7200, "`Operation::deadline`"),
        (Operation::new(), Scope::new().deadline(secs(7200)), 7200, "`Scope::deadline`"),
    ] {
        let api = Api::script([status(202)]);
        let client = api.client(Resilience::builder());
        let error = scope.run(result_of(operation, &client, Method::GET)).await.unwrap_err();
        assert!(error.downcast_ref::<reqwest_middleware::Error>().unwrap().is_timeout());
        assert!(full_text(&*error).contains(setting), "{error:?}");
        assert_eq!(api.times().last().unwrap() / 1000, seconds - 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_poll_that_writes_is_not_repeated() {
    let api = Api::script([status(202)]);
    let error = result_of(Operation::new(), &api.client(quick()), Method::POST).await.unwrap_err();
    assert_eq!((ErrorKind::of(&*error), api.count()), (ErrorKind::InvalidRequest, 1));
    assert!(error.to_string().contains("`read_only`"), "{error}");
}
