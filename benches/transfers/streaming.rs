//! The rate and the peak memory of one large transfer, each in a new process.

use std::future::ready;
use std::time::Instant;

use futures_util::TryStreamExt;
use rand::seq::SliceRandom;
use reqwest_middleware::RequestBuilder;
use reqwest_resilience::{Download, Resilience};
use serde::{Deserialize, Serialize};

use crate::Role;
use crate::feed::{self, Feed};
use crate::file::{self, GIB, MIB};
use crate::support::child::{self, Server};
use crate::support::report::Target::{AtLeast, Under};
use crate::support::report::{self, Measure};
use crate::support::stats::Sample;
use crate::support::{self, api, clients, load, process};

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Contender {
    Bare,
    Ours,
    Retry,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Direction {
    Up,
    Down,
    /// Through [`Download`]. The peers have nothing like it, and read the response.
    DownResumably,
    /// An event stream, read as chunks.
    Chunks(Feed),
    /// The same through `Events`. The peers give the response to the same parser.
    Events(Feed),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Transfer(Contender, Direction);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Cost {
    seconds: f64,
    peak_mib: f64,
}

impl Transfer {
    /// `None` unless all `size` bytes get across.
    pub(crate) async fn run(self, size: u64, url: &str) -> Option<Cost> {
        let client = match self.0 {
            Contender::Bare => clients::bare().build(),
            Contender::Ours => clients::from_client_builder(Resilience::builder()).build(),
            Contender::Retry => clients::reqwest_retry().build(),
        };
        let ask = |feed: Feed| client.post(format!("{}{}", url.trim_end_matches('/'), feed.path()));
        let start = Instant::now();
        let is_whole = match self {
            Self(_, Direction::Up) => {
                load::succeeds(client.put(url).body(file::upload(size))).await
            }
            Self(Contender::Ours, Direction::DownResumably) => {
                length_of_download(client.get(url)).await == Some(size)
            }
            Self(_, Direction::Chunks(feed)) => length_of_response(ask(feed)).await == Some(size),
            Self(Contender::Ours, Direction::Events(feed)) => {
                feed::length_through_events(ask(feed)).await == Some(size)
            }
            Self(_, Direction::Events(feed)) => {
                feed::length_through_parser(ask(feed)).await == Some(size)
            }
            _ => length_of_response(client.get(url)).await == Some(size),
        };
        let seconds = start.elapsed().as_secs_f64();
        is_whole.then(|| Cost { seconds, peak_mib: process::peak_memory() })
    }
}

async fn length_of_response(request: RequestBuilder) -> Option<u64> {
    api::drain(request.send().await.ok()?.into()).await.ok()
}

async fn length_of_download(request: RequestBuilder) -> Option<u64> {
    let chunks = Download::new(request).into_stream();
    chunks.try_fold(0, |length, chunk| ready(Ok(length + chunk.len() as u64))).await.ok()
}

/// Medians over rounds, each paired with bare reqwest's transfer in that round.
struct OverBare {
    rate: f64,
    extra_mib: f64,
}

impl OverBare {
    fn of(contender: Contender, rounds: &[Round]) -> Option<Self> {
        let pair = |round: &Round| round[contender as usize].zip(round[Contender::Bare as usize]);
        let pairs = rounds.iter().map(pair).collect::<Option<Vec<_>>>()?;
        let median =
            |figure: fn(&(Cost, Cost)) -> f64| Sample::from_iter(pairs.iter().map(figure)).median();
        Some(Self {
            rate: median(|(it, bare)| bare.seconds / it.seconds),
            extra_mib: median(|(it, bare)| it.peak_mib - bare.peak_mib),
        })
    }
}

/// Indexed by [`Contender`].
type Round = [Option<Cost>; 3];

fn round(direction: Direction, size: u64, server: &Server) -> Round {
    let mut order = [Contender::Bare, Contender::Ours, Contender::Retry];
    order.shuffle(&mut rand::rng());
    let mut round = Round::default();
    for contender in order {
        let (transfer, url) = (Transfer(contender, direction), server.url.to_string());
        round[contender as usize] = child::run(&Role::Client { transfer, size, url });
    }
    round
}

pub(crate) fn compare_all() {
    let measures = [
        Measure::new(|it: &OverBare| it.rate, 3, " of the rate").must_be(AtLeast(0.95)),
        Measure::new(|it: &OverBare| it.extra_mib, 1, " MiB more").must_be(Under(8.0)),
    ];
    let files = [("1 GiB", GIB, 15), ("100 MiB", 100 * MIB, 41)];
    let (live, backlog) =
        ([("20 MiB", 20 * MIB, 21)], [("50 MiB", 50 * MIB, 41), ("1 GiB", GIB, 5)]);
    for (kind, direction, sizes) in [
        ("upload", Direction::Up, &files[..]),
        ("download", Direction::Down, &files),
        ("download through `Download`", Direction::DownResumably, &files),
        ("live event stream", Direction::Chunks(Feed::Live), &live),
        ("live event stream through `Events`", Direction::Events(Feed::Live), &live),
        ("backlog of events", Direction::Chunks(Feed::Backlog), &backlog),
        ("backlog of events through `Events`", Direction::Events(Feed::Backlog), &backlog),
    ] {
        for &(amount, size, count) in sizes.iter().filter(|_| support::is_chosen(kind)) {
            let server = Server::start(&Role::Server { size });
            let rounds: Vec<_> = (0..count).map(|_| round(direction, size, &server)).collect();
            let ours = OverBare::of(Contender::Ours, &rounds).expect("every byte gets across");
            let peer = OverBare::of(Contender::Retry, &rounds);
            report::compare(&format!("A {amount} {kind}"), &measures, &ours, [peer]);
        }
    }
}
