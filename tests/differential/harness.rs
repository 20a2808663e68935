//! Runs each program with and without the middleware, and compares the outcomes.

use std::thread;
use std::time::Duration;

use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::Resilience;

use crate::exception::{self, Exception};
use crate::outcome::{Failure, Got, Outcome};
use crate::program::{Program, ms, secs};
use crate::server::{Site, Wire};

/// Fails with every difference that the `programs` show.
pub fn compare(programs: impl IntoIterator<Item = Program>) {
    let mut differences = Vec::new();
    for program in programs {
        let program = &program;
        thread::scope(|scope| {
            let kinds = [(false, program.on_own_client), (true, program.on_our_client)];
            let runs = kinds.map(|(is_ours, exception)| {
                let start = |is_bare| {
                    scope.spawn(move || Run { program, is_bare, is_ours, exception }.play())
                };
                (if is_ours { "our" } else { "the user's" }, start(true), start(false))
            });
            for (kind, bare, resilient) in runs {
                let Program { name, method, wire, reading, .. } = program;
                if let Err(text) = check(bare.join().unwrap(), resilient.join().unwrap()) {
                    let row = format!("{name} ({method}, {wire:?}, {reading:?})");
                    differences.push(format!("{row} on {kind} client:\n{text}"));
                }
            }
        });
    }
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
}

/// An outcome as text, in which the origins have names and not ports.
struct Transcript {
    lines: Vec<String>,
    /// The text of the last error.
    error: String,
    /// What that text must hold in the run with the middleware.
    words: Vec<&'static str>,
}

fn check(bare: Transcript, resilient: Transcript) -> Result<(), String> {
    let error = &resilient.error;
    if bare.lines != resilient.lines {
        let list = |mark, lines: &[String], other: &[String]| {
            let differing = lines.iter().filter(|line| !other.contains(line));
            differing.map(|line| format!("  {mark} {line}\n")).collect::<String>()
        };
        let expected = list("expected", &bare.lines, &resilient.lines);
        return Err(format!("{expected}{}  {error}", list("got", &resilient.lines, &bare.lines)));
    }
    match bare.words.iter().find(|word| !error.contains(**word)) {
        Some(word) => Err(format!("  {word:?} is not in {error:?}")),
        None => Ok(()),
    }
}

struct Run<'a> {
    program: &'a Program,
    is_bare: bool,
    is_ours: bool,
    exception: Option<Exception>,
}

impl Run<'_> {
    #[tokio::main(flavor = "current_thread", start_paused = true)]
    async fn play(self) -> Transcript {
        tokio::spawn(run_clock());
        let Program { name, wire, prelude, script, url, calls, fails, .. } = self.program;
        let site = Site::start(*wire, *prelude, script).await;
        let address = site.home.split_once("//").unwrap().1;
        let url = url.replace("{home}", &site.home).replace("{address}", address);
        let (client, mut got) = (self.client(&site), Vec::new());
        for _ in 0..*calls {
            let call = tokio::time::timeout(secs(300), self.call(&client, &url));
            got.push(call.await.unwrap_or_else(|_| panic!("{name} hangs")));
            // The server may still be reading, or closing the connection.
            tokio::time::sleep(ms(20)).await;
        }

        let log = std::mem::take(&mut *site.log.lock().unwrap());
        let (requests, preludes, connections) = (log.requests, log.preludes, log.connections);
        let mut outcome = Outcome { got, requests, preludes, connections };
        let error = outcome.got.last_mut().unwrap().failure().map(|it| it.text.clone());
        let mut words = Vec::new();
        if self.is_bare {
            let fails = *fails || matches!(self.exception, Some(Exception::NotResent));
            assert_eq!(error.is_some(), fails, "{name}: {error:?}");
            words = exception::expect(&mut outcome, self.exception);
        }
        let mut lines = Vec::from_iter(outcome.lines());
        for (name, address) in log.origins {
            lines.iter_mut().for_each(|line| *line = line.replace(&address.to_string(), name));
        }
        Transcript { lines, error: error.unwrap_or_default(), words }
    }

    fn client(&self, site: &Site) -> ClientWithMiddleware {
        let Program { wire, client: configure, before, after, .. } = self.program;
        let resilience = Resilience::default();
        let mut builder = match self.is_bare {
            true => exception::instruct(reqwest::Client::builder(), self.is_ours, self.exception),
            false if self.is_ours => resilience.client_builder(),
            false => reqwest::Client::builder(),
        };
        builder = builder.no_proxy().tls_certs_only(site.root.clone());
        if *wire == Wire::Http2 {
            builder = builder.http2_prior_knowledge();
        }
        let mut stack = ClientBuilder::new(configure(builder, site).build().unwrap());
        stack = before.iter().cloned().fold(stack, ClientBuilder::with_arc);
        if !self.is_bare {
            stack = stack.with(resilience);
        } else if let Some(Exception::WrappedEmptyBody) = self.exception {
            stack = stack.with(exception::wrap_empty_body);
        }
        after.iter().cloned().fold(stack, ClientBuilder::with_arc).build()
    }

    async fn call(&self, client: &ClientWithMiddleware, url: &str) -> Got {
        let send = async |url: &str| {
            let request = self.program.make_request(client, url);
            match self.program.own {
                None => Got::read(request.send().await, self.program.reading).await,
                Some(own) => {
                    own(request).await.map_or_else(|it| Got::Error(Failure::of(&it)), Got::Report)
                }
            }
        };
        let mut got = send(url).await;
        match self.exception.filter(|_| self.is_bare) {
            Some(Exception::Attempts(attempts) | Exception::Timeout(attempts, _)) => {
                for _ in 1..attempts {
                    got = send(url).await;
                }
            }
            Some(Exception::FollowedWithStream) => got = send(&got.location()).await,
            _ => {}
        }
        got
    }
}

/// Makes the paused clock run about 40 times as fast as the real one, and only while the runtime
/// is idle. So waits are short, and a busy machine causes no timeout. Without these small steps,
/// tokio would jump to the next timeout while bytes are still in a socket.
async fn run_clock() {
    loop {
        tokio::time::sleep(ms(10)).await;
        thread::sleep(Duration::from_micros(200));
    }
}
