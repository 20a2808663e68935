//! Ranges, validators, headers and short bodies.

use bytes::Bytes;
use http::HeaderName;

use super::*;

const GENERATION: HeaderName = HeaderName::from_static("x-goog-generation");

fn generation(step: Step, number: &str) -> Step {
    step.header("x-goog-generation", number)
}

#[tokio::test]
async fn a_server_that_ignores_open_ranges_is_resumed() {
    let api = Api::from_fn(|seen| match seen.header("range") {
        Some("bytes=400-999") => tagged(partial(400..1000, LENGTH)),
        _ => tagged(cut_at(400)),
    });
    assert_eq!(streamed(download(&api)).await.unwrap(), pattern(LENGTH));
}

#[tokio::test]
async fn the_range_is_open_until_the_length_is_known() {
    let first = ok().chunk(ms(0), pattern(400)).then_cut();
    let script = [first, partial(400..600, LENGTH), partial(600..1000, LENGTH)];
    let api = Api::script(script.map(tagged));
    assert_eq!(streamed(download(&api)).await.unwrap(), pattern(LENGTH));
    assert_eq!(api.headers("range"), ["-", "bytes=400-", "bytes=600-999"]);
}

#[tokio::test]
async fn a_named_header_takes_the_place_of_the_etag() {
    let rest = partial(400..1000, LENGTH).header("etag", "\"of another node\"");
    let api = Api::script([generation(tagged(cut_at(400)), "7"), generation(rest, "7")]);
    let bytes = streamed(download(&api).validator_header(GENERATION)).await.unwrap();
    assert_eq!(bytes, pattern(LENGTH));
    assert_eq!(api.headers("if-range"), ["-", "-"]);
}

#[tokio::test]
async fn a_named_header_must_come_back_unchanged() {
    let rest = || tagged(partial(400..1000, LENGTH));
    for (answer, expected) in
        [(generation(rest(), "8"), "changed"), (rest(), "without the `validator_header`")]
    {
        let api = Api::script([generation(tagged(cut_at(400)), "7"), answer]);
        let error = streamed(download(&api).validator_header(GENERATION)).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test]
async fn without_the_named_header_the_etag_serves() {
    let api = Api::script([cut_at(400), partial(400..1000, LENGTH)].map(tagged));
    streamed(download(&api).validator_header(GENERATION)).await.unwrap();
    assert_eq!(api.headers("if-range"), ["-", "\"v1\""]);
}

#[tokio::test]
async fn an_immutable_file_needs_no_validator() {
    let rest = || partial(400..1000, LENGTH);
    for script in [[cut_at(400), rest()], [tagged(cut_at(400)), rest().header("etag", "\"b\"")]] {
        let api = Api::script(script);
        assert_eq!(streamed(download(&api).immutable()).await.unwrap(), pattern(LENGTH));
        assert_eq!(api.headers("if-range"), ["-", "-"]);
    }
}

#[tokio::test]
async fn an_immutable_file_must_keep_its_length() {
    let api = Api::script([cut_at(400), partial(400..1100, 1100)]);
    assert!(streamed(download(&api).immutable()).await.unwrap_err().is_changed());
}

#[tokio::test]
async fn a_stream_offers_the_first_responses_headers_before_any_byte() {
    let first = cut_at(400).header("content-disposition", "attachment; filename=secret.pdf");
    let api = Api::script([first, partial(400..1000, LENGTH)].map(tagged));
    let (download, reports) = watched(download(&api));
    streamed(download).await.unwrap();
    assert_eq!(Vec::from_iter(reports().iter().map(Progress::received)), [0, 400, 1000]);
    for report in reports() {
        assert_eq!(report.headers()["content-disposition"], "attachment; filename=secret.pdf");
        assert!(!format!("{report:?}").contains("secret"));
    }
}

#[tokio::test]
async fn a_restart_replaces_the_headers_even_for_an_empty_file() {
    let script =
        [cut_at(400).header("content-type", "a/old"), ok().header("content-type", "a/new")];
    let (download, reports) = watched(download(&Api::script(script)));
    download.to_file(Target::new()).await.unwrap();
    assert_eq!(reports().last().unwrap().headers()["content-type"], "a/new");
}

/// Bodies that end after 400 of 1,000 bytes with no error: streamed, and already buffered.
fn short_bodies() -> [Step; 2] {
    [ok().length(LENGTH).chunk(ms(0), pattern(400)), ok().length(LENGTH).body(pattern(400))]
}

#[tokio::test]
async fn a_body_that_ends_early_without_an_error_is_an_error() {
    for short in short_bodies() {
        let api = Api::script([short]);
        // This client reads a small body ahead, and so hides its size.
        streamed(download_of(api.client(quick()).get(&api.url))).await.unwrap_err();
        let target = Target::new();
        download(&api).to_file(&target).await.unwrap_err();
        assert_eq!(target.files().len(), 0);
    }
}

#[tokio::test]
async fn a_body_that_ends_early_without_an_error_is_resumed() {
    for short in short_bodies() {
        let api = Api::script([short, partial(400..1000, LENGTH)].map(tagged));
        assert_eq!(streamed(download(&api)).await.unwrap(), pattern(LENGTH));
    }
}

#[tokio::test]
async fn an_http2_stream_that_is_reset_without_an_error_code_is_no_whole_file() {
    let server = net::serve(|_, socket| async move {
        let mut connection = h2::server::handshake(socket).await.unwrap();
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            let head = http::Response::builder().header("content-length", LENGTH).body(());
            let mut body = respond.send_response(head.unwrap(), false).unwrap();
            body.send_data(Bytes::from(pattern(400)), false).unwrap();
            tokio::spawn(async move {
                tokio::time::sleep(ms(20)).await;
                body.send_reset(h2::Reason::NO_ERROR);
            });
        }
    })
    .await;
    let client = from_client_builder(quick(), |http| http.http2_prior_knowledge());
    let (download, reports) = watched(download_of(client.get(server.http())));
    streamed(download).await.unwrap_err();
    assert_eq!(reports().last().unwrap().received(), 400);
}

#[tokio::test]
async fn a_body_that_a_middleware_made_longer_is_whole() {
    let api = Api::script([ok().length(400).chunk(ms(0), pattern(LENGTH))]);
    assert_eq!(streamed(download(&api)).await.unwrap(), pattern(LENGTH));
}
