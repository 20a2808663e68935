//! Playing one job on paused time.

use std::sync::Mutex;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use reqwest_resilience::testing::{Answer, FakeServer, Received, Repeatable};
use reqwest_resilience::{Backoff, History, HistoryHandle, Resilience};
use tokio::runtime::Builder;
use tokio::time::{Instant, sleep};

use super::scenario::{CALLS, Fault, Scenario, Trouble};
use crate::ms;

pub(super) struct Job {
    pub(super) calls: Vec<Call>,
    pub(super) writes_applied: usize,
    pub(super) took: Duration,
}

pub(super) struct Call {
    pub(super) number: usize,
    pub(super) has_succeeded: bool,
    pub(super) took: Duration,
    pub(super) history: History,
}

pub(super) fn run(scenario: &Scenario, seed: u64) -> Job {
    let _repeatable = Repeatable::with_seed(seed);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(play(scenario))
}

async fn play(scenario: &Scenario) -> Job {
    let mut settings = Resilience::builder().max_attempts(scenario.max_attempts);
    if let Some(wait) = scenario.backoff {
        settings = settings.backoff(Backoff::schedule([wait]));
    }
    let (server, start) = (server(scenario), Instant::now());
    let client = server.client(settings.build().unwrap());
    let refusal = match scenario.trouble {
        Trouble::Restart { fault: Fault::Refused, begins, lasts } => Some((begins, lasts)),
        Trouble::Outage(Fault::Refused) => Some((Duration::ZERO, Duration::MAX)),
        _ => None,
    };
    if let Some((begins, lasts)) = refusal {
        let server = server.clone();
        tokio::spawn(async move {
            sleep(begins).await;
            server.refuse_connections(lasts);
        });
    }

    let call = async |number| {
        let url = format!("http://127.0.0.1:1/{number}");
        let request = if refusal.is_some() { client.post(url).body("x") } else { client.get(url) };
        let (began, handle) = (Instant::now(), HistoryHandle::new());
        let response = request.with_extension(handle.clone()).send().await;
        let has_succeeded = response.is_ok_and(|response| response.status() == 200);
        Call { number, has_succeeded, took: began.elapsed(), history: handle.get().unwrap() }
    };
    let numbers = (0..CALLS).step_by(1 + usize::from(scenario.calls_in_body));
    let mut items = stream::iter(numbers).map(&call).buffer_unordered(scenario.at_a_time);
    let mut calls = Vec::new();
    while let Some(item) = items.next().await {
        if scenario.calls_in_body {
            calls.push(call(item.number + 1).await);
        }
        calls.push(item);
    }
    Job { calls, writes_applied: server.applied().len(), took: start.elapsed() }
}

fn server(&Scenario { trouble, round_trip, .. }: &Scenario) -> FakeServer {
    let quota = Mutex::new((Duration::ZERO, 20.0));
    let failure = |fault| match fault {
        Fault::Status(status) => Answer::status(status),
        Fault::Closed => Answer::closed(),
        // The port refuses, so no request that comes is affected.
        Fault::Refused => Answer::status(200),
    };
    let answer = move |request: &Received| match trouble {
        Trouble::Restart { fault, begins, lasts }
            if (begins..begins + lasts).contains(&request.at()) =>
        {
            failure(fault)
        }
        Trouble::Outage(fault) => failure(fault),
        Trouble::Quota { has_windows, has_retry_after }
            if !take_unit(&mut quota.lock().unwrap(), has_windows, request.at()) =>
        {
            let throttled = Answer::status(429);
            if has_retry_after { throttled.header("retry-after", "1") } else { throttled }
        }
        Trouble::BadUrl(status) if is_bad(request.url().path()[1..].parse().unwrap()) => {
            Answer::status(status)
        }
        _ => Answer::status(200),
    };
    FakeServer::from_fn(move |request| answer(request).after(round_trip))
}

pub(super) fn is_bad(number: usize) -> bool {
    number.is_multiple_of(3)
}

fn take_unit((last, left): &mut (Duration, f64), has_windows: bool, now: Duration) -> bool {
    if !has_windows {
        *left = f64::min(*left + (now - *last).div_duration_f64(ms(20)), 20.0);
    } else if now.as_secs() > last.as_secs() {
        *left = 50.0;
    }
    *last = now;
    let has_unit = *left >= 1.0;
    *left -= f64::from(has_unit);
    has_unit
}
