//! What happens to the endpoints, and what is measured.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use futures_util::future::join_all;
use http::Method;
use reqwest_resilience::Balance;
use tokio::time::sleep;

use crate::contender::{Contender, Load, Run};
use crate::region::{Health, Region};
use crate::support::report::Target::{AtLeast, AtMost, Exactly, Under};
use crate::support::report::{self, Measure};

const WELL: Health = Health::Answers(Duration::from_millis(20));
const LATENCY: Contender = Contender::Ours(Balance::Latency);

/// The seconds in which the first endpoint is ill, and those in which that must have been seen.
const ILL: Range<u32> = 10..40;
const SEEN: Range<u32> = 13..40;

struct Outcome {
    run: Run,
    /// That of the endpoint that was ill.
    port: u16,
    applied_twice: usize,
}

const SUCCESSES: Measure<Outcome> = Measure::new(Outcome::percent_succeeded, 2, "% succeed");

pub(crate) async fn one_of_three_fails() {
    let load = Load { method: Method::GET, per_second: 200, seconds: 70, attempts: 3 };
    let measures = [
        SUCCESSES.must_be(AtLeast(99.9)),
        Measure::new(|it: &Outcome| it.share(SEEN) * 100.0, 2, "% of attempts").must_be(Under(2.0)),
        Measure::new(Outcome::seconds_to_recover, 0, " s").must_be(AtMost(60.0)),
    ];
    let faults = [
        ("refuses connections", Health::Dead),
        ("hangs", Health::Hangs),
        ("answers 503", Health::Sheds),
    ];
    let contenders = [LATENCY, Contender::Ours(Balance::Ordered), Contender::Tower];
    let rows = faults
        .map(|(_, fault)| join_all(contenders.map(|it| play(it, 3, [WELL, fault], load.clone()))));
    for ((name, _), row) in faults.into_iter().zip(join_all(rows).await) {
        let [latency, ordered, tower] = row.try_into().ok().unwrap();
        report::compare(
            &format!("One of three {name}; `latency`"),
            &measures,
            &latency,
            [Some(tower)],
        );
        report::compare_or("", "The same; `ordered`", &measures, &ordered, [None]);
    }
}

pub(crate) async fn one_of_eleven_slows_down() {
    let load = Load { method: Method::GET, per_second: 1000, seconds: 60, attempts: 1 };
    let health = [167, 2000].map(|millis| Health::Answers(Duration::from_millis(millis)));
    let ours = play(LATENCY, 11, health, load.clone()).await;
    let tower = play(Contender::Tower, 11, health, load).await;
    let measure = Measure::new(Outcome::percent_succeeded, 3, "% succeed").must_be(AtLeast(99.5));
    let scenario = "11 at 167 ms; one slows to 2 s; 1,000 calls a second; one attempt";
    report::compare(scenario, &[measure], &ours, [Some(tower)]);
}

pub(crate) async fn writes_while_replies_are_lost() {
    let load = Load { method: Method::POST, per_second: 200, seconds: 50, attempts: 3 };
    let play =
        |contender| play(contender, 3, [Health::LosesReplies(0.05), Health::Dead], load.clone());
    let (ours, tower) = tokio::join!(play(LATENCY), play(Contender::Tower));
    let twice = Measure::new(|it: &Outcome| it.applied_twice as f64, 0, " applied at two");
    let scenario = "10,000 POSTs with keys; all three lose 5% of replies, and one dies";
    report::compare(scenario, &[twice.must_be(Exactly(0.0)), SUCCESSES], &ours, [Some(tower)]);
}

async fn play(
    contender: Contender,
    count: usize,
    [usual, ill]: [Health; 2],
    load: Load,
) -> Outcome {
    let mut regions = Vec::from_iter((0..count).map(|_| Region::new(usual)));
    let running = contender.run(&regions, load);
    let (run, ()) = tokio::join!(running, async {
        for (seconds, health) in [(ILL.start, ill), (ILL.end - ILL.start, usual)] {
            sleep(Duration::from_secs(seconds.into())).await;
            regions[0].set(health);
        }
    });
    let applied = Vec::from_iter(regions.iter().flat_map(Region::applied));
    let applied_twice = applied.len() - HashSet::<_>::from_iter(&applied).len();
    Outcome { run, port: regions[0].url.port().unwrap(), applied_twice }
}

impl Outcome {
    fn percent_succeeded(&self) -> f64 {
        self.run.calls.iter().filter(|call| call.1).count() as f64 * 100.0
            / self.run.calls.len() as f64
    }

    /// The part of the attempts in these `seconds` that went to the endpoint that was ill.
    fn share(&self, seconds: Range<u32>) -> f64 {
        let all = self.run.attempts.iter().filter(|it| seconds.contains(&(it.0.as_secs() as u32)));
        all.clone().filter(|it| it.1 == self.port).count() as f64 / all.count() as f64
    }

    /// Until the end of the first second in which it has 80% of its earlier share again.
    fn seconds_to_recover(&self) -> f64 {
        let usual = self.share(2..ILL.start);
        let back = (ILL.end..ILL.end + 60).find(|&at| self.share(at..at + 1) >= 0.8 * usual);
        back.map_or(f64::INFINITY, |at| f64::from(at + 1 - ILL.end))
    }
}
