//! What a download makes of the files that a killed process left, in every state they can be in.

use http::HeaderName;
use reqwest_resilience::{CallOptions, Repeat, RequestBuilderExt, Scope};

use super::*;

const BIG: usize = 700_000;
/// More than two blocks.
const SAVED: usize = 600_000;
const BLOCK: usize = 256 * 1024;

/// Serves the file and its ranges.
fn server() -> Api {
    Api::from_fn(|seen| match seen.header("range").and_then(range_start) {
        Some(start) => tagged(partial(start..BIG, BIG)).header("content-type", "image/png"),
        None => tagged(ok().body(pattern(BIG))),
    })
}

fn stalling_after(head: Step, bytes: usize) -> Api {
    Api::script([head.chunk(ms(0), pattern(bytes)).then_stall()])
}

/// The files of a download as a kill would leave them.
struct Leftover {
    target: Target,
    part: PathBuf,
    record: PathBuf,
    contents: [Vec<u8>; 2],
}

impl Leftover {
    async fn new() -> Self {
        Self::made_by(download).await
    }

    async fn made_by(download: impl FnOnce(&Api) -> Download) -> Self {
        let api = stalling_after(tagged(ok().length(BIG)), SAVED);
        Self::of(download(&api), SAVED, Target::new()).await
    }

    /// Copies the files when they hold `bytes`, drops the download, and puts them back.
    async fn of(download: Download, bytes: usize, target: Target) -> Self {
        let copy = async {
            until(|| target.parts_with(bytes) == 1).await;
            let paths = ["part", "resume"].map(|end| target.files_ending_in(end).remove(0));
            (paths.each_ref().map(|path| fs::read(path).unwrap()), paths)
        };
        let (contents, [part, record]) = tokio::select! {
            result = download.to_file(&target) => panic!("it did not stall: {result:?}"),
            copy = copy => copy,
        };
        assert_eq!(target.files().len(), 0, "a dropped download leaves nothing");
        let leftover = Self { target, part, record, contents };
        leftover.restore();
        leftover
    }

    fn restore(&self) {
        fs::write(&self.part, &self.contents[0]).unwrap();
        fs::write(&self.record, &self.contents[1]).unwrap();
    }

    /// Downloads the file, and gives the offset that its only request asked for.
    async fn finish(&self) -> usize {
        self.finish_with(download).await
    }

    async fn finish_with(&self, download: impl FnOnce(&Api) -> Download) -> usize {
        let api = server();
        assert_eq!(download(&api).to_file(&self.target).await.unwrap(), BIG as u64);
        self.target.assert_holds_only(&pattern(BIG));
        assert_eq!(api.count(), 1);
        range_start(&api.headers("range")[0]).unwrap_or(0)
    }
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[tokio::test]
async fn the_same_download_asks_for_the_rest_and_reports_the_whole_file() {
    let (leftover, api) = (Leftover::new().await, server());
    let (download, reports) = watched(download(&api));
    download.to_file(&leftover.target).await.unwrap();
    leftover.target.assert_holds_only(&pattern(BIG));
    assert_eq!(api.headers("range"), ["bytes=600000-699999"]);
    assert_eq!(api.headers("if-range"), ["\"v1\""]);

    let first = &reports()[0];
    assert_eq!((first.received(), first.total(), first.restarts()), (600_000, Some(700_000), 0));
    assert_eq!(first.headers()["content-type"], "image/png");
    assert_eq!(first.headers()["content-length"], "700000");
    assert!(!first.headers().contains_key("content-range"));
}

/// The names and the record are those that 0.1.1 gives the first 400 bytes of this download.
#[tokio::test]
async fn a_part_from_an_earlier_release_resumes() {
    let record = b"reqwest-resilience part 1\ne42a5bc15cc65754958766b79c89d4e0\n\
        etag\n\"v1\"\n\n700000\n\x90\x01\0\0\0\0\0\0\xdf\x7c\x20\xe8\x2f\x93\x70\xf3";
    let target = Target::new();
    let path = |extension| {
        target.path.with_file_name(format!(".e10b9e3f02d35f27a5d754d23e6ccda2-0.{extension}"))
    };
    let contents = [pattern(400), record.to_vec()];
    let leftover = Leftover { part: path("part"), record: path("resume"), contents, target };
    leftover.restore();
    assert_eq!(leftover.finish().await, 400);
}

/// Release 0.1.1 locks its record with the standard library's lock.
#[tokio::test]
async fn a_part_that_an_earlier_release_still_writes_is_left_alone() {
    let leftover = Leftover::new().await;
    let record = fs::File::open(&leftover.record).unwrap();
    record.lock().unwrap();

    let api = server();
    download(&api).to_file(&leftover.target).await.unwrap();
    assert_eq!(api.headers("range"), ["-"]);
    assert_eq!(fs::read(&leftover.part).unwrap(), leftover.contents[0]);

    drop(record);
    assert_eq!(leftover.finish().await, SAVED);
}

#[tokio::test]
async fn the_longest_file_name_works() {
    let api = stalling_after(tagged(ok().length(BIG)), SAVED);
    let leftover = Leftover::of(download(&api), SAVED, Target::named(&"n".repeat(255))).await;
    assert_eq!(leftover.finish().await, SAVED);
}

#[tokio::test]
async fn every_kind_of_validator_is_saved() {
    let (then, now) = ("Sun, 06 Nov 1994 08:49:37 GMT", "Sun, 06 Nov 1994 09:00:00 GMT");
    let describe = |step: Step| {
        let step = step.header("last-modified", then).header("date", now);
        step.header("x-version", "7").header("content-encoding", "compress")
    };
    let named =
        |download: Download| download.validator_header(HeaderName::from_static("x-version"));
    for choose in [(|download| download) as fn(Download) -> Download, named, Download::immutable] {
        let api = stalling_after(describe(ok().length(LENGTH)), 400);
        let leftover = Leftover::of(choose(download(&api)), 400, Target::new()).await;
        let api = Api::script([describe(partial(400..1000, LENGTH))]);
        choose(download(&api)).to_file(&leftover.target).await.unwrap();
        leftover.target.assert_holds_only(&pattern(LENGTH));
    }
}

#[tokio::test]
async fn another_downloads_part_is_discarded() {
    let others: [fn(&Api) -> Download; 7] = [
        |api| download_of(client(api).get(api.at("/other"))),
        |api| download_of(client(api).get(api.at("?other"))),
        |api| download_of(client(api).get(&api.url).header("accept-language", "fr")),
        |api| download_of(client(api).get(&api.url).bearer_auth("another user")),
        |api| download_of(client(api).get(&api.url).body("a query")),
        |api| download_of(client(api).get(&api.url).options(CallOptions::new().partition("b"))),
        |api| download(api).immutable(),
    ];
    let leftover = Leftover::new().await;
    for other in others {
        leftover.restore();
        assert_eq!(leftover.finish_with(other).await, 0);
    }
    leftover.restore();
    let scope = Scope::new().options(CallOptions::new().partition("b"));
    assert_eq!(scope.run(leftover.finish()).await, 0);
}

#[tokio::test]
async fn a_new_trace_id_is_the_same_download() {
    let traced = |api: &Api| download_of(client(api).get(&api.url).header("traceparent", "00-1"));
    assert_eq!(Leftover::new().await.finish_with(traced).await, SAVED);
}

#[tokio::test]
async fn no_secret_is_saved() {
    let leftover = Leftover::made_by(|api| {
        let request = client(api).get(api.at("/secret?secret")).header("x-api-key", "secret");
        download_of(request.options(CallOptions::new().partition("secret")))
    })
    .await;
    let record = String::from_utf8_lossy(&leftover.contents[1]);
    let saved = format!("{record} {:?}", leftover.target.files());
    assert!(saved.contains("\"v1\""));
    assert!(!saved.contains("secret"), "{saved}");
    assert!(!saved.contains("127.0.0.1"), "{saved}");
}

#[tokio::test]
async fn a_record_that_is_torn_or_damaged_anywhere_is_trusted_only_up_to_there() {
    let api = stalling_after(tagged(ok().length(LENGTH)), 400);
    let leftover = Leftover::of(download(&api), 400, Target::new()).await;
    let api = Api::script([whole()]);
    let client = client(&api);
    let damages: [fn(&mut Vec<u8>, usize); 2] = [Vec::truncate, |bytes, at| bytes[at] ^= 1];
    for at in 0..leftover.contents[1].len() {
        for damage in damages {
            leftover.restore();
            edit(&leftover.record, |bytes| damage(bytes, at));
            download_of(client.get(&api.url)).to_file(&leftover.target).await.unwrap();
            leftover.target.assert_holds_only(&pattern(LENGTH));
            assert_eq!(api.headers("range").last().unwrap(), "-", "at byte {at}");
        }
    }
}

#[tokio::test]
async fn only_the_blocks_that_reached_the_disk_are_kept() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(Damage, usize); 6] = [
        (Vec::clear, 0),
        (|part| part.truncate(SAVED - 1), 2 * BLOCK),
        (|part| part[BLOCK + 4096..][..4096].fill(0), BLOCK),
        (|part| part.fill(0), 0),
        (|part| part.resize(BIG, 0), SAVED),
        (|part| part.resize(BIG + 1, 0), 0),
    ];
    let leftover = Leftover::new().await;
    for (damage, kept) in damages {
        leftover.restore();
        edit(&leftover.part, damage);
        assert_eq!(leftover.finish().await, kept);
    }
}

#[tokio::test]
async fn one_file_without_the_other_is_removed() {
    let leftover = Leftover::new().await;
    // A kill after the rename leaves the record.
    for missing in [&leftover.part, &leftover.record] {
        leftover.restore();
        fs::remove_file(missing).unwrap();
        assert_eq!(leftover.finish().await, 0);
    }
}

#[tokio::test]
async fn a_complete_part_is_confirmed_by_its_last_byte() {
    for head in [ok().length(BIG), ok()] {
        let api = stalling_after(tagged(head), BIG);
        let leftover = Leftover::of(download(&api), BIG, Target::new()).await;
        assert_eq!(leftover.finish().await, BIG - 1);

        leftover.restore();
        let api = Api::script([ok().header("etag", "\"v2\"").body("new")]);
        download(&api).to_file(&leftover.target).await.unwrap();
        leftover.target.assert_holds_only(b"new");
    }
}

#[tokio::test]
async fn a_part_that_the_server_does_not_continue_starts_over() {
    let new = || ok().header("etag", "\"v2\"").body("new");
    let leftover = Leftover::new().await;
    for (script, bytes) in [
        (vec![new()], b"new".to_vec()),
        (vec![tagged(ok().body(pattern(BIG)))], pattern(BIG)),
        (vec![status(416), new()], b"new".to_vec()),
        (vec![partial(SAVED..BIG, BIG).header("etag", "\"v2\""), new()], b"new".to_vec()),
    ] {
        leftover.restore();
        let api = Api::script(script.clone());
        let (download, reports) = watched(download(&api));
        download.to_file(&leftover.target).await.unwrap();
        leftover.target.assert_holds_only(&bytes);
        assert_eq!(api.count(), script.len());
        assert_eq!((reports()[0].received(), reports()[0].restarts()), (0, 1));
    }
}

#[tokio::test]
async fn a_saved_part_outlasts_a_short_outage() {
    let leftover = Leftover::new().await;
    let api =
        Api::script(vec![status(503); 3].into_iter().chain([tagged(partial(SAVED..BIG, BIG))]));
    download(&api).to_file(&leftover.target).await.unwrap();
    leftover.target.assert_holds_only(&pattern(BIG));
}

#[tokio::test]
async fn a_saved_part_allows_no_second_request_under_repeat_never() {
    let leftover = Leftover::new().await;
    for failure in [status(416), closed()] {
        leftover.restore();
        let api = Api::script([failure, whole()]);
        let request = api.client(quick().repeat(Repeat::Never)).get(&api.url);
        download_of(request).to_file(&leftover.target).await.unwrap_err();
        assert_eq!(api.headers("range"), ["bytes=600000-699999"]);
        assert_eq!(leftover.target.files().len(), 0);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_link_in_place_of_a_leftover_is_not_written_through() {
    let links: [fn(&Path, &Path) -> std::io::Result<()>; 2] =
        [|to, at| std::os::unix::fs::symlink(to, at), |to, at| fs::hard_link(to, at)];
    let (leftover, victim) = (Leftover::new().await, Target::new());
    for link in links {
        for (path, content) in [&leftover.part, &leftover.record].iter().zip(&leftover.contents) {
            leftover.restore();
            fs::rename(path, &victim).unwrap();
            link(&victim.path, path).unwrap();
            assert_eq!(leftover.finish().await, 0);
            victim.assert_holds_only(content);
        }
    }
}

#[tokio::test]
async fn a_saved_range_is_continued_only_as_the_same_range() {
    let ranged = |api: &Api, range| download_of(client(api).get(&api.url).header("range", range));
    for range in ["bytes=100-999", "bytes=100-", "bytes=-900"] {
        let head = tagged(status(206)).header("content-range", "bytes 100-999/1000").length(900);
        let stalling = Api::script([head.body(pattern(500)[100..].to_vec()).then_stall()]);
        let leftover = Leftover::of(ranged(&stalling, range), 400, Target::new()).await;
        let api = Api::from_fn(|seen| serve(seen, &pattern(LENGTH), "\"v1\"", Fault::None));

        ranged(&api, range).to_file(&leftover.target).await.unwrap();
        leftover.target.assert_holds_only(&pattern(LENGTH)[100..]);
        leftover.restore();
        ranged(&api, "bytes=50-949").to_file(&leftover.target).await.unwrap();
        leftover.target.assert_holds_only(&pattern(LENGTH)[50..950]);
        assert_eq!(api.headers("range"), ["bytes=500-999", "bytes=50-949"]);
    }
}

#[cfg(feature = "checksum")]
#[tokio::test]
async fn saved_bytes_count_for_the_checksum_and_belong_to_it() {
    let digest = checksums::sha256(&pattern(BIG));
    let checked = |api: &Api| download(api).sha256(&digest);
    let leftover = Leftover::made_by(checked).await;
    assert_eq!(leftover.finish_with(checked).await, SAVED);
    leftover.restore();
    assert_eq!(leftover.finish_with(|api| download(api).immutable()).await, 0);

    let wrong = Api::script([ok().length(BIG).body(vec![7; 400]).then_stall()]);
    let (leftover, api) = (Leftover::of(checked(&wrong), 400, Target::new()).await, server());
    checked(&api).to_file(&leftover.target).await.unwrap();
    leftover.target.assert_holds_only(&pattern(BIG));
    assert_eq!(api.headers("range"), ["bytes=400-699999", "-"]);
}
