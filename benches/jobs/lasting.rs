//! Outages that last longer than a call waits by default.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::contender::Contender;
use crate::site::{ROUND_TRIP, Site};
use crate::support::report::Target::AtMost;
use crate::support::server::{Caller, Link, Server, unavailable_if};
use crate::table::{Figure, Row, Run, WHOLE_JOB};

const MINUTE: Duration = Duration::from_secs(60);

pub(crate) async fn long_deadline() {
    const DOWN: Duration = Duration::from_secs(10);
    let run = async |contender: Contender, calls| {
        let server = Server::new(ROUND_TRIP, |arrival| unavailable_if(arrival.at < DOWN));
        let site = Site::new(contender.retrying_for(MINUTE), &server, Link::InProcess);
        site.batch(calls, calls, Caller::call).await
    };
    let job = "20 to 500 calls at once that may retry for 60 s; 503 for 10 s";
    let row = Row::run(job, [20, 100, 500], run).await.print(WHOLE_JOB).must_finish(1.0);
    row.check("seconds after the recovery", AtMost(5.0), |_, run, _, _| {
        Some(run.seconds - DOWN.as_secs_f64())
    });
}

pub(crate) async fn outage() {
    const FIGURES: &[Figure] = &[
        (|run| run.requests / run.calls, 2, " requests a call"),
        (|run| run.seconds, 1, " s at most to fail"),
    ];
    for (job, workers, most) in [
        ("503 for a minute; 100 calls a second", None, 1.03),
        ("503 for a minute; 50 workers", Some(50), 1.25),
    ] {
        let row = Row::run(job, [workers], through_an_outage).await.print(FIGURES);
        row.check("requests a call", AtMost(most), |_, run, _, _| Some(run.requests / run.calls))
            .check("seconds to fail", AtMost(8.0), |_, run, _, _| Some(run.seconds));
    }
}

/// The run's time is that of its slowest call.
async fn through_an_outage(contender: Contender, workers: Option<u32>) -> Run {
    let server = Server::new(ROUND_TRIP, |_| unavailable_if(true));
    let site = Site::new(contender.client(), &server, Link::InProcess);
    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    for number in 0..workers.unwrap_or(6000) {
        if workers.is_none() {
            sleep_until(start + Duration::from_millis(10) * number).await;
        }
        let caller = site.caller.clone();
        tasks.spawn(async move {
            let mut times = Vec::new();
            while times.is_empty() || (workers.is_some() && start.elapsed() < MINUTE) {
                let began = Instant::now();
                caller.call(number).await;
                times.push(began.elapsed());
                // An open circuit refuses a call in no time, so the minute would never end.
                sleep_until(began + ROUND_TRIP).await;
            }
            times
        });
    }
    let times = tasks.join_all().await.concat();
    let seconds = times.iter().max().unwrap().as_secs_f64();
    Run { seconds, ..site.run(times.len() as u32, 0) }
}
