//! A `redis-server` for one run.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream};
use tokio::time::sleep;

pub(crate) struct Store {
    pub(crate) process: Child,
    /// Bound but not listening, so that nothing else gets the port while the store is down.
    port: TcpSocket,
}

impl Store {
    pub(crate) async fn start() -> Self {
        let port = TcpSocket::new_v4().unwrap();
        port.set_reuseaddr(true).unwrap();
        port.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self { process: run(&port).await, port }
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://{}", self.port.local_addr().unwrap())
    }

    pub(crate) fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Starts it again with no data.
    pub(crate) async fn restart(&mut self) {
        self.kill();
        self.process = run(&self.port).await;
    }

    /// The scripts that it has run. Each is one round trip.
    pub(crate) async fn round_trips(&self) -> f64 {
        let client = redis::Client::open(self.url()).unwrap();
        let mut connection = client.get_multiplexed_async_connection().await.unwrap();
        let stats: String =
            redis::cmd("INFO").arg("commandstats").query_async(&mut connection).await.unwrap();
        let calls = |command| {
            let (_, rest) = stats.split_once(&format!("cmdstat_{command}:calls="))?;
            rest.split_once(',')?.0.parse::<f64>().ok()
        };
        ["eval", "evalsha"].into_iter().filter_map(calls).sum()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.kill();
    }
}

async fn run(port: &TcpSocket) -> Child {
    let address = port.local_addr().unwrap();
    let mut command = Command::new("redis-server");
    command.args(["--bind", "127.0.0.1", "--port", &address.port().to_string(), "--save", ""]);
    let process = command.stdout(Stdio::null()).spawn().expect("`redis-server` is on the PATH");
    while TcpStream::connect(address).await.is_err() {
        sleep(Duration::from_millis(5)).await;
    }
    process
}
