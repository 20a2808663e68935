//! The format of the WHATWG standard, and the limit on size.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// Each event as `type|id|data`, from a POST whose response has these chunks.
async fn parse<'a>(chunks: impl IntoIterator<Item = &'a [u8]>, limit: usize) -> Vec<String> {
    let step = chunks.into_iter().fold(sse(""), |step, chunk| step.chunk(ms(0), chunk.to_vec()));
    thread_local!(static HTTP: reqwest::Client = http().build().unwrap());
    let client = reqwest_middleware::ClientBuilder::new(HTTP.with(Clone::clone))
        .with(Api::script([step]))
        .build();
    let events = Events::new(client.post(URL)).max_event_size(limit).into_stream();
    let describe = |item: Result<Event, _>| match item {
        Ok(event) => {
            format!("{}|{}|{}", event.event_type(), event.id().unwrap_or("-"), event.data())
        }
        error => show(error).split(';').next().unwrap().to_owned(),
    };
    events.map(describe).collect().await
}

const UNFINISHED: &str = "ended in the middle of an event";
const TOO_LARGE: &str = "has a line or an event of over 20 bytes (`max_event_size`)";

const CASES: &[(&[u8], &[&str])] = &[
    (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n", &["message|-|a"]),
    (b"\xef\xbb\xbf\xef\xbb\xbfdata: a\n\n", &[]),
    (b"data: a\rdata: b\r\rdata: c\r\ndata: d\r\n\r\n", &["message|-|a\nb", "message|-|c\nd"]),
    (b"data: a\n\rdata: b\r\n\n", &["message|-|a", "message|-|b"]),
    (b": hello\n\ndata: a\n: data: b\ndata: c\n\n: bye\n", &["message|-|a\nc"]),
    (b"data:a\ndata:  b \ndata\ndata: :c\n\n", &["message|-|a\n b \n\n:c"]),
    (b"data\n\nevent: lost\n\ndata:\n\n", &["message|-|", "message|-|"]),
    (b"Data: a\ndata : b\ndatas: c\nother\n\n", &[]),
    (b"event: a\nevent: b\ndata: c\n\ndata: d\n\n", &["b|-|c", "message|-|d"]),
    ("id: é\ndata: 日本🦀\n\n".as_bytes(), &["message|é|日本🦀"]),
    (b"event: \xff\ndata: a\xe6\x97b\n\n", &["\u{fffd}|-|a\u{fffd}b"]),
    (b"id: 1\ndata: a\n\nid: 2\0\ndata: b\0\n\n", &["message|1|a", "message|1|b\0"]),
    (b"id: 1\n\ndata: a\n\nid\ndata: b\n\n", &["message|1|a", "message|-|b"]),
    (b"data: a\n\ndata: b\n", &["message|-|a", UNFINISHED]),
    (b"data: a", &[UNFINISHED]),
    (b"data:", &[UNFINISHED]),
    (b"data\n", &[UNFINISHED]),
    (b"da", &[UNFINISHED]),
    (b"event: message\n", &[UNFINISHED]),
    (b"id: 1\n\nid: 1\n", &[UNFINISHED]),
    (b"data: 78901234567890\r\n\r\n", &["message|-|78901234567890"]),
    (b"data: a\n\ndata: 789012345678901\n\ndata: b\n\n", &["message|-|a", TOO_LARGE]),
    (b"data: 1234567890\ndata: 123456789\n\n", &["message|-|1234567890\n123456789"]),
    (b"data: 1234567890\ndata: 1234567890\n\n", &[TOO_LARGE]),
    (b": 3456789012345678901\n\n", &[TOO_LARGE]),
    (b"unknown89012345678901", &[TOO_LARGE]),
];

#[tokio::test(start_paused = true)]
async fn each_case_of_the_standard_holds_wherever_the_body_is_split() {
    for &(body, expected) in CASES {
        let text = body.escape_ascii();
        assert_eq!(parse(body.chunks(1), 20).await, expected, "{text}");
        for at in 0..body.len() {
            assert_eq!(parse([&body[..at], &body[at..]], 20).await, expected, "{text} at {at}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn random_events_survive_random_line_ends_and_chunks() {
    for seed in 0..300 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (mut lines, mut expected, mut id) = (Vec::new(), Vec::new(), "-".to_owned());
        for number in 0..rng.random_range(1..20) {
            let text = |rng: &mut StdRng| -> String {
                let letters = ['a', ' ', ':', 'é', '日', '🦀', '\u{feff}'];
                (0..rng.random_range(0..9)).map(|_| letters[rng.random_range(0..7)]).collect()
            };
            let data = Vec::from_iter((0..rng.random_range(1..4)).map(|_| text(rng)));
            lines.extend(data.iter().map(|line| format!("data: {line}")));
            if rng.random() {
                id = format!("{number}{}", text(rng));
                lines.extend([format!("id: {id}"), format!(":{}", text(rng))]);
            }
            lines.push(String::new());
            expected.push(format!("message|{id}|{}", data.join("\n")));
        }
        let mut body = String::new();
        for line in lines {
            body += &line;
            // A CR and then an LF would be one line end.
            let choices = if body.ends_with('\r') { 2 } else { 3 };
            body += ["\r", "\r\n", "\n"][rng.random_range(0..choices)];
        }
        let mut rest = body.as_bytes();
        let chunks = std::iter::from_fn(|| {
            let length = rng.random_range(0..30).min(rest.len());
            (!rest.is_empty()).then(|| rest.split_off(..length))?
        });
        assert_eq!(parse(chunks, 1000).await, expected, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_event_changes_nothing_for_those_after_it() {
    let large = "x".repeat(1 << 20);
    let body = format!("id: 1\r\ndata: {large}\r\n\r\n\u{feff}data: a\n\ndata: b\n\n");
    let events = parse(body.as_bytes().chunks(1000), 2 << 20).await;
    assert!(events == [format!("message|1|{large}"), "message|1|b".into()]);
}

#[tokio::test(start_paused = true)]
async fn an_endless_line_ends_a_feed_at_the_default_limit() {
    let mebibyte = Bytes::from(vec![b'x'; 1 << 20]);
    let api = feed([(0..99).fold(sse("data:"), |step, _| step.chunk(secs(1), mebibyte.clone()))]);
    let error = "has a line or an event of over 16777216 bytes (`max_event_size`)";
    assert_eq!(read(get(&api)).await, [error]);
    assert_eq!((api.count(), api.elapsed().as_secs()), (1, 16));
}
