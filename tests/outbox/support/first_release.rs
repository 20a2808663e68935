//! A process of the first release. `first_release/main.rs` lists its commands.

use std::process::Stdio;

use reqwest_resilience::outbox::MessageId;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

use super::{Db, PATIENCE};

/// The `User-Agent` of its deliveries.
pub(crate) const FIRST_RELEASE: &str = "first-release";

#[derive(Debug)]
pub(crate) struct FirstRelease {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

/// An error of the first release: the name of its kind, and then its text.
#[derive(Debug)]
pub(crate) struct Refusal(String);

impl Refusal {
    #[track_caller]
    pub(crate) fn assert_is_newer_format(&self) {
        assert!(self.0.starts_with("NewerFormat "), "{}", self.0);
    }
}

impl FirstRelease {
    pub(crate) async fn open(db: &Db) -> Result<Self, Refusal> {
        let program = std::env::var_os("OUTBOX_FIRST_RELEASE");
        let mut child = Command::new(program.expect("run this under .ci/first-release"))
            .arg(&db.url)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut process = Self { child, answers };
        process.answer().await?;
        Ok(process)
    }

    /// Opens the outbox and starts a worker with these options.
    pub(crate) async fn working(db: &Db, options: &str) -> Self {
        let mut process = Self::open(db).await.unwrap();
        process.ask(&format!("work {options}")).await.unwrap();
        process
    }

    pub(crate) async fn ask(&mut self, command: &str) -> Result<String, Refusal> {
        let input = self.child.stdin.as_mut().unwrap();
        input.write_all(format!("{command}\n").as_bytes()).await.unwrap();
        self.answer().await
    }

    /// `target` is a path, which options may follow.
    pub(crate) async fn enqueue(
        &mut self,
        origin: &str,
        target: &str,
    ) -> Result<MessageId, Refusal> {
        Ok(self.ask(&format!("enqueue {origin}{target}")).await?.parse().unwrap())
    }

    pub(crate) async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }

    async fn answer(&mut self) -> Result<String, Refusal> {
        let line = timeout(PATIENCE, self.answers.next_line()).await;
        let line = line.expect("the first release did not answer").unwrap();
        match line.expect("the first release has exited").split_once(' ').unwrap() {
            ("ok", value) => Ok(value.to_owned()),
            (_, error) => Err(Refusal(error.to_owned())),
        }
    }
}
