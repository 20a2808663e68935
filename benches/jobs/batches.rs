//! A batch of 500 calls meets a restart, or a quota.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::TryStreamExt;
use http::StatusCode;
use http::header::RETRY_AFTER;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest_resilience::Download;

use crate::contender::Contender;
use crate::site::{ROUND_TRIP, Site};
use crate::support::api::reply;
use crate::support::load::succeeds;
use crate::support::report::Target::AtLeast;
use crate::support::server::{Caller, Link, Server, unavailable_if};
use crate::table::{Row, Run, WHOLE_JOB};

const CALLS: u32 = 500;
const AT_A_TIME: [u32; 4] = [1, 10, 50, 200];

#[derive(Clone, Copy, Debug)]
struct Restart {
    at_a_time: u32,
    /// The status while it lasts. With `None`, the port refuses.
    status: Option<u16>,
    lasts: Duration,
}

impl Restart {
    fn all(at_a_time: &[u32], statuses: &[Option<u16>], millis: &[u64]) -> Vec<Self> {
        let mut all = Vec::new();
        for &at_a_time in at_a_time {
            for &status in statuses {
                let lasting =
                    |&millis| Self { at_a_time, status, lasts: Duration::from_millis(millis) };
                all.extend(millis.iter().map(lasting));
            }
        }
        all
    }

    /// The server panics if it serves a call twice.
    async fn meet<F>(
        self,
        contender: Contender,
        link: Link,
        call: impl Fn(&Caller, u32) -> F + Send + Sync + 'static,
    ) -> Run
    where
        F: Future<Output = bool> + Send,
    {
        let mut served = HashSet::new();
        let server = Server::new(ROUND_TRIP, move |arrival| match self.status {
            Some(status) if arrival.at < self.lasts => reply(status.try_into().unwrap()),
            _ if served.insert(arrival.call) => reply(StatusCode::OK),
            _ => panic!("call {} is applied twice", arrival.call),
        });
        let closed = if self.status.is_none() { self.lasts } else { Duration::ZERO };
        let site = Site::closed_for(closed, contender.client(), &server, link);
        site.batch(CALLS, self.at_a_time, call).await
    }
}

const EVERY_FAULT: [Option<u16>; 3] = [None, Some(502), Some(503)];
const UP_TO_4_S: [u64; 4] = [500, 1000, 2000, 4000];

pub(crate) async fn restarts(link: Link) {
    let one = Restart::all(&[50], &[None], &[2000]);
    let rows = match link {
        Link::InProcess => vec![
            ("500 GETs, 50 at a time; the port refuses for 2 s", one),
            (
                "500 GETs, 1 to 200 at a time; refused, 502 or 503 for 0.5 to 4 s",
                Restart::all(&AT_A_TIME, &EVERY_FAULT, &UP_TO_4_S),
            ),
            ("The same for 5 s", Restart::all(&AT_A_TIME, &EVERY_FAULT, &[5000])),
        ],
        Link::Loopback => vec![
            ("500 GETs, 50 at a time; the port refuses for 2 s", one),
            (
                "500 GETs, 10 or 200 at a time; refused or 503 for 0.5 or 4 s",
                Restart::all(&[10, 200], &[None, Some(503)], &[500, 4000]),
            ),
        ],
    };
    for (job, variants) in rows {
        let get =
            async |contender, restart: Restart| restart.meet(contender, link, Caller::call).await;
        Row::run(job, variants, get)
            .await
            .print(WHOLE_JOB)
            .must_finish(0.99)
            .must_send_at_most(1.05);
    }
}

pub(crate) async fn other_calls() {
    let crowd = async |contender: Contender, calls| {
        let is_down = |at| at < Duration::from_secs(2);
        let server = Server::new(ROUND_TRIP, move |arrival| unavailable_if(is_down(arrival.at)));
        let site = Site::new(contender.client(), &server, Link::InProcess);
        site.batch(calls, calls, Caller::call).await
    };
    let row = Row::run("5,000 GETs at once; 503 for 2 s", [5000], crowd).await;
    row.print(WHOLE_JOB).must_finish(0.99).must_send_at_most(1.05);

    let download = async |contender: Contender, restart: Restart| {
        let call = |caller: &Caller, number| {
            let chunks = Download::new(caller.client.get(caller.url_of(number))).into_stream();
            async { chunks.try_collect::<Vec<_>>().await.is_ok() }
        };
        match contender.is_ours() {
            true => restart.meet(contender, Link::InProcess, call).await,
            false => restart.meet(contender, Link::InProcess, Caller::call).await,
        }
    };
    let variants = Restart::all(&AT_A_TIME, &EVERY_FAULT, &UP_TO_4_S);
    let row = Row::run("500 downloads, through 0.5 to 4 s of the same", variants, download).await;
    row.print(WHOLE_JOB).must_finish(0.99);

    let post = async |contender, restart: Restart| {
        let call = |caller: &Caller, number| {
            succeeds(caller.client.post(caller.url_of(number)).body("amount=999"))
        };
        restart.meet(contender, Link::InProcess, call).await
    };
    let variants = Restart::all(&AT_A_TIME, &[None], &UP_TO_4_S);
    let row = Row::run("500 POSTs without a key; refused for 0.5 to 4 s", variants, post).await;
    row.print(WHOLE_JOB).check("successes", AtLeast(495.0), |contender, run, _, _| {
        (contender == Contender::FromClientBuilder).then_some(run.successes)
    });
}

/// 50 requests a second.
#[derive(Clone, Copy, Debug)]
struct Quota {
    at_a_time: u32,
    /// It is counted in fixed windows of a second. Otherwise it is even, with a burst of 20.
    has_windows: bool,
    has_retry_after: bool,
    status: StatusCode,
    /// The server first answers 503 for this long.
    restart: Duration,
}

impl Quota {
    fn all(at_a_time: &[u32], has_windows: bool) -> impl Iterator<Item = Self> {
        at_a_time.iter().flat_map(move |&at_a_time| {
            let status = StatusCode::TOO_MANY_REQUESTS;
            [true, false].map(|has_retry_after| Self {
                at_a_time,
                has_windows,
                has_retry_after,
                status,
                restart: Duration::ZERO,
            })
        })
    }

    async fn meet(self, contender: Contender, link: Link) -> Run {
        let (mut left, mut last) = (if self.has_windows { 50.0 } else { 20.0 }, Duration::ZERO);
        let server = Server::new(ROUND_TRIP, move |arrival| {
            if arrival.at < self.restart {
                return reply(StatusCode::SERVICE_UNAVAILABLE);
            }
            left = match self.has_windows {
                true if arrival.at.as_secs() > last.as_secs() => 50.0,
                true => left,
                false => f64::min(left + 50.0 * (arrival.at - last).as_secs_f64(), 20.0),
            };
            last = arrival.at;
            if left >= 1.0 {
                left -= 1.0;
                return reply(StatusCode::OK);
            }
            let mut response = reply(self.status);
            response.headers_mut().extend(self.has_retry_after.then(|| (RETRY_AFTER, 1.into())));
            response
        });
        Site::new(contender.client(), &server, link)
            .batch(CALLS, self.at_a_time, Caller::call)
            .await
    }
}

pub(crate) async fn quotas(link: Link) {
    let rows: &[(_, &[u32], _)] = match link {
        Link::InProcess => &[
            ("500 GETs, 1 to 200 at a time; 50 a second with a burst of 20", &AT_A_TIME, false),
            ("The same; 50 in each fixed second", &AT_A_TIME, true),
        ],
        Link::Loopback => {
            &[("500 GETs, 50 or 200 at a time; 50 a second with a burst of 20", &[50, 200], false)]
        }
    };
    for &(job, at_a_time, has_windows) in rows {
        let run = async |contender, quota: Quota| quota.meet(contender, link).await;
        let row = Row::run(job, Quota::all(at_a_time, has_windows), run).await;
        row.print(WHOLE_JOB).must_finish(0.99).must_send_at_most(1.0);
    }
}

/// Jobs that have no target. In them, three attempts are often too few.
pub(crate) async fn hard_cases() {
    let flaky = async |contender: Contender, at_a_time| {
        let mut rng = StdRng::seed_from_u64(1);
        let server = Server::new(ROUND_TRIP, move |_| unavailable_if(rng.random_ratio(2, 5)));
        let site = Site::new(contender.client(), &server, Link::InProcess);
        site.batch(CALLS, at_a_time, Caller::call).await
    };
    let job = "500 GETs, 10 to 200 at a time; two replies in five are 503";
    Row::run(job, [10, 50, 200], flaky).await.print(WHOLE_JOB);

    let throttled = async |contender, at_a_time| {
        let (status, restart) = (StatusCode::SERVICE_UNAVAILABLE, Duration::ZERO);
        let quota =
            Quota { at_a_time, has_windows: false, has_retry_after: false, status, restart };
        quota.meet(contender, Link::InProcess).await
    };
    let job = "The same; 50 a second with a burst of 20, throttled by a bare 503";
    Row::run(job, [10, 50, 200], throttled).await.print(WHOLE_JOB);

    let both = async |contender, quota: Quota| {
        Quota { restart: Duration::from_secs(2), ..quota }.meet(contender, Link::InProcess).await
    };
    let job = "The same; 503 for 2 s, and then 50 a second with a burst of 20";
    Row::run(job, Quota::all(&[10, 50, 200], false), both).await.print(WHOLE_JOB);
}
