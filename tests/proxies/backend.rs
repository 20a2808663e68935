//! A backend in a process of its own, which keeps a journal of the writes that it applied.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{post, put};
use axum::{Json, Router};
use http::StatusCode;
use http::header::RETRY_AFTER;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::support::daemon::Daemon;
use crate::support::{http, ms};
use crate::until;

const ADDRESS: &str = "PROXIES_TEST_BACKEND_ADDRESS";
const MODE: &str = "PROXIES_TEST_BACKEND_MODE";

/// What the backend does with a write. One that hangs goes on when the mode changes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Mode {
    Serve,
    /// Refuses a write with a 503 and `Retry-After`, but serves it if it comes again.
    RejectOnce,
    HangBeforeApplying,
    HangAfterApplying,
    /// Answers with this status at once, as a timeout layer may when the handler has run.
    FailAfterApplying(u16),
}

pub struct Backend(Daemon);

impl Backend {
    pub async fn start() -> Self {
        let mut backend = Self(Daemon::reserve());
        backend.restart(Mode::Serve).await;
        backend
    }

    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Runs this binary again, as the test below.
    pub async fn restart(&mut self, mode: Mode) {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "backend::the_journal_outlasts_a_killed_process"]);
        command.env(ADDRESS, self.address().to_string()).stdin(Stdio::piped());
        command.env(MODE, serde_json::to_string(&mode).unwrap());
        self.0.run(command.stdout(Stdio::null())).await;
    }

    pub fn kill(&mut self) {
        self.0.stop("KILL");
    }

    /// Closes the port and goes on with the writes in hand, as a server does that is told to stop.
    pub async fn stop_listening(&self) {
        self.0.signal("USR1");
        until("the port is closed", || TcpStream::connect(self.address()).is_err()).await;
    }

    pub async fn set(&self, mode: Mode) {
        let request = http().build().unwrap().put(format!("http://{}/mode", self.address()));
        request.json(&mode).send().await.unwrap().error_for_status().unwrap();
    }

    /// How often each write was applied, by its id.
    pub fn applied(&self) -> HashMap<u64, usize> {
        let mut counts = HashMap::new();
        self.journal("applied").into_iter().for_each(|id| *counts.entry(id).or_default() += 1);
        counts
    }

    /// The ids of the writes that began to hang, in order.
    pub fn hung(&self) -> Vec<u64> {
        self.journal("hung")
    }

    fn journal(&self, name: &str) -> Vec<u64> {
        let bytes = fs::read(self.0.path(name)).unwrap();
        Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes))
    }
}

struct Process {
    mode: watch::Sender<Mode>,
    applied: File,
    hung: File,
    rejected: Mutex<HashSet<u64>>,
}

impl Process {
    async fn write(self: Arc<Self>, id: u64) -> Response {
        // One unbuffered append is whole, and the kernel keeps it when the process is killed.
        let record = |mut journal: &File| journal.write_all(&id.to_le_bytes()).unwrap();
        let mode = *self.mode.borrow();
        let hang = async || {
            record(&self.hung);
            self.mode.subscribe().wait_for(|&now| now != mode).await.unwrap();
        };
        match mode {
            Mode::RejectOnce if self.rejected.lock().unwrap().insert(id) => {
                return (StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, "0")]).into_response();
            }
            Mode::HangBeforeApplying => hang().await,
            _ => {}
        }
        record(&self.applied);
        match mode {
            Mode::FailAfterApplying(status) => {
                return StatusCode::from_u16(status).unwrap().into_response();
            }
            Mode::HangAfterApplying => hang().await,
            // Long enough that a kill or a reload under load finds writes at this point.
            _ => tokio::time::sleep(ms(5)).await,
        }
        StatusCode::OK.into_response()
    }
}

async fn write(State(process): State<Arc<Process>>, Path(id): Path<u64>, _: Bytes) -> Response {
    // In a task of its own, the write goes on when the proxy closes the connection.
    tokio::spawn(process.write(id)).await.unwrap()
}

async fn set_mode(State(process): State<Arc<Process>>, Json(mode): Json<Mode>) {
    process.mode.send_replace(mode);
}

/// Serves until the input closes, as it does if the test's own process dies.
async fn serve(address: &str) {
    let open = |name| File::options().create(true).append(true).open(name).unwrap();
    let mode = watch::Sender::new(serde_json::from_str(&std::env::var(MODE).unwrap()).unwrap());
    let (applied, hung) = (open("applied"), open("hung"));
    let process = Arc::new(Process { mode, applied, hung, rejected: Mutex::default() });
    let routes = Router::new().route("/writes/{id}", post(write)).route("/mode", put(set_mode));
    let mut stop = signal(SignalKind::user_defined1()).unwrap();
    let server = axum::serve(TcpListener::bind(address).await.unwrap(), routes.with_state(process));
    let stopped = async move { stop.recv().await.unwrap() };
    tokio::spawn(server.with_graceful_shutdown(stopped).into_future());
    let _ = tokio::io::stdin().read_u8().await;
}

#[tokio::test]
async fn the_journal_outlasts_a_killed_process() {
    if let Ok(address) = std::env::var(ADDRESS) {
        return serve(&address).await;
    }
    let mut backend = Backend::start().await;
    let url = format!("http://{}/writes/7", backend.address());
    let post = async || http().build().unwrap().post(&url).send().await.map(|it| it.status());
    assert_eq!(post().await.unwrap(), 200);
    backend.kill();
    assert!(post().await.unwrap_err().is_connect());
    backend.restart(Mode::RejectOnce).await;
    assert_eq!(post().await.unwrap(), 503);
    assert_eq!(post().await.unwrap(), 200);
    assert_eq!(backend.applied(), [(7, 2)].into());
}
