//! This executable, run again in a role: as a server whose work must not count as the client's,
//! or as a client whose memory must not depend on what ran before it.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::{env, thread};

use reqwest::Url;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::api::{self, Api};

const ROLE: &str = "BENCH_ROLE";

/// The role that this process was started in, if it is a child.
pub(crate) fn role<R: DeserializeOwned>() -> Option<R> {
    env::var(ROLE).ok().map(|role| serde_json::from_str(&role).unwrap())
}

/// The command that starts a child, with pipes to it and from it.
pub(crate) fn command(role: &impl Serialize) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(ROLE, serde_json::to_string(role).unwrap());
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

/// Runs `work` in this child for as long as its parent lives.
pub(crate) fn until_parent_ends<F: Future>(work: impl FnOnce() -> F + Send + 'static) {
    thread::spawn(|| {
        super::runtime().block_on(async {
            work().await;
            std::future::pending::<()>().await;
        });
    });
    // The pipe closes however the parent ends.
    io::copy(&mut io::stdin(), &mut io::sink()).unwrap();
}

/// Gives the parent what it is waiting for.
pub(crate) fn tell_parent(message: &impl Serialize) {
    println!("{}", serde_json::to_string(message).unwrap());
}

/// Runs a child to its end, and gives what it told its parent.
pub(crate) fn run<T: DeserializeOwned>(role: &impl Serialize) -> T {
    Process::start(role).1
}

/// The child's half of [`Server::start`].
pub(crate) fn serve(api: impl Api) {
    until_parent_ends(async || tell_parent(&api::listen(Arc::new(api)).as_str()));
}

/// A server in a process of its own, which ends when this is dropped.
pub(crate) struct Server {
    pub(crate) url: Url,
    _process: Process,
}

impl Server {
    pub(crate) fn start(role: &impl Serialize) -> Self {
        let (process, url) = Process::start::<String>(role);
        Self { url: url.parse().unwrap(), _process: process }
    }
}

struct Process(Child);

impl Process {
    fn start<T: DeserializeOwned>(role: &impl Serialize) -> (Self, T) {
        let mut child = Self(command(role).spawn().unwrap());
        let line = BufReader::new(child.0.stdout.take().unwrap()).lines().next();
        (child, serde_json::from_str(&line.expect("the child reports").unwrap()).unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `wait` closes the child's standard input first.
        self.0.wait().unwrap();
    }
}
