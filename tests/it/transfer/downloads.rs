//! Downloads that go on after a break.

use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use reqwest_resilience::{Backoff, Download, DownloadError};

use crate::support::*;

const LENGTH: usize = 1000;

fn download(api: &Api) -> Download {
    let client = plain(quick().read_ahead_limit(0).read_timeout(ms(500)));
    Download::new(client.get(&api.url)).backoff(Backoff::exponential(ms(1), ms(2)))
}

/// The bytes that came, which must be the file's own, and the error after them.
async fn collect(download: Download) -> (usize, Option<DownloadError>) {
    let (mut chunks, mut bytes, mut error) = (download.into_stream(), Vec::new(), None);
    while let Some(chunk) = chunks.next().await {
        assert!(error.is_none());
        error = chunk.map(|chunk| bytes.extend(chunk)).err();
    }
    assert_eq!(bytes, pattern(bytes.len()));
    (bytes.len(), error)
}

/// The start of a 200, to be cut or stalled after 400 bytes.
fn first_part() -> Step {
    ok().length(LENGTH).chunk(ms(0), pattern(400))
}

fn tagged(step: Step) -> Step {
    step.header("etag", "\"v1\"")
}

fn partial(range: &str, bytes: std::ops::Range<usize>) -> Step {
    status(206)
        .header("content-range", format!("bytes {range}"))
        .chunk(ms(0), pattern(2 * LENGTH)[bytes].to_vec())
}

#[tokio::test]
async fn it_goes_on_after_cuts_stalls_outages_and_short_ranges() {
    let mut script = vec![
        tagged(first_part().then_cut()),
        tagged(partial("400-999/1000", 400..600).then_stall()),
    ];
    script.extend([status(503), closed(), status(503), tagged(partial("600-799/1000", 600..800))]);
    script.push(tagged(partial("800-999/1000", 800..1000)));
    let (api, reports) = (Api::script(script).listen().await, Arc::new(Mutex::new(Vec::new())));
    let log = Arc::clone(&reports);
    let watched = download(&api).on_progress(move |progress| {
        log.lock().unwrap().push((
            progress.received(),
            progress.total().unwrap(),
            progress.resumes(),
        ))
    });

    assert!(matches!(collect(watched).await, (LENGTH, None)));
    assert_eq!(
        api.headers("range"),
        [
            "-",
            "bytes=400-999",
            "bytes=600-999",
            "bytes=600-999",
            "bytes=600-999",
            "bytes=600-999",
            "bytes=800-999"
        ]
    );
    assert_eq!(api.headers("if-range")[1..], ["\"v1\""; 6]);
    assert_eq!(api.headers("accept-encoding"), ["identity"; 7]);
    assert_eq!(
        *reports.lock().unwrap(),
        [(0, 1000, 0), (400, 1000, 0), (600, 1000, 1), (800, 1000, 3), (1000, 1000, 4)]
    );
}

#[tokio::test]
async fn it_never_splices() {
    let rest = || partial("400-999/1000", 400..1000);
    for (resumed, expected) in [
        (tagged(ok().body(pattern(LENGTH))), "ignores `Range`"),
        (ok().header("etag", "\"v2\"").body(pattern(LENGTH)), "changed on the server"),
        (rest().header("etag", "\"v2\""), "changed on the server"),
        (tagged(partial("400-1099/1100", 400..1100)), "changed on the server"),
        (tagged(partial("399-999/1000", 399..1000)), "not the range"),
        (tagged(partial("401-999/1000", 401..1000)), "not the range"),
        (tagged(partial("400-1099/*", 400..1100)), "not the range"),
        (tagged(partial("400-499/1000", 400..1000)), "longer than"),
        (tagged(partial("soon", 400..1000)), "malformed"),
        (tagged(rest().header("content-encoding", "compress")), "`Content-Encoding`"),
        (tagged(rest().length(600).header("content-encoding", "gzip")), "may be compressed"),
        (rest(), "without the `ETag`"),
        (status(404), "404"),
        (status(416).header("content-range", "bytes */400"), "changed on the server"),
    ] {
        let api = Api::script([tagged(first_part().then_cut()), resumed]).listen().await;
        let (received, error) = collect(download(&api)).await;
        let error = error.unwrap();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(
            (received, api.count(), error.is_changed()),
            (400, 2, expected.starts_with("changed"))
        );
    }
}

#[tokio::test]
async fn it_does_not_resume_without_a_strong_validator() {
    for first in [first_part(), first_part().header("etag", "W/\"v1\"")] {
        let api = Api::script([first.then_cut()]).listen().await;
        assert!(collect(download(&api)).await.1.unwrap().to_string().contains("strong `ETag`"));
        assert_eq!(api.count(), 1);
    }
}

#[tokio::test]
async fn an_old_enough_date_serves_as_the_validator() {
    let date = "Sun, 06 Nov 1994 08:49:37 GMT";
    let script = [first_part().then_cut(), partial("400-999/1000", 400..1000)];
    let api = Api::script(script.map(|step| step.header("last-modified", date))).listen().await;
    assert!(matches!(collect(download(&api)).await, (LENGTH, None)));
    assert_eq!(api.headers("if-range"), ["-", date]);
}

#[tokio::test]
async fn a_file_of_unknown_length_is_resumed_to_its_end() {
    let start = tagged(ok().chunk(ms(0), pattern(400)).then_cut());
    let end = status(416).header("content-range", "bytes */1000");
    let api = Api::script([start, tagged(partial("400-999/*", 400..1000)), end]).listen().await;
    assert!(matches!(collect(download(&api)).await, (LENGTH, None)));
    assert_eq!(api.count(), 3);
}

#[tokio::test]
async fn resumes_that_bring_nothing_are_bounded() {
    let api = Api::script([tagged(first_part().then_cut()), status(503)]).listen().await;
    let (_, error) = collect(download(&api).max_fruitless_resumes(2)).await;
    assert_eq!((error.unwrap().status().unwrap().as_u16(), api.count()), (503, 1 + 2 * 3));
}

#[tokio::test]
async fn a_request_that_cannot_be_resumed_is_refused() {
    let (api, client) = (Api::script([ok()]).listen().await, plain(quick()));
    let error = collect(Download::new(client.post(&api.url))).await.1.unwrap();
    assert!(error.to_string().contains("must be a GET"));
    assert_eq!(api.count(), 0);
}

#[tokio::test]
async fn a_file_appears_under_its_name_only_when_it_is_whole() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("naïve file.bin");
    let files = || std::fs::read_dir(&directory).unwrap().count();
    std::fs::write(&path, "old").unwrap();

    let failing = Api::script([first_part().then_cut()]).listen().await;
    download(&failing).to_file(&path).await.unwrap_err();
    let stalled = Api::script([first_part().then_stall()]).listen().await;
    tokio::time::timeout(ms(200), download(&stalled).to_file(&path)).await.unwrap_err();
    assert_eq!((std::fs::read(&path).unwrap(), files()), (b"old".to_vec(), 1));

    let api =
        Api::script([tagged(first_part().then_cut()), tagged(partial("400-999/1000", 400..1000))])
            .listen()
            .await;
    let watched = path.clone();
    let download =
        download(&api).on_progress(move |_| assert_eq!(std::fs::read(&watched).unwrap(), b"old"));
    assert_eq!(download.to_file(&path).await.unwrap(), 1000);
    assert_eq!((std::fs::read(&path).unwrap(), files()), (pattern(LENGTH), 1));
}

#[tokio::test]
async fn a_path_that_cannot_be_written_is_named_before_anything_is_fetched() {
    let (api, directory) = (Api::script([ok()]).listen().await, tempfile::tempdir().unwrap());
    for path in [directory.path().join("missing/file"), directory.path().to_owned()] {
        let error = download(&api).to_file(&path).await.unwrap_err();
        assert!(error.to_string().contains(path.to_str().unwrap()) && api.count() == 0, "{error}");
    }
}

#[tokio::test]
async fn it_does_not_get_round_the_callers_own_limits() {
    for (client, first) in [
        (
            plain(quick().read_ahead_limit(0).repeat(reqwest_resilience::Repeat::Never)),
            first_part().then_cut(),
        ),
        (plain(quick().read_ahead_limit(0).total_timeout(ms(500))), first_part().then_stall()),
    ] {
        let api = Api::script([tagged(first)]).listen().await;
        assert!(matches!(collect(Download::new(client.get(&api.url))).await, (400, Some(_))));
        assert_eq!(api.count(), 1);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_private_file_stays_private_when_it_is_replaced() {
    use std::os::unix::fs::PermissionsExt;

    let (api, file) =
        (Api::script([ok().body("new")]).listen().await, tempfile::NamedTempFile::new().unwrap());
    download(&api).to_file(&file).await.unwrap();
    assert_eq!(std::fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_transient_status_is_waited_out_on_a_client_without_the_middleware() {
    let rest = tagged(partial("400-999/1000", 400..LENGTH));
    let api = Api::script([tagged(first_part()).then_cut(), status(503), rest]).listen().await;
    let client = reqwest_middleware::ClientBuilder::new(http().build().unwrap()).build();
    let (length, error) = collect(Download::new(client.get(&api.url))).await;
    assert_eq!((length, error.map(|error| error.to_string()), api.count()), (LENGTH, None, 3));
}

#[tokio::test(start_paused = true)]
async fn the_error_says_why_the_last_call_stopped_in_both_its_forms() {
    let throttled = status(429).header("retry-after", "50");
    for (answer, code, text) in [
        (throttled, Some(429), "Requests; 1 attempt (429); stopped: deadline (see `deadline`)"),
        (closed(), None, "the download failed (connection_lost); 3 attempts ("),
    ] {
        let api = Api::script([answer]);
        let download =
            Download::new(api.client(reqwest_resilience::Resilience::builder()).get(&api.url));
        let error = collect(download).await.1.unwrap();
        assert_eq!(error.status().map(|status| status.as_u16()), code);
        assert!(error.to_string().contains(text), "{error}");
        assert!(format!("{error:?}").contains(text), "{error:?}");
    }
}
