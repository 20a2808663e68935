//! Requests with a `Range` of their own.

use reqwest_resilience::testing::{Answer, FakeServer};

use super::*;

fn ranged(api: &Api, range: &str) -> Download {
    download_of(client(api).get(&api.url).header("range", range))
}

#[tokio::test(start_paused = true)]
async fn exactly_those_bytes_come_through_a_cut() {
    for (range, bytes, rest) in [
        ("bytes=200-699", 200..700, "bytes=300-699"),
        ("Bytes=200-", 200..1000, "bytes=300-999"),
        ("bytes=-300", 700..1000, "bytes=800-999"),
        ("bytes=200-5000", 200..1000, "bytes=300-999"),
        ("bytes=-5000", 0..1000, "bytes=100-999"),
    ] {
        let expected = pattern(LENGTH)[bytes].to_vec();
        let start = expected[..100].to_vec();
        let server = FakeServer::from_fn(move |request| {
            let answer = Answer::file(request, pattern(LENGTH));
            if request.index() % 2 == 0 { answer.body(start.clone()) } else { answer }
        });
        let client = server.client(quick().read_ahead_limit(0).build().unwrap());
        let download = || download_of(client.get(URL).header("range", range));

        assert_eq!(streamed(download()).await.unwrap(), expected, "{range}");
        let (target, (download, reports)) = (Target::new(), watched(download()));
        let length = download.to_file(&target).await.unwrap();
        target.assert_holds_only(&expected);
        assert_eq!(server.received()[3].headers()["range"], rest);
        assert!(reports().iter().all(|report| report.total() == Some(length)));
        assert_eq!(reports().last().unwrap().received(), length);
    }
}

#[tokio::test(start_paused = true)]
async fn a_shorter_206_is_continued() {
    let api = Api::script([200..300, 300..700].map(|bytes| tagged(partial(bytes, LENGTH))));
    assert_eq!(streamed(ranged(&api, "bytes=200-699")).await.unwrap(), pattern(700)[200..]);
    assert_eq!(api.headers("range"), ["bytes=200-699", "bytes=300-699"]);
}

#[tokio::test(start_paused = true)]
async fn a_range_past_an_unknown_end_stops_there() {
    let first = status(206).header("content-range", "bytes 2-4/*").body("cde");
    let api = Api::script([first, status(416).header("content-range", "bytes */5")].map(tagged));
    assert_eq!(streamed(ranged(&api, "bytes=2-99")).await.unwrap(), b"cde");
}

#[tokio::test(start_paused = true)]
async fn other_bytes_are_an_error() {
    let open = status(206).header("content-range", "bytes 0-2/*").body("abc");
    for (range, answer, expected) in [
        ("bytes=200-699", whole(), "ignores `Range`"),
        ("bytes=0-699", whole(), "ignores `Range`"),
        ("bytes=-300", whole(), "ignores `Range`"),
        ("bytes=0-", ok().header("content-range", "bytes 0-2/9").body("abc"), "ignores `Range`"),
        ("bytes=200-699", partial(100..700, LENGTH), "not the range"),
        ("bytes=200-699", partial(200..800, LENGTH), "not the range"),
        ("bytes=-300", partial(0..300, LENGTH), "not the range"),
        ("bytes=-300", open, "where the file ends"),
        ("bytes=1000-", status(416).header("content-range", "bytes */1000"), "416"),
    ] {
        let (api, target) = (Api::script([tagged(answer)]), Target::new());
        let error = ranged(&api, range).to_file(&target).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{range}: {error}");
        assert_eq!((api.count(), target.files().len()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_200_will_do_if_the_range_covers_the_file() {
    for range in ["bytes=0-", "bytes=0-999", "bytes=-2000"] {
        assert_eq!(
            streamed(ranged(&Api::script([whole()]), range)).await.unwrap(),
            pattern(LENGTH)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_changes_gives_the_same_range_of_the_new_version() {
    let api = Api::from_fn(|seen| match seen.index {
        0 => serve(seen, &[0; LENGTH], "\"v1\"", Fault::Cuts(100)),
        _ => serve(seen, &pattern(LENGTH), "\"v2\"", Fault::None),
    });
    let target = Target::new();
    ranged(&api, "bytes=200-699").to_file(&target).await.unwrap();
    target.assert_holds_only(&pattern(700)[200..]);
    assert_eq!(api.headers("range"), ["bytes=200-699", "bytes=300-699", "bytes=200-699"]);
}

#[tokio::test(start_paused = true)]
async fn the_users_own_if_range_must_hold() {
    let get = |api: &Api, etag| {
        let request = client(api).get(&api.url).header("range", "bytes=0-999");
        streamed(download_of(request.header("if-range", etag)))
    };
    let api = Api::from_fn(|seen| serve(seen, &pattern(LENGTH), "\"v1\"", Fault::Cuts(600)));
    assert_eq!(get(&api, "\"v1\"").await.unwrap(), pattern(LENGTH));
    assert!(get(&api, "\"v0\"").await.unwrap_err().is_changed());
    let ignoring = Api::script([tagged(partial(0..LENGTH, LENGTH))]);
    assert!(get(&ignoring, "\"v0\"").await.unwrap_err().is_changed());
}

#[tokio::test(start_paused = true)]
async fn a_bad_range_is_refused_before_any_request() {
    let api = Api::script([whole()]);
    for range in ["bytes=0-1,5-6", "items=0-1", "bytes=5-4", "bytes=-0", "bytes=-", "bytes=+1-", ""]
    {
        let error = streamed(ranged(&api, range)).await.unwrap_err();
        assert!(error.to_string().contains("`bytes=a-b`"), "{range}: {error}");
    }
    assert_eq!(api.count(), 0);
}
