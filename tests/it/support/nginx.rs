//! A real nginx on loopback, with a directory of its own.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command};

use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{ms, net};

pub struct Nginx {
    pub url: String,
    process: Child,
    directory: TempDir,
}

impl Nginx {
    /// Serves the files in [`Self::path`], with `directives` in its `http` block.
    pub async fn start(directives: &str) -> Self {
        let (directory, (url, port)) = (tempfile::tempdir().unwrap(), net::refusing());
        let address = port.local_addr().unwrap();
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|it| format!("{it}_temp_path {it};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
             http {{ {temporary} log_format short '$status'; access_log access.log short; {directives}
                     server {{ listen {address}; root .; }} }}"
        );
        fs::write(directory.path().join("nginx.conf"), config).unwrap();
        fs::write(directory.path().join("index.html"), "ok").unwrap();

        drop(port);
        let mut command = Command::new("nginx");
        command.arg("-p").arg(directory.path()).args(["-c", "nginx.conf", "-e", "error.log"]);
        let nginx =
            Self { url, process: command.spawn().expect("nginx is on the PATH"), directory };
        for _ in 0..1000 {
            if TcpStream::connect(address).await.is_ok() {
                return nginx;
            }
            tokio::time::sleep(ms(10)).await;
        }
        panic!("nginx did not start: {:?}", fs::read_to_string(nginx.path("error.log")));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// How many requests it has answered with `status`.
    pub fn answered(&self, status: u16) -> usize {
        fs::read_to_string(self.path("access.log"))
            .unwrap()
            .lines()
            .filter(|line| line.parse() == Ok(status))
            .count()
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
