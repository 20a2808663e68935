//! A package manager. It installs 200 archives from two mirrors, of which the first cuts, crawls,
//! lacks files or gives wrong bytes.
//!
//! ```text
//! cargo run -p integrations --example packages
//! ```

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::testing::{Answer, FakeServer, Received};
use reqwest_resilience::{Api, BoxError, Download, Operation, Resilience};
use sha2::{Digest, Sha256};

const PACKAGES: u64 = 200;
const REGISTRY: &str = "https://bad.example.com";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bar = ProgressBar::new(PACKAGES);
    let log = bar.clone();
    let resilience = Resilience::builder()
        .api(Api::new("registry", REGISTRY).endpoints([REGISTRY, "https://good.example.com"]))
        .on_retry(move |failed| log.suspend(|| println!("{}: {failed}", failed.url().path())))
        .build()?;
    let mirrors = FakeServer::from_fn(mirror);
    let (client, folder) = (mirrors.client(resilience), tempfile::tempdir()?);

    stream::iter(0..PACKAGES)
        .map(|package| install(&client, package, folder.path()))
        .buffer_unordered(16)
        .inspect_ok(|()| bar.inc(1))
        .try_collect::<()>()
        .await?;
    bar.finish();

    for package in 0..PACKAGES {
        assert_eq!(fs::read_to_string(folder.path().join(package.to_string()))?, source(package));
    }
    println!("{PACKAGES} packages are right, after {} requests", mirrors.received().len());
    Ok(())
}

/// Downloading and unpacking share four attempts, whichever of them fails.
async fn install(client: &ClientWithMiddleware, package: u64, to: &Path) -> Result<(), BoxError> {
    // A real package manager has this from its lock file.
    let checksum = hex::encode(Sha256::digest(archive(package)));
    let step = || async {
        let (packed, unpacked) = (to.join(format!("{package}.gz")), to.join(package.to_string()));
        Download::new(client.get(format!("{REGISTRY}/{package}")))
            .sha256(&checksum)
            .min_speed(1000, Duration::from_millis(300)) // on a real network, allow 30 s
            .to_file(&packed)
            .await?;
        let unpack =
            || io::copy(&mut GzDecoder::new(File::open(packed)?), &mut File::create(unpacked)?);
        tokio::task::spawn_blocking(unpack).await??;
        Ok(())
    };
    Operation::new().max_attempts(4).run(step).await
}

fn mirror(request: &Received) -> Answer {
    let package = request.url().path()[1..].parse().expect("the path is a number");
    let file = archive(package);
    let answer = Answer::file(request, file.clone());
    match package % 4 {
        _ if request.url().host_str() == Some("good.example.com") => answer,
        0 => answer.body(file[..20].to_vec()).then_cut(),
        1 => file
            .iter()
            .fold(answer.body(""), |slow, &byte| slow.chunk(Duration::from_secs(1), vec![byte])),
        2 => Answer::status(404),
        _ => Answer::file(request, archive(package + 1)),
    }
}

fn source(package: u64) -> String {
    format!("pub const PACKAGE: u64 = {package};\n").repeat(100)
}

fn archive(package: u64) -> Vec<u8> {
    let (source, mut packed) = (source(package), Vec::new());
    let mut encoder = GzEncoder::new(source.as_bytes(), Compression::fast());
    encoder.read_to_end(&mut packed).expect("memory can be read");
    packed
}
