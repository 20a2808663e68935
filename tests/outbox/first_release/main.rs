//! Drives the first release's outbox. `.ci/first-release` builds this against that release, so it
//! can use only that release's API and dependencies.
//!
//! It opens the database at the URL in its argument, then obeys one command for each line of input.
//! It answers the opening and each command with a line: `ok [VALUE]` or `error KIND TEXT`.
//!
//! | Command | Does |
//! | --- | --- |
//! | `enqueue URL [keyed] [ordered] [entity=] [dedupe=] [delay=]` | Stores a POST; gives its id. |
//! | `settle ID delivered`, `settle ID abandoned` | Settles a message. |
//! | `work [lease=] [poll=] [backoff=] [tries=] [concurrency=]` | Starts the worker. |
//! | `stop` | Shuts the worker down. |
//! | `join` | Waits until the worker ends by itself. |
//!
//! Durations are in milliseconds. Deliveries carry `User-Agent: first-release`.

use std::time::Duration;

use reqwest::{Method, Request};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::outbox::{Error, Message, Outbox, Settlement, Worker};
use reqwest_resilience::{Backoff, Resilience};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_blocking};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let url = std::env::args().nth(1).expect("the database's URL");
    let mut driver = match Outbox::connect(&url).await {
        Ok(outbox) => Driver { outbox, running: None },
        Err(error) => return answer(Err(error)),
    };
    answer(Ok(String::new()));
    while let Some(line) = spawn_blocking(|| std::io::stdin().lines().next()).await.unwrap() {
        answer(driver.obey(&Vec::from_iter(line.unwrap().split_whitespace())).await);
    }
}

fn answer(result: Result<String, Error>) {
    match result {
        Ok(value) => println!("ok {value}"),
        Err(error) => println!("error {:?} {error}", error.kind()),
    }
}

struct Driver {
    outbox: Outbox,
    running: Option<Running>,
}

struct Running {
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<Result<(), Error>>,
}

impl Driver {
    async fn obey(&mut self, words: &[&str]) -> Result<String, Error> {
        match *words {
            ["enqueue", url, ref options @ ..] => {
                return Ok(self.outbox.enqueue(message(url, options)).await?.to_string());
            }
            ["settle", id, "delivered"] => {
                self.outbox.settle(id.parse().unwrap(), Settlement::Delivered).await?;
            }
            ["settle", id, "abandoned"] => {
                self.outbox.settle(id.parse().unwrap(), Settlement::Abandoned).await?;
            }
            ["work", ref options @ ..] => {
                let (shutdown, signal) = oneshot::channel();
                let task = tokio::spawn(worker(&self.outbox, options).run(signal));
                self.running = Some(Running { shutdown, task });
            }
            ["stop"] => {
                let Running { shutdown, task } = self.running.take().expect("a worker");
                drop(shutdown);
                task.await.unwrap()?;
            }
            ["join"] => {
                let Running { shutdown: _kept, task } = self.running.take().expect("a worker");
                task.await.unwrap()?;
            }
            _ => panic!("unknown command {words:?}"),
        }
        Ok(String::new())
    }
}

fn message(url: &str, options: &[&str]) -> Message {
    let mut request = Request::new(Method::POST, url.parse().unwrap());
    request.headers_mut().insert("content-type", "text/plain".parse().unwrap());
    *request.body_mut() = Some("lead".into());
    options.iter().fold(Message::new(request), |message, option| match split(option) {
        ("keyed", _) => message.keyed(),
        ("ordered", _) => message.ordered(),
        ("entity", id) => message.entity(id),
        ("dedupe", key) => message.dedupe_key(key),
        ("delay", delay) => message.delay(millis(delay)),
        _ => panic!("unknown option {option}"),
    })
}

fn worker(outbox: &Outbox, options: &[&str]) -> Worker {
    let worker = outbox.worker(client()).poll_interval(Duration::from_millis(20));
    options.iter().fold(worker, |worker, option| match split(option) {
        ("lease", lease) => worker.lease(millis(lease)),
        ("poll", interval) => worker.poll_interval(millis(interval)),
        ("backoff", wait) => worker.backoff(Backoff::exponential(millis(wait), millis(wait))),
        ("tries", tries) => worker.max_tries(tries.parse().unwrap()),
        ("concurrency", deliveries) => worker.concurrency(deliveries.parse().unwrap()),
        _ => panic!("unknown option {option}"),
    })
}

fn client() -> ClientWithMiddleware {
    const PATIENCE: Duration = Duration::from_secs(120);
    let http = reqwest::Client::builder().no_proxy().user_agent("first-release");
    let http = http.redirect(reqwest::redirect::Policy::none()).build().unwrap();
    let resilience = Resilience::builder().read_timeout(PATIENCE).deadline(PATIENCE);
    ClientBuilder::new(http).with(resilience.build().unwrap()).build()
}

fn split(option: &str) -> (&str, &str) {
    option.split_once('=').unwrap_or((option, ""))
}

fn millis(text: &str) -> Duration {
    Duration::from_millis(text.parse().unwrap())
}
