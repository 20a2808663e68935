//! A package manager, with one good mirror and one bad.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use futures_util::future::join_all;
use reqwest_resilience::testing::Repeatable;
use reqwest_resilience::{Balance, BoxError, Operation};

use super::checksums::sha256;
use super::*;

const ARCHIVES: usize = 200;
/// Each of the two runs may lose one request to the bad mirror.
const ATTEMPTS: usize = 4;

fn contents(number: usize) -> String {
    (0..100).map(|line| format!("{}\n", line * line * (number + 1))).collect()
}

fn archive(number: usize) -> Vec<u8> {
    let mut packed = Vec::new();
    GzEncoder::new(contents(number).as_bytes(), Compression::fast())
        .read_to_end(&mut packed)
        .unwrap();
    packed
}

fn number_of(seen: &Seen) -> usize {
    seen.path.rsplit('/').next().unwrap().parse().unwrap()
}

/// The mirror `a` is the bad one. Each request also looks for a wrong file under the final name.
fn mirrors(folder: PathBuf) -> Api {
    Api::from_fn(move |seen| {
        let (number, file) = (number_of(seen), archive(number_of(seen)));
        assert_absent_or_right(&folder, number);
        match (letter(&seen.path), number % 4) {
            ('b', _) => serve(seen, &file, "\"b\"", Fault::None),
            (_, 0) => serve(seen, &file, "\"a\"", Fault::Cuts(50)),
            (_, 1) => serve(seen, &file, "\"a\"", Fault::Crawls),
            (_, 2) => status(404),
            _ => serve(seen, &vec![0; file.len()], "\"a\"", Fault::None),
        }
    })
}

fn assert_absent_or_right(folder: &Path, number: usize) {
    if let Ok(found) = fs::read(folder.join(number.to_string())) {
        assert_eq!(found, archive(number));
    }
}

/// Unpacking fails once for every fifth archive, or always if it is `hopeless`.
async fn install(
    client: &ClientWithMiddleware,
    folder: &Path,
    number: usize,
    hopeless: bool,
) -> Result<String, BoxError> {
    let (path, is_busy) =
        (folder.join(number.to_string()), AtomicBool::new(number.is_multiple_of(5)));
    let step = || async {
        let watched = folder.to_owned();
        Download::new(client.get(format!("{URL}/{number}")))
            .sha256(sha256(&archive(number)))
            .min_speed(100, secs(2))
            .on_progress(move |_| assert_absent_or_right(&watched, number))
            .to_file(&path)
            .await?;
        if is_busy.swap(false, Relaxed) || hopeless {
            return Err("the disk is busy".into());
        }
        Ok(io::read_to_string(GzDecoder::new(fs::File::open(&path)?))?)
    };
    Operation::new().max_attempts(ATTEMPTS as u32).run(step).await
}

#[tokio::test(start_paused = true)]
async fn all_archives_arrive_within_their_attempts() {
    let _repeatable = Repeatable::with_seed(27);
    for balance in [Balance::Ordered, Balance::Latency] {
        for (order, read_ahead) in [([A, B], 0), ([B, A], 0), ([A, B], 1 << 18), ([B, A], 1 << 18)]
        {
            let folder = tempfile::tempdir().unwrap();
            let (api, folder) = (mirrors(folder.path().to_owned()), folder.path());
            let registry = regions().endpoints(order).balance(balance);
            let client =
                api.client(Resilience::builder().read_ahead_limit(read_ahead).api(registry));
            for batch in Vec::from_iter(0..ARCHIVES).chunks(50) {
                let installs = batch.iter().map(|&number| install(&client, folder, number, false));
                for (&number, unpacked) in batch.iter().zip(join_all(installs).await) {
                    assert_eq!(unpacked.unwrap(), contents(number));
                }
            }
            assert_eq!(fs::read_dir(folder).unwrap().count(), ARCHIVES);
            install(&client, folder, ARCHIVES, true).await.unwrap_err();

            let (mut requests, mut faults) = ([0; ARCHIVES + 1], [0; 4]);
            for seen in api.seen() {
                requests[number_of(&seen)] += 1;
                faults[number_of(&seen) % 4] += usize::from(letter(&seen.path) == 'a');
            }
            assert!(requests.iter().all(|&count| count <= ATTEMPTS), "{requests:?}");
            assert_eq!(requests[ARCHIVES], ATTEMPTS);
            assert!(!faults.contains(&0), "{balance:?} {order:?}: {faults:?}");
        }
    }
}
