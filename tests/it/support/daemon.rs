//! A server program on loopback, with a port and a directory of its own.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::{fs, thread};

use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};

use super::{ms, net};

pub struct Daemon {
    pub address: SocketAddr,
    process: Option<Child>,
    directory: TempDir,
    /// Bound but not listening, so that no other test gets the port while the program is down.
    _port: TcpSocket,
}

impl Daemon {
    pub fn reserve() -> Self {
        let (directory, (_, port)) = (tempfile::tempdir().unwrap(), net::refusing());
        port.set_reuseaddr(true).unwrap();
        Self { address: port.local_addr().unwrap(), process: None, directory, _port: port }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Starts `command` in the directory, and waits until it listens.
    pub async fn run(&mut self, command: &mut Command) {
        let name = command.get_program().to_owned();
        let errors = fs::File::create(self.path("stderr")).unwrap();
        let spawned = command.current_dir(&self.directory).stderr(errors).spawn();
        let process = spawned.unwrap_or_else(|error| panic!("cannot run {name:?}: {error}"));
        let process = self.process.insert(process);
        for _ in 0..3000 {
            if TcpStream::connect(self.address).await.is_ok() {
                return;
            } else if process.try_wait().unwrap().is_some() {
                self.process = None;
                break;
            }
            tokio::time::sleep(ms(10)).await;
        }
        panic!("{name:?} did not start: {:?}", fs::read_to_string(self.path("stderr")));
    }

    /// Sends a signal, such as `HUP`, by the shell's own `kill`: a small Debian has no other.
    pub fn signal(&self, name: &str) {
        if let Some(process) = &self.process {
            let kill = format!("kill -s {name} {}", process.id());
            Command::new("sh").args(["-c", &kill]).status().unwrap();
        }
    }

    /// Sends a signal until the program has ended. HAProxy can miss one while it reloads.
    pub fn stop(&mut self, signal: &str) {
        while self.process.as_mut().is_some_and(|it| matches!(it.try_wait(), Ok(None))) {
            self.signal(signal);
            thread::sleep(ms(10));
        }
        self.process = None;
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // After `KILL`, a master process would leave its workers behind.
        self.stop("TERM");
    }
}
