//! Downloading processes that are killed.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::sync::watch;

use super::*;

const URL: &str = "DOWNLOAD_TEST_URL";
const PATH: &str = "DOWNLOAD_TEST_PATH";
const SIZE: usize = 2_000_000;

/// Serves a file, but only as far as the test has released it.
struct Server {
    url: String,
    released: watch::Sender<usize>,
    /// The offset that each request asked for.
    offsets: Arc<Mutex<Vec<usize>>>,
}

impl Server {
    async fn start() -> Self {
        let (released, limit) = watch::channel(0);
        let (file, offsets) = (Arc::new(pattern(SIZE)), Arc::new(Mutex::new(Vec::new())));
        let log = Arc::clone(&offsets);
        let server = net::serve(move |_, socket| {
            let (file, limit, log) = (Arc::clone(&file), limit.clone(), Arc::clone(&log));
            async move { drop(Self::answer(socket, &file, limit, &log).await) }
        });
        Self { url: server.await.http(), released, offsets }
    }

    async fn answer(
        mut socket: TcpStream,
        file: &[u8],
        mut limit: watch::Receiver<usize>,
        log: &Mutex<Vec<usize>>,
    ) -> io::Result<()> {
        let (mut lines, mut at) = (BufReader::new(&mut socket).lines(), 0);
        loop {
            match lines.next_line().await?.ok_or(io::ErrorKind::UnexpectedEof)?.as_str() {
                "" => break,
                line => at = line.strip_prefix("range: ").and_then(range_start).unwrap_or(at),
            }
        }
        log.lock().unwrap().push(at);
        let status = match at {
            0 => "200 OK".to_owned(),
            _ => format!("206 Partial\r\ncontent-range: bytes {at}-{}/{SIZE}", SIZE - 1),
        };
        let length = SIZE - at;
        let head = format!("HTTP/1.1 {status}\r\netag: \"v1\"\r\ncontent-length: {length}\r\n\r\n");
        socket.write_all(head.as_bytes()).await?;
        while at < SIZE {
            let end = *limit.wait_for(|&end| end > at).await.map_err(io::Error::other)?;
            socket.write_all(&file[at..end]).await?;
            at = end;
        }
        Ok(())
    }

    fn release(&self, bytes: usize) {
        self.released.send_replace(bytes);
    }

    fn offsets(&self) -> Vec<usize> {
        self.offsets.lock().unwrap().clone()
    }

    /// Runs this binary again, as the test below.
    fn spawn_client(&self, target: &Target) -> Child {
        Command::new(std::env::current_exe().unwrap())
            .args([
                "--exact",
                "transfer::download_cases::kills::a_killed_process_asks_only_for_the_rest",
            ])
            .env(URL, &self.url)
            .env(PATH, &target.path)
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }
}

async fn succeeds(mut child: Child) {
    assert!(child.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_killed_process_asks_only_for_the_rest() {
    if let (Ok(url), Some(path)) = (std::env::var(URL), std::env::var_os(PATH)) {
        let request = plain(quick().read_timeout(secs(120))).get(url);
        return assert_eq!(Download::new(request).to_file(path).await.unwrap(), SIZE as u64);
    }
    let (server, target) = (Server::start().await, Target::new());
    server.release(1_500_000);
    let mut child = server.spawn_client(&target);
    until(|| target.parts_with(1_500_000) == 1).await;
    child.kill().await.unwrap();
    assert!(!target.path.exists());

    server.release(SIZE);
    succeeds(server.spawn_client(&target)).await;
    assert_eq!(server.offsets(), [0, 1_500_000]);
    target.assert_holds_only(&pattern(SIZE));
}

/// Keeps `count` processes downloading to one path, and kills some of them in each of 50 rounds.
/// Returns the offsets of the requests.
async fn kill_fifty_times(count: usize, seed: u64) -> Vec<usize> {
    let (server, target) = (Server::start().await, Target::new());
    let mut rng = StdRng::seed_from_u64(seed);
    let mut children = Vec::from_iter((0..count).map(|_| server.spawn_client(&target)));
    let (mut released, mut saved) = (0, 0);
    for round in 0..50 {
        released += rng.random_range(SIZE / 100..SIZE / 50);
        server.release(released);
        // Other kills come early: during the start, the recovery, the request or a write.
        if round % 4 == 0 {
            until(|| target.parts_with(released) >= count).await;
            saved = released;
        }
        tokio::time::sleep(Duration::from_micros(rng.random_range(0..120_000))).await;
        let victims = rng.random_range(1..1 << count);
        for (_, child) in children.iter_mut().enumerate().filter(|(n, _)| victims >> n & 1 == 1) {
            assert!(child.try_wait().unwrap().is_none(), "a process ended by itself");
            child.kill().await.unwrap();
            *child = server.spawn_client(&target);
        }
        assert!(target.parts_with(saved) >= count, "round {round} lost saved bytes");
    }
    server.release(SIZE);
    for child in children {
        succeeds(child).await;
    }
    target.assert_holds_only(&pattern(SIZE));
    server.offsets()
}

#[tokio::test]
async fn fifty_kills_end_with_the_right_bytes_and_no_litter() {
    let offsets = kill_fifty_times(1, 1).await;
    assert_eq!(offsets.iter().filter(|&&offset| offset == 0).count(), 1, "{offsets:?}");
    assert!(offsets.len() > 12, "{offsets:?}");
    assert!(offsets.iter().any(|&offset| offset > SIZE / 2), "{offsets:?}");
}

#[tokio::test]
async fn so_do_fifty_kills_of_two_processes_with_one_path() {
    let offsets = kill_fifty_times(2, 2).await;
    assert!(offsets.iter().filter(|&&offset| offset > 0).count() > 12, "{offsets:?}");
    assert!(offsets.iter().any(|&offset| offset > SIZE / 2), "{offsets:?}");
}

#[tokio::test]
async fn the_survivor_removes_what_a_killed_process_left() {
    let (server, target) = (Server::start().await, Target::new());
    server.release(1000);
    let [mut victim, survivor] = [(); 2].map(|()| server.spawn_client(&target));
    until(|| target.parts_with(1000) == 2).await;
    victim.kill().await.unwrap();
    server.release(SIZE);
    succeeds(survivor).await;
    target.assert_holds_only(&pattern(SIZE));
}
