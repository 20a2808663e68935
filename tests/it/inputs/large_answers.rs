//! Headers, bodies, URLs and labels far larger than any that are in use.

use std::time::Duration;

use futures_util::TryStreamExt;
use reqwest_resilience::{
    CallOptions, Download, RateLimit, RequestBuilderExt, Resilience, Verdict,
};

use super::{MB, assert_short};
use crate::support::*;

async fn wait_for(answer: Step) -> Option<Duration> {
    let api = Api::script([answer]);
    let client = api.client(quick().max_attempts(1).rate_limit(RateLimit::adaptive()));
    history_of(client.get(&api.url)).await.retry_after()
}

fn list(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..count).map(item)).join(separator)
}

#[tokio::test(start_paused = true)]
async fn each_of_many_quotas_finds_its_policy() {
    let states = list(50_000, ",", |n| format!("p{n};r={}", n.abs_diff(49_999)));
    let policies = list(50_000, ",", |n| format!("p{n};q=9;w={}", n % 50 + 1));
    let answer = status(429).header("ratelimit", states).header("ratelimit-policy", policies);
    assert_eq!(wait_for(answer).await, Some(secs(50)));
}

#[tokio::test(start_paused = true)]
async fn a_long_date_is_not_read_for_each_of_many_waits() {
    let waits = list(50_000, ",", |_| "1000000001".into()) + ",7";
    let answer = status(429).header("retry-after", waits).header("date", "1 ".repeat(MB));
    assert_eq!(wait_for(answer).await, Some(secs(7)));
}

#[tokio::test(start_paused = true)]
async fn only_the_first_hundred_lines_about_quotas_are_read() {
    for (lines_before, expected) in [(99, Some(secs(9))), (100, None), (1000, None)] {
        let with_room = |step: Step, _| step.header("x-ratelimit-remaining", "1");
        let answer = (0..lines_before).fold(status(429), with_room);
        let answer = answer.header("x-ratelimit-remaining", "0").header("x-ratelimit-reset", "9");
        assert_eq!(wait_for(answer).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_megabyte_of_noise_in_any_header_changes_no_result() {
    let names = "age content-encoding content-range content-type date etag last-modified location \
        ratelimit ratelimit-policy retry-after retry-after-ms server x-ratelimit-bucket \
        x-ratelimit-remaining x-ratelimit-reset x-should-retry";
    let noise = ["(", "a;b=1,", "x:-+ Z", "/.."].map(|text| text.repeat(MB / 4 / text.len()));
    let noisy = |step: Step| {
        let lines = names.split(' ').map(|name| (name, noise.concat()));
        lines.fold(step, |step, (name, value)| step.header(name, value))
    };
    let api = Api::script([noisy(status(503)), noisy(ok().body("data"))]);
    let client = api.client(quick().rate_limit(RateLimit::adaptive()));
    let chunks: Vec<_> =
        Download::new(client.get(&api.url)).into_stream().try_collect().await.unwrap();
    assert_eq!((&chunks.concat()[..], api.count()), (&b"data"[..], 2));
}

#[tokio::test(start_paused = true)]
async fn a_download_with_a_long_validator_and_a_huge_length_only_fails() {
    let (etag, length) = (format!("\"{}\"", "e".repeat(160 * 1024)), u64::MAX - 2);
    let file = |code| status(code).header("etag", &etag);
    let api = Api::script([
        file(200).header("content-length", length.to_string()).chunk(ms(0), "da").then_cut(),
        file(206).header("content-range", format!("bytes 2-{0}/{0}", "9".repeat(MB))).body("ta"),
    ]);
    let client = api.client(quick().max_attempts(1));
    let download = Download::new(client.get(&api.url)).into_stream();
    let error = download.try_collect::<Vec<_>>().await.unwrap_err();
    assert_short(&full_text(&error), "`Content-Range` is missing or malformed");
    assert_eq!(api.headers("if-range")[1], etag);
}

#[tokio::test(start_paused = true)]
async fn a_classifier_is_shown_a_long_stream_of_small_chunks() {
    for (chunk, shown) in [("data: a\n\n", 100_001), (": comment", 1)] {
        let events = ok().header("content-type", "text/event-stream");
        let events = (0..100_000).fold(events, |step, _| step.chunk(ms(0), chunk));
        let api = Api::script([events.chunk(ms(0), "\ndata: end\n\n").then_stall()]);
        let (calls, count) = std::sync::mpsc::channel();
        let client = api.client(quick().classifier_peek(10 * MB).classifier(move |outcome| {
            calls.send(()).unwrap();
            (!outcome.body().ends_with(b"end\n\n")).then_some(Verdict::ReadMore)
        }));
        client.get(&api.url).send().await.unwrap();
        assert_eq!(count.try_iter().count(), shown);
    }
}

#[tokio::test(start_paused = true)]
async fn a_signers_parameter_is_found_among_many() {
    let api = Api::script([status(404)]);
    let client = api.client(quick().signer(&api.url, |context| async {
        let mut request = context.into_request();
        request.url_mut().query_pairs_mut().append_pair("mac", "secret");
        Ok(request)
    }));
    let query = list(50_000, "&", |n| format!("p={n}"));
    let response = client.get(api.at(&format!("/?{query}"))).send().await.unwrap();
    assert_eq!(response.url().query(), Some(&*format!("{query}&mac=REDACTED")));
}

#[tokio::test(start_paused = true)]
async fn a_later_middleware_that_adds_to_a_long_query_is_no_redirect() {
    let api = Api::script([status(404)]);
    let client = stack(false, &Resilience::default()).with(Resilience::default());
    let add = Between(|request: &mut reqwest::Request| {
        request.url_mut().query_pairs_mut().append_pair("more", "1");
        Ok(())
    });
    let client = client.with(add).with(api.clone()).build();
    let url = api.at(&format!("/?{}", list(50_000, "&", |n| format!("p={n}"))));
    assert!(!history_of(client.get(url)).await.may_have_acted());
}

#[tokio::test]
async fn a_refused_redirect_quotes_little_of_a_long_host() {
    let target = format!("http://{}.invalid/", "h".repeat(60_000));
    let api = Api::script([status(307).header("location", target)]).listen().await;
    let error = ours(quick()).post(&api.url).send().await.unwrap_err();
    assert_short(&error.to_string(), "a write stays within its origin");
}

#[tokio::test(start_paused = true)]
async fn logs_quote_little_of_long_labels() {
    logs::capture();
    let (api, long) = (Api::script([status(503), ok()]), "x".repeat(MB));
    let client = api.client(quick().on_retry(|failed| assert_short(&failed.to_string(), "503")));
    let options = CallOptions::new().service(&long).operation(&long).entity_id(&long).read_only();
    let request = client.request(long.parse().unwrap(), format!("http://{long}.invalid/"));
    request.options(options.partition(&long)).send().await.unwrap();
    assert_short(&logs::take().concat(), "retrying");
}

#[tokio::test]
async fn a_downloads_error_quotes_little_of_a_long_path() {
    let (api, folder) = (Api::script([ok()]), tempfile::tempdir().unwrap());
    let download = Download::new(api.client(Resilience::builder()).get(&api.url));
    let error = download.to_file(folder.path().join("x".repeat(MB))).await.unwrap_err();
    assert_short(&error.to_string(), "cannot write the download");
}
