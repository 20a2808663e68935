//! Each test draws a meaning, writes it as headers in a random form, and expects that meaning back.

use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use httpdate::fmt_http_date;
use rand::RngExt;
use rand::rngs::StdRng;
use reqwest_resilience::{Backoff, Download};

use super::{cases, controlled, pick};
use crate::support::*;

/// The server's time, in seconds since the epoch, from 2004 to 2065.
fn some_time(rng: &mut StdRng) -> u64 {
    rng.random_range(1_100_000_000..3_000_000_000)
}

fn http_date(time: u64) -> String {
    fmt_http_date(SystemTime::UNIX_EPOCH + secs(time))
}

/// One of the ways to ask for `wait` seconds at the time `now`.
fn spell_wait(rng: &mut StdRng, now: u64, wait: u64) -> String {
    let form = rng.random_range(0..10);
    let east: i64 = if form < 8 { 0 } else { rng.random_range(-48..=56) * 15 };
    let (sign, hours, minutes) =
        (if east < 0 { '-' } else { '+' }, east.abs() / 60, east.abs() % 60);
    let date = http_date((now + wait).saturating_add_signed(east * 60));
    let [weekday, day, month, year, time, _] = Vec::from_iter(date.split(' '))[..] else {
        panic!()
    };
    let number = "JanFebMarAprMayJunJulAugSepOctNovDec".find(month).unwrap() / 3 + 1;
    let text = match form {
        0 => wait.to_string(),
        1 => format!("{}h{}m{}s", wait / 3600, wait / 60 % 60, wait % 60),
        2 => (now + wait).to_string(),
        3 => format!("{}000", now + wait),
        4 => date.clone(),
        5 => format!("{weekday} {day}-{month}-{} {time} GMT", &year[2..]),
        6 => format!("{} {month} {:>2} {time} {year}", &weekday[..3], day.trim_start_matches('0')),
        7 => format!("{year}-{number:02}-{day}T{time}Z"),
        8 => format!("{year}-{number:02}-{day}T{time}{sign}{hours:02}:{minutes:02}"),
        _ => format!("{weekday} {day} {month} {year} {time} {sign}{hours:02}{minutes:02}"),
    };
    if rng.random() { text.to_lowercase() } else { text }
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_the_longest_wait_in_any_spelling() {
    let (api, answer_with) = controlled();
    let client = api.client(quick().max_attempts(1));
    for mut rng in cases(1000) {
        let (now, count) = (some_time(&mut rng), rng.random_range(1..4));
        let waits = Vec::from_iter((0..count).map(|_| rng.random_range(0..10_000_000)));
        let texts = Vec::from_iter(waits.iter().map(|&wait| spell_wait(&mut rng, now, wait)));
        let lines = if rng.random() { vec![texts.join(", ")] } else { texts };
        let answer = status(429).header("date", http_date(now));
        answer_with(lines.iter().fold(answer, |step, line| step.header("retry-after", line)));
        let found = history_of(client.get(&api.url)).await.retry_after();
        assert_eq!(found, waits.into_iter().max().map(secs), "{lines:?} at {now}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_429_waits_for_the_slowest_empty_quota_in_any_form() {
    let (api, answer_with) = controlled();
    let client = api.client(quick().max_attempts(1));
    for mut rng in cases(1000) {
        let now = some_time(&mut rng);
        let (mut answer, mut expected) = (status(429).header("date", http_date(now)), None);
        for name in 0..rng.random_range(1..5) {
            let (limit, wait) = (rng.random_range(2..500), rng.random_range(1..100));
            let (left, reset) =
                (pick(&mut rng, &[0, 0, 1, limit]), spell_wait(&mut rng, now, wait));
            let pair = |prefix: &str, suffix: &str, reset: String| {
                let values = [
                    ("limit", limit.to_string()),
                    ("remaining", left.to_string()),
                    ("reset", reset),
                ];
                values
                    .map(|(word, value)| (format!("q{name}-{prefix}{word}{suffix}"), value))
                    .into()
            };
            let lines: Vec<(String, String)> = match rng.random_range(0..6) {
                0 => vec![("ratelimit".into(), format!("\"q{name}\";r={left};t={wait}"))],
                1 => vec![
                    ("ratelimit".into(), format!("q{name};r={left}")),
                    ("ratelimit-policy".into(), format!("q{name};q={limit};w={wait}")),
                ],
                2 => {
                    vec![(format!("q{name}-ratelimit"), format!("remaining={left}; reset={wait}"))]
                }
                3 => pair("rate-limit-", "", reset),
                4 => pair("ratelimit-", "-requests", format!("{}s", wait * limit)),
                _ => pair("ratelimit-requests-", "", http_date(now + wait * limit)),
            };
            answer = lines.iter().fold(answer, |step, (name, value)| step.header(name, value));
            expected = expected.max((left == 0).then(|| secs(wait)));
        }
        answer_with(answer.clone());
        let found = history_of(client.get(&api.url)).await.retry_after();
        assert_eq!(found, expected, "{answer:?}");
    }
}

/// The answer to a resume is right, or has some of its numbers or its validator changed.
#[tokio::test(start_paused = true)]
async fn a_resume_counts_only_with_the_right_range_and_a_strong_validator() {
    let mut completed = 0;
    for mut rng in cases(500) {
        let file = pattern(rng.random_range(4..2000));
        let (cut, time) = (rng.random_range(2..file.len() - 1), some_time(&mut rng));
        let kind = rng.random_range(0..4);
        let validator = |version: u64| match kind {
            0 => ("etag", format!("W/\"{version}\"")),
            1 => ("last-modified", http_date(time - version)),
            _ => ("etag", format!("\"{version}\"")),
        };
        let (first, second) = (rng.random_range(0..3), pick(&mut rng, &[0, 0, 0, 1]));
        let [(name, old), (_, new)] = [first, first + second].map(validator);
        let right = [cut, file.len() - 1, file.len()];
        let is_wrong =
            pick(&mut rng, &[[0; 3], [0; 3], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]]);
        let error = pick(&mut rng, &[-1, 1]);
        let stated = [0, 1, 2].map(|n| right[n].saturating_add_signed(error * is_wrong[n]));
        let unit = pick(&mut rng, &["bytes", "bytes", "Bytes", "items"]);
        let range = format!("{unit} {}-{}/{}", stated[0], stated[1], stated[2]);
        let head = ok().header(name, old).header("date", http_date(time)).length(file.len());
        let rest = status(206).header(name, new).header("content-range", &range);
        let (byte, more) = file[stated[0]..file.len().min(stated[1] + 1)].split_first().unwrap();
        let api = Api::script([
            head.chunk(ms(0), file[..cut].to_vec()).then_cut(),
            rest.length(1 + more.len()).chunk(ms(1), vec![*byte]).chunk(ms(1), more.to_vec()),
            status(404),
        ]);

        let client = api.client(quick().max_attempts(1).read_ahead_limit(0));
        let download = Download::new(client.get(&api.url));
        let backoff = Backoff::schedule([Duration::ZERO]);
        let items: Vec<_> = download.backoff(backoff).into_stream().collect().await;
        let bytes = Vec::from_iter(items.iter().flatten().flatten().copied());
        let is_strong = kind > 1 || (kind == 1 && first > 0);
        let is_right = is_strong && second == 0 && stated == right && unit != "items";
        assert!(file.starts_with(&bytes), "{range} for {right:?}");
        assert_eq!(items.iter().all(Result::is_ok), is_right, "{range} for {right:?}");
        assert_eq!(bytes == file, is_right, "{range} for {right:?}");
        completed += usize::from(is_right);
    }
    assert!(completed > 30, "{completed}");
}

#[cfg(feature = "server")]
#[tokio::test(start_paused = true)]
async fn a_scope_takes_the_least_time_and_any_retry_from_its_peers_headers() {
    use reqwest_resilience::ScopeLayer;
    use tower::{Layer, ServiceExt, service_fn};

    let (api, answer_with) = controlled();
    let builder = quick().deadline(secs(60)).no_read_timeout().propagate_to(&api.url);
    let client = api.client(builder.retry_budget(reqwest_resilience::RetryBudget::unlimited()));
    let handler = service_fn(|_| {
        let call = client.get(&api.url).send();
        async { call.await.map(http::Response::from) }
    });
    let service = ScopeLayer::default().trust_peers(true).layer(handler);
    answer_with(status(500));
    let noise = ["", "0", "-5", "1.5", "x", "é", &"9".repeat(100_000)].map(Vec::from);
    for mut rng in cases(200) {
        let (mut request, mut least, mut is_retry) = (http::Request::builder(), 60_000, false);
        for _ in 0..rng.random_range(0..5) {
            let time = pick(&mut rng, &["x-request-timeout-ms", "x-envoy-expected-rq-timeout-ms"]);
            let count = pick(&mut rng, &["x-request-attempt", "x-envoy-attempt-count"]);
            let (millis, attempt) =
                (rng.random_range(1000..90_000), pick(&mut rng, &[1, 1, 2, 70]));
            request = match rng.random_range(0..3) {
                0 => {
                    least = least.min(millis);
                    request.header(time, millis)
                }
                1 => {
                    is_retry |= attempt > 1;
                    request.header(count, attempt)
                }
                _ => request
                    .header(pick(&mut rng, &[time, count]), &pick(&mut rng, &noise.each_ref())[..]),
            };
        }
        let (request, before) = (request.body(()).unwrap(), api.count());
        service.clone().oneshot(request).await.unwrap();
        let passed_on = &api.headers("x-request-timeout-ms")[before..];
        assert_eq!(passed_on[0], least.to_string());
        assert_eq!(passed_on.len(), if is_retry { 1 } else { 2 });
    }
}
