//! A real nginx on loopback, with a directory of its own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::daemon::Daemon;

pub struct Nginx {
    pub url: String,
    daemon: Daemon,
}

impl Nginx {
    /// Serves the files in [`Self::path`], with `directives` in its `http` block.
    pub async fn start(directives: &str) -> Self {
        let mut daemon = Daemon::reserve();
        let http = format!("{directives} server {{ listen {}; root .; }}", daemon.address);
        configure(&daemon, "master_process off;", &http);
        daemon.write("index.html", "ok");
        run(&mut daemon).await;
        Self { url: format!("http://{}", daemon.address), daemon }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.daemon.path(name)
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

/// Writes a configuration with these directives at the top level and in the `http` block.
pub fn configure(daemon: &Daemon, main: &str, http: &str) {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path {it};"))
        .concat();
    let config = format!(
        "daemon off; pid nginx.pid; {main} events {{}}
         http {{ {temporary} log_format short '$status'; access_log access.log short; {http} }}"
    );
    daemon.write("nginx.conf", &config);
}

pub async fn run(daemon: &mut Daemon) {
    let mut command = Command::new("nginx");
    command.arg("-p").arg(daemon.path("")).args(["-c", "nginx.conf", "-e", "stderr"]);
    daemon.run(&mut command).await;
}
