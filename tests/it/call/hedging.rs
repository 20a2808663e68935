//! Racing a second request against a slow read.

use reqwest_resilience::{
    CallOptions, Hedge, RateLimit, Repeat, RequestBuilderExt, ResilienceBuilder, Scope,
};

use crate::support::*;

fn hedged() -> ResilienceBuilder {
    quick().hedge(Hedge::after(ms(50)))
}

#[tokio::test(start_paused = true)]
async fn the_first_answer_that_is_no_transient_failure_wins() {
    let (slow, busy) = (ok().after(secs(1)), status(503));
    for (script, attempts, millis) in [
        ([ok().after(ms(40)), ok()], "1 attempt (200)", 40),
        ([slow.clone(), ok().after(ms(5))], "2 attempts (cancelled, 200)", 55),
        ([slow.clone(), status(404)], "2 attempts (cancelled, 404)", 50),
        ([ok().after(ms(60)), slow.clone()], "2 attempts (200, cancelled)", 60),
        ([slow.clone(), busy.clone()], "2 attempts (200, 503)", 1000),
        ([slow.clone(), closed()], "2 attempts (200, connection_lost)", 1000),
        ([busy.after(ms(60)), slow], "2 attempts (503, 200)", 1050),
    ] {
        let api = Api::script(script);
        let response = api.client(hedged()).get(&api.url).send().await.unwrap();
        let history = history(&response);
        assert!(history.to_string().starts_with(attempts) && response.status() != 503, "{history}");
        assert!(
            history
                .attempts()
                .iter()
                .enumerate()
                .all(|(n, attempt)| attempt.is_hedge() == (n == 1))
        );
        assert_eq!(api.elapsed(), ms(millis));
    }
}

#[tokio::test(start_paused = true)]
async fn when_both_fail_the_call_retries_after_the_longer_wait() {
    let api =
        Api::script([status(503).after(ms(100)), status(503).header("retry-after", "2"), ok()]);
    assert_eq!(api.client(hedged()).get(&api.url).send().await.unwrap().status(), 200);
    assert!(api.count() == 3 && api.times()[2] >= 2100);
}

#[tokio::test(start_paused = true)]
async fn only_reads_that_may_be_repeated_are_hedged() {
    let none = CallOptions::new;
    for (method, options, scope, requests) in [
        ("GET", none(), Scope::new(), 2),
        ("HEAD", none(), Scope::new(), 2),
        ("OPTIONS", none(), Scope::new(), 2),
        ("QUERY", none(), Scope::new(), 2),
        ("POST", none().read_only(), Scope::new(), 2),
        ("PUT", none(), Scope::new(), 1),
        ("DELETE", none(), Scope::new(), 1),
        ("POST", none().idempotency_key("k").repeat(Repeat::Always), Scope::new(), 1),
        ("GET", none().repeat(Repeat::Never), Scope::new(), 1),
        ("GET", none().no_hedge(), Scope::new(), 1),
        ("GET", none().hedge(Hedge::after(secs(2))), Scope::new(), 1),
        ("GET", none(), Scope::new().no_retries(), 1),
    ] {
        let api = Api::script([ok().after(secs(1))]);
        let request = api.client(hedged()).request(method.parse().unwrap(), &api.url).body("query");
        scope.run(request.options(options).send()).await.unwrap();
        assert_eq!(api.count(), requests, "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_is_slow_for_everyone_gets_a_tenth_more() {
    let api = Api::script([ok().after(ms(100))]);
    successes(&api.client(hedged()), &api.url, 1000, 20).await;
    assert!((1095..=1101).contains(&api.count()), "{}", api.count());
}

#[tokio::test(start_paused = true)]
async fn a_hedge_takes_a_turn_but_never_waits_for_one() {
    for (limit, requests) in [(RateLimit::per_second(100), 2), (RateLimit::per_second(10), 1)] {
        let api = Api::script([ok().after(secs(1))]);
        api.client(hedged().rate_limit(limit)).get(&api.url).send().await.unwrap();
        assert_eq!(api.count(), requests);
    }
}

#[tokio::test(start_paused = true)]
async fn quick_failures_do_not_lower_the_percentile() {
    for failure in [404, 503] {
        let api = Api::from_fn(move |seen| match seen.path.as_str() {
            "/bad" => status(failure),
            "/slow" => ok().after(secs(1)),
            _ => ok().after(ms(100)),
        });
        let client = api.client(quick().max_attempts(1).hedge(Hedge::percentile(50.0)));
        for path in [["/bad"; 100].as_slice(), &["/"; 30]].concat() {
            client.get(api.at(path)).send().await.unwrap();
        }
        assert_eq!(api.count(), 130);
        client.get(api.at("/slow")).send().await.unwrap();
        assert_eq!(api.times()[131] - api.times()[130], 100);
    }
}
